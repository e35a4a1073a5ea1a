"""Training one shard from its last checkpoint to the end, in whichever process runs it."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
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
from fnrl.experiment.store.kept_policies import keep_policies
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
    keep_every: int | None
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
            for each in (training.tensorboard, *training.evaluators.values()):
                stack.callback(each.close)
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
        trainer.stop(job.vacant)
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
        stride = max(1, job.steps // LEAST_REPORTS)
        periods = stride, job.eval_every or NEVER, job.keep_every or NEVER
        between_saves = math.inf if job.checkpoint_seconds is None else job.checkpoint_seconds
        reported, saved = -REPORT_SECONDS, time.monotonic()
        stopping = self.status_files.stop()
        while trainer.steps < job.steps and not (stopping or trainer.all_stopped):
            report_at, evaluate_at, keep_at = (next_multiple(trainer.steps, n) for n in periods)
            trainer.advance(
                min(job.steps, report_at, evaluate_at, keep_at), min(REPORT_SECONDS, between_saves)
            )
            if trainer.steps >= keep_at:
                keep_policies(job.directory, trainer)
            if trainer.steps >= evaluate_at:
                self.evaluate()
            now = time.monotonic()
            # A stretch that was meant to last until the next report may end a little early.
            if trainer.steps >= min(report_at, evaluate_at) or now - reported >= REPORT_SECONDS / 2:
                self.report("training")
                reported, stopping = now, self.status_files.stop()
                if trainer.steps < job.steps:
                    trainer.stop(self.status_files.slots_to_stop(job.shard))
            if now - saved >= between_saves:
                if trainer.steps < job.steps:  # the last one follows the last health check
                    self.save()
                saved = time.monotonic()

    def report(self, stage: Stage) -> None:
        self.record(self.trainer.drain())
        returns = (self.recent[0] / self.recent[1]).tolist()
        diverged = self.trainer.diverged.tolist()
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
        means = self.play("periodic", self.trainer.current.alive.cpu()).mean(2).float()
        metrics = {
            f"eval_{name}" + (f"/{task}" if task else ""): values
            for (task, evaluator), own in zip(self.evaluators.items(), means, strict=True)
            for name, values in zip(_names(evaluator), own.T, strict=True)
        }
        self.record(Log({}, [(self.trainer.steps, metrics)]))
        self.evaluated = means[..., 0].mean(0).where(~self.trainer.stopped, self.evaluated)

    def play(self, purpose: str, wanted: Tensor) -> Tensor:
        """`[tasks, members, episodes, 1 + keys]`, as `Evaluator.play` gives them."""
        state, seeds = self.trainer.state, self.job.seeds
        played = [each.play(state, seeds, purpose, wanted) for each in self.evaluators.values()]
        return torch.from_numpy(np.stack(played))

    def write_result(self, checkpoint: Checkpoint) -> None:
        """The scores, and the metrics of the last part-window, which an extension goes on with."""
        wanted, result = ~self.trainer.diverged, logs.pack([self.trainer.drain(final=True)], [])
        wanted[self.job.vacant] = False
        for purpose in PURPOSES:
            played = self.play(purpose, wanted)
            result[f"scores.{purpose}"] = played[..., 0]
            if played.shape[-1] > 1:
                result[f"logged.{purpose}"] = played[..., 1:]
        write_tensors(checkpoint.result, result)


def _names(evaluator: Evaluator) -> list[str]:
    return ["return", *map(logs.info_column, evaluator.source.logged)]
