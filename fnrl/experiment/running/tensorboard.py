"""TensorBoard logs: one curve for the seeds of a configuration that share a shard."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from fnrl.training.logbook import Log


def tensorboard_slots(
    shard: Mapping[int, tuple[int, int]], labels: Sequence[str]
) -> dict[str, list[int]]:
    """A directory for each configuration in the shard, with its slots. No label is a path."""
    slots: dict[int, list[int]] = {}
    for slot, (index, _) in shard.items():
        slots.setdefault(index, []).append(slot)
    names = {index: re.sub(r"[^\w=.+-]", "_", labels[index], flags=re.ASCII) for index in slots}
    return {
        f"{index}-{names[index][:150]}/seeds-{shard[group[0]][1]}-{shard[group[-1]][1]}": group
        for index, group in slots.items()
    }


class TensorBoardLogs:
    def __init__(self, run: Path, slots: Mapping[str, list[int]], start: int) -> None:
        """Whatever an earlier attempt logged after step `start` is hidden."""
        self._writers: list[tuple[Any, torch.Tensor]] = []
        for name, group in slots.items():
            from torch.utils.tensorboard import SummaryWriter

            writer = SummaryWriter(run / "tensorboard" / name, purge_step=start + 1, flush_secs=5)
            self._writers.append((writer, torch.tensor(group)))

    def add(self, log: Log) -> None:
        for writer, slots in self._writers:
            for step, metrics in log.metrics:
                for name, values in metrics.items():
                    writer.add_scalar(name, values[slots].nanmean(), step)
            for task, episodes in log.episodes.items():
                if (ended := torch.isin(episodes.slot, slots)).any():
                    name = "return" + (f"/{task}" if task else "")
                    last = episodes.step[ended].max()
                    writer.add_scalar(name, episodes.total[ended].mean(), last)

    def close(self) -> None:
        for writer, _ in self._writers:
            writer.close()
