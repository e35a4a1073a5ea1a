"""How far a live run has come: what a callback is given, and what the display shows."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from fnrl.experiment.running.status_files import Status
from fnrl.experiment.store.manifest import Manifest

ESTIMATE_SECONDS = 2.0  # of training, before there is an estimate of the time left


@dataclass(frozen=True)
class Progress:
    """What a callback is given. Arrays have one entry for each of `run.members`.

    Attributes:
        steps: the mean of the members' steps so far.
        returns: the mean return of recent training episodes, or NaN before the first.
        eval_returns: the mean return of the latest `eval_every` evaluation, or NaN.
        stop: call it to end the run early. The run is saved and scored, and can be resumed.
    """

    steps: int
    returns: np.ndarray
    eval_returns: np.ndarray
    stop: Callable[[], None] = field(repr=False)


class Tracker:
    """Gathers the shards' statuses by member."""

    def __init__(self, manifest: Manifest, steps: Sequence[int], pending: Sequence[int]) -> None:
        """`steps` is where each shard starts, and `pending` lists those with work to do."""
        index = {member: number for number, member in enumerate(manifest.members())}
        self._members = [[index[member] for member in shard] for shard in manifest.shards]
        self._stages = dict.fromkeys(pending, "starting")
        self._first: tuple[float, float] | None = None
        self.stopping = False
        self.target = manifest.steps
        self.steps = np.zeros(len(index), np.int64)
        self.returns, self.eval_returns = np.full((2, len(index)), np.nan)
        self.diverged = np.zeros(len(index), bool)
        for members, start in zip(self._members, steps, strict=True):
            self.steps[members] = start

    def add(self, shard: int, status: Status) -> None:
        members, self._stages[shard] = self._members[shard], status.stage
        self.steps[members], self.diverged[members] = status.steps, status.diverged
        self.returns[members], self.eval_returns[members] = status.returns, status.eval_returns
        if self._first is None and status.stage not in ("compiling", "too wide"):
            self._first = time.monotonic(), self.fraction

    @property
    def stage(self) -> str:
        present = set(self._stages.values())
        order = ("training", "compiling", "evaluating", "starting", "too wide")
        stage = next((stage for stage in order if stage in present), "done")
        return "stopping" if self.stopping else stage

    @property
    def too_wide(self) -> list[int]:
        return [shard for shard, stage in self._stages.items() if stage == "too wide"]

    @property
    def has_trained(self) -> bool:
        return self._first is not None

    @property
    def fraction(self) -> float:
        return float(np.minimum(self.steps, self.target).mean()) / self.target

    def seconds_left(self) -> float | None:
        if self.stopping or self._first is None or not self._first[1] < self.fraction < 1:
            return None
        seconds, gained = time.monotonic() - self._first[0], self.fraction - self._first[1]
        return seconds * (1 - self.fraction) / gained if seconds >= ESTIMATE_SECONDS else None

    def progress(self, stop: Callable[[], None]) -> Progress:
        return Progress(int(self.steps.mean()), self.returns.copy(), self.eval_returns.copy(), stop)
