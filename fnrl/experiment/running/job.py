"""Training one shard from its last checkpoint to the end, in whichever process runs it."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import Tensor

from fnrl.algorithms.base import Algorithm
from fnrl.core.call import Call
from fnrl.core.errors import FnrlError
from fnrl.engine.calls import make_call
from fnrl.engine.cuda.gpus import is_out_of_memory, release_memory
from fnrl.engine.reproducible import reproducible
from fnrl.experiment.running.status_files import Stage, Status, StatusFiles
from fnrl.experiment.running.tensorboard import TensorBoardLogs
from fnrl.experiment.store import logs
from fnrl.experiment.store.checkpoints import (
    LOCK,
    PURPOSES,
    Checkpoint,
    Saver,
    last_checkpoint,
    shard_directory,
)
from fnrl.experiment.store.descriptions import Json
from fnrl.experiment.store.files import write_tensors, writing
from fnrl.experiment.store.parents import inherit
from fnrl.training.evaluation import Evaluator
from fnrl.training.logbook import Log
from fnrl.training.loop_state import NEVER
from fnrl.training.sources import Sources, by_task
from fnrl.training.trainer import Trainer, make_trainer, next_multiple

EPISODES = 10  # in each stored evaluation
REPORT_SECONDS = 0.5
LEAST_REPORTS = 20  # however quick the run, so that a callback can stop it
RECENT_EPISODES = 10  # the live return forgets at about this pace
LOCK_SECONDS = 60  # for the worker of a killed run to notice


@dataclass(frozen=True, kw_only=True)
class Job:
    """A shard's work. Calling it again after a crash goes on from the last checkpoint.

    Attributes:
        run: the run's directory.
        vacant: the slots whose members go on in another shard. They are frozen here.
        parents: for each slot, its entry in the manifest's `parents`; or none at all.
        checkpoint_seconds: None for a run that cannot be resumed, which stores no replay.
        tensorboard: the slots to average into each TensorBoard directory.
        processes: how many step its Gymnasium environments.
    """

    run: Path
    shard: int
    members: list[Algorithm]
    seeds: list[int]
    vacant: list[int]
    parents: list[Json]
    env: Sources
    steps: int
    compile: bool | str
    device: str
    dtype: str
    tf32: bool
    eval_every: int | None
    checkpoint_seconds: float | None
    tensorboard: dict[str, list[int]]
    processes: int

    def __call__(self, on_report: Callable[[], None] | None = None) -> None:
        """In a worker there is no `on_report`, and warnings go to the caller by a status file."""
        status_files = StatusFiles(self.run)
        if not status_files.directory.is_dir():
            raise FnrlError(f"a worker cannot see {self.run}; choose a dir that all nodes share")
        if status_files.stop():
            return
        if self.shard or self.device != "cpu":
            release_memory()
        with self._locked(), nullcontext() if on_report else status_files.forwarding_warnings():
            try:
                self._train(status_files, on_report or (lambda: None))
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                self._ask_to_be_split(status_files)

    def _train(self, status_files: StatusFiles, on_report: Callable[[], None]) -> None:
        with ExitStack() as stack:
            stack.enter_context(reproducible(self.dtype, self.device, self.tf32))
            call = make_call(self.compile, self.device, status_files.post_compiling, shared=True)
            trainer = make_trainer(
                self.members, self.seeds, self.env, call, self.device, self.steps, self.processes
            )
            stack.enter_context(closing(trainer))
            training = _Training(self, trainer, call, status_files, on_report)
            stack.enter_context(closing(training.tensorboard))
            training.run()

    def _ask_to_be_split(self, status_files: StatusFiles) -> None:
        """Only a shard that has stored nothing can be, since its members' slots are then free."""
        width = len(self.seeds)
        if last_checkpoint(self.directory):
            raise FnrlError(
                f"a shard of {width:,} members ran out of memory on {self.device}; its checkpoint "
                "is intact, so free some memory or lower workers, and resume"
            )
        if width == 1:
            raise FnrlError(
                f"one member alone runs out of memory on {self.device}; lower hidden, batch_size, "
                "num_envs or buffer_size"
            )
        nothing = [math.nan] * width
        status_files.post(self.shard, Status("too wide", 0, nothing, nothing, [False] * width))

    @property
    def directory(self) -> Path:
        return shard_directory(self.run, self.shard)

    def _locked(self) -> Any:
        try:
            with writing(self.directory):
                self.directory.mkdir(parents=True, exist_ok=True)
            return FileLock(self.directory / LOCK).acquire(LOCK_SECONDS)
        except Timeout:
            raise FnrlError(f"another process is writing to {self.directory}; stop it") from None


class _Training:
    def __init__(
        self,
        job: Job,
        trainer: Trainer,
        call: Call,
        status_files: StatusFiles,
        on_report: Callable[[], None],
    ) -> None:
        self.job, self.trainer = job, trainer
        self.status_files, self.on_report = status_files, on_report
        self.saver = Saver(job.directory, trainer, with_rows=job.checkpoint_seconds is not None)
        if job.parents and not self.saver.last:
            heirs = zip(job.members, job.parents, strict=True)
            inherit(job.run, trainer.state, dict(enumerate(heirs)))
        for slot in job.vacant:
            trainer.current.alive[slot] = False
            trainer.current.diverged_at[slot].clamp_(max=trainer.steps)
        self.tensorboard = TensorBoardLogs(job.run, job.tensorboard, trainer.steps)
        self.evaluators = {
            task: Evaluator(trainer.algo.for_task(task), source, EPISODES, call, job.processes)
            for task, source in by_task(job.env).items()
        }
        self.unsaved: list[Log] = []
        self.recent = torch.zeros(2, len(job.seeds), dtype=torch.float64)  # a sum, and its weight
        self.evaluated = torch.full((len(job.seeds),), torch.nan)

    def run(self) -> None:
        self.report("compiling" if self.job.compile else "training")
        self.train()
        if self.trainer.steps == 0:
            return
        if self.trainer.steps >= self.job.steps:
            self.trainer.freeze_diverged()
        checkpoint = self.save()
        if self.status_files.stop() != "save":
            self.report("evaluating")
            self.write_result(checkpoint)
        self.report("done")

    def train(self) -> None:
        job, trainer = self.job, self.trainer
        stride, period = max(1, job.steps // LEAST_REPORTS), job.eval_every or NEVER
        between_saves = math.inf if job.checkpoint_seconds is None else job.checkpoint_seconds
        reported, saved = -REPORT_SECONDS, time.monotonic()
        stopping = self.status_files.stop()
        while trainer.steps < job.steps and not stopping:
            report_at, evaluate_at = (next_multiple(trainer.steps, n) for n in (stride, period))
            trainer.advance(
                min(job.steps, report_at, evaluate_at), min(REPORT_SECONDS, between_saves)
            )
            if trainer.steps >= evaluate_at:
                self.evaluate()
            now = time.monotonic()
            if now - saved >= between_saves:
                if trainer.steps < job.steps:  # the last one follows the last health check
                    self.save()
                saved = time.monotonic()
            # A stretch that was meant to last until the next report may end a little early.
            if trainer.steps >= min(report_at, evaluate_at) or now - reported >= REPORT_SECONDS / 2:
                self.report("training")
                reported, stopping = now, self.status_files.stop()

    def report(self, stage: Stage) -> None:
        self.record(self.trainer.drain())
        returns = (self.recent[0] / self.recent[1]).tolist()
        diverged = (self.trainer.diverged_at != NEVER).tolist()
        status = Status(stage, self.trainer.steps, returns, self.evaluated.tolist(), diverged)
        self.status_files.post(self.job.shard, status)
        self.on_report()

    def record(self, log: Log) -> None:
        self.unsaved.append(log)
        self.tensorboard.add(log)
        for episodes in log.episodes.values():
            total = episodes.total.double()
            new = torch.stack([total, torch.ones_like(total)])
            new = torch.zeros_like(self.recent).index_add_(1, episodes.slot, new)
            self.recent = self.recent * torch.exp(-new[1] / RECENT_EPISODES) + new

    def save(self) -> Checkpoint:
        self.record(self.trainer.drain())
        checkpoint = self.saver.save(logs.pack(self.unsaved, list(self.evaluators)))
        self.unsaved = []
        return checkpoint

    def evaluate(self) -> None:
        means = self.play("periodic").mean(-1).float()
        names = ["eval_return" + (f"/{task}" if task else "") for task in self.evaluators]
        self.record(Log({}, [(self.trainer.steps, dict(zip(names, means, strict=True)))]))
        self.evaluated = means.mean(0)

    def play(self, purpose: str) -> Tensor:
        """Greedy returns `[tasks, members, episodes]`, NaN for a diverged member."""
        state, seeds = self.trainer.state, self.job.seeds
        returns = [
            torch.from_numpy(play(state, seeds, purpose)) for play in self.evaluators.values()
        ]
        return torch.where(
            self.trainer.diverged_at[:, None] == NEVER, torch.stack(returns), torch.nan
        )

    def write_result(self, checkpoint: Checkpoint) -> None:
        """The scores, and the metrics of the last part-window, which an extension goes on with."""
        scores = {f"scores.{purpose}": self.play(purpose) for purpose in PURPOSES}
        write_tensors(checkpoint.result, scores | logs.pack([self.trainer.drain(final=True)], []))
