"""A shard's episodes and metrics as the flat tensors of a log file, and back."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from fnrl.training.logbook import Episodes, Log

FIXED_COLUMNS = ("member", "variant", "env", "seed", "status", "score", "step", "task")


def info_column(key: str) -> str:
    """A key of `info` that is named like another column of a table gets the suffix `_info`."""
    return f"{key}_info" if key in (*FIXED_COLUMNS, "return", "length") else key


def pack(logs: Iterable[Log], tasks: Sequence[str | None]) -> dict[str, Tensor]:
    pieces: dict[str, list[Tensor]] = defaultdict(list)
    series: dict[str, list[tuple[int, Tensor]]] = defaultdict(list)
    for log in logs:
        for task, episodes in log.episodes.items():
            for column, values in episodes._asdict().items():
                if values.shape[1:] != (0,):
                    pieces[f"episodes.{tasks.index(task)}.{column}"].append(values)
        for step, metrics in log.metrics:
            for name, values in metrics.items():
                series[name].append((step, values))
    packed = {name: torch.cat(parts) for name, parts in pieces.items()}
    for name, windows in series.items():
        packed[f"metrics.step.{name}"] = torch.tensor([step for step, _ in windows])
        packed[f"metrics.value.{name}"] = torch.stack([values for _, values in windows])
    return packed


def join(packed: Iterable[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Several packed logs, in order, as one."""
    pieces: dict[str, list[Tensor]] = defaultdict(list)
    for tensors in packed:
        for name, values in tensors.items():
            pieces[name].append(values)
    return {name: torch.cat(parts) for name, parts in pieces.items()}


def episodes_in(packed: Mapping[str, Tensor], task: int) -> Episodes:
    names = (f"episodes.{task}.{column}" for column in Episodes._fields)
    return Episodes(*(packed.get(name, torch.zeros(0, dtype=torch.int64)) for name in names))


def metrics_in(packed: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each metric's name, steps `[K]` and values `[K, members]`."""
    for key in sorted(packed):
        if key.startswith("metrics.step."):
            name = key.removeprefix("metrics.step.")
            yield name, packed[key], packed[f"metrics.value.{name}"]
