"""What a shard has to report: finished episodes, and the means of its updates' metrics."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fnrl.core.losses import Metrics
from fnrl.training.collectors import Tally


class Episodes(NamedTuple):
    """Finished episodes, one a row. `step` is the member's step count when each one ended."""

    slot: Tensor
    step: Tensor
    total: Tensor
    length: Tensor


class Log(NamedTuple):
    """Episodes by task, and `(step, metrics)` pairs whose tensors are `[members]`. On the CPU."""

    episodes: dict[str | None, Episodes]
    metrics: list[tuple[int, Metrics]]


class Logbook:
    """Keeps tensors where they are until it is drained, so that recording never waits for a GPU."""

    def __init__(self, num_envs: int) -> None:
        self._num_envs = num_envs
        self._tallies: dict[str | None, list[Tally]] = defaultdict(list)
        self._first_step: dict[str | None, int] = {}
        self._updates: dict[str, list[Tensor]] = defaultdict(list)
        self._sums: dict[str, Tensor] = {}  # [2, members]: the sum and the count of a metric
        self._windows: list[tuple[int, Metrics]] = []

    def add_episodes(self, task: str | None, start: int, finished: Tally) -> None:
        """Record a rollout that began at step `start`, straight after the one before."""
        self._first_step.setdefault(task, start)
        self._tallies[task].append(finished)

    def add_metrics(self, metrics: Metrics) -> None:
        for name, value in metrics.items():
            self._updates[name].append(value)

    def close_window(self, step: int) -> None:
        """Report each metric's mean since the last window, leaving out NaN for skipped steps."""
        self._sum_updates()
        if self._sums:
            names = sorted(self._sums)
            total, count = torch.stack([self._sums[name] for name in names], 1)
            self._windows.append((step, dict(zip(names, (total / count).float(), strict=True))))
        self._sums = {}

    def drain(self, last_step: Tensor) -> Log:
        """All that is new. A member's episodes after its `last_step` `[members]` are left out."""
        episodes = {task: self._episodes(task, last_step) for task in self._tallies}
        log = Log(episodes, self._windows)
        self._tallies, self._first_step, self._windows = defaultdict(list), {}, []
        return log

    def snapshot(self) -> dict[str, Tensor]:
        """The open window. Everything else is stored by whoever drains it."""
        self._sum_updates()
        return {name: sums.clone() for name, sums in self._sums.items()}

    def restore(self, stored: Mapping[str, Tensor]) -> None:
        self._sums = {name: sums.cpu().clone() for name, sums in stored.items()}

    def _sum_updates(self) -> None:
        """Metrics of one form are summed together, since each torch call has a fixed cost."""
        alike: dict[tuple[int, torch.Size, torch.dtype], list[str]] = defaultdict(list)
        for name, updates in self._updates.items():
            alike[len(updates), updates[0].shape, updates[0].dtype].append(name)
        for (count, *_), names in alike.items():
            values = torch.stack([value for name in names for value in self._updates[name]])
            values = values.double().reshape(len(names), count, values.shape[1], -1)
            sums = torch.stack([values.nansum((1, 3)), (~values.isnan()).sum((1, 3))], 1).cpu()
            for name, new in zip(names, sums, strict=True):
                self._sums[name] = self._sums[name] + new if name in self._sums else new
        self._updates.clear()

    def _episodes(self, task: str | None, last_step: Tensor) -> Episodes:
        total, length = (torch.cat(parts, 1) for parts in zip(*self._tallies[task], strict=True))
        slot, time, env = length.nonzero(as_tuple=True)
        step = self._first_step[task] + (time + 1) * self._num_envs
        columns = [x.cpu() for x in (slot, step, total[slot, time, env], length[slot, time, env])]
        kept = columns[1] <= last_step[columns[0]]
        return Episodes(*(column[kept] for column in columns))
