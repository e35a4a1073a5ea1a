"""Training a sweep: check the options, plan the shards, and see them through."""

import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from fnrl.core.errors import FnrlError, unknown
from fnrl.core.settings import count_rule
from fnrl.engine.calls import check_compile, checked_device
from fnrl.engine.gpus import free_memory, visible_gpus
from fnrl.engine.reproducible import tf32_is_asked_for
from fnrl.experiment.plan import shards
from fnrl.experiment.plan.continuation import continued
from fnrl.experiment.plan.sweep import Sweep, seed_list
from fnrl.experiment.run import Run
from fnrl.experiment.running.display import make_display, say
from fnrl.experiment.running.executors.base import Executor, Inline
from fnrl.experiment.running.executors.cluster import RayCluster
from fnrl.experiment.running.executors.local import LocalWorkers
from fnrl.experiment.running.job import Job
from fnrl.experiment.running.progress import Progress, Tracker
from fnrl.experiment.running.status_files import StatusFiles
from fnrl.experiment.running.supervisor import Supervisor
from fnrl.experiment.running.tensorboard import check_boards, tensorboard_slots
from fnrl.experiment.store.checkpoints import last_checkpoint, shard_directory
from fnrl.experiment.store.descriptions import Json, differences
from fnrl.experiment.store.directory import Scratch, as_directory, claimed
from fnrl.experiment.store.labels import configuration_labels
from fnrl.experiment.store.manifest import Manifest, describe_run

CHECKPOINT_SECONDS = 60.0
MAX_STEPS = 10**12
MAX_WORKERS = 100_000
CLUSTER_SHARD_BYTES = 4 * 10**9  # for a CPU task, whose share of its node is not known


@dataclass(frozen=True, kw_only=True)
class Launch:
    """How to train a sweep: the other arguments of `train`, and two for the command line.

    Attributes:
        command: what `fnrl resume` needs to build the sweep again.
        local: workers that may have been started already.
    """

    dir: str | Path | None
    device: str | torch.device
    compile: bool | str
    workers: int | None
    executor: str
    eval_every: int | None
    progress: bool
    tensorboard: bool
    accept_env_edits: bool
    callback: Callable[[Progress], Any] | None = None
    command: Json = None
    local: LocalWorkers | None = None

    def train(self, sweep: Sweep, steps: Any, seeds: Any) -> Run:
        steps = count_rule(1, MAX_STEPS).check("steps", steps)
        seeds = seed_list(seeds, len(sweep.configurations))
        options = self._checked_options(len(sweep.configurations))
        needs = shards.needs_of(sweep.scheduled(steps), steps, torch.device(self.device))
        scratch = Scratch() if self.dir is None else None
        directory = scratch.path if scratch else as_directory(self.dir)
        with ExitStack() as stack:
            stored = stack.enter_context(claimed(directory))
            horizon = stored.schedule_steps if stored else steps
            sweep = sweep.scheduled(horizon)
            manifest = given = describe_run(sweep, steps, horizon, seeds, options)
            if stored:
                manifest = continued(directory, stored, given, sweep, self.accept_env_edits)
                _warn_of_versions(stored, given)
            if not scratch:
                shards.check_disk(directory, manifest.members(), needs)
            executor = stack.enter_context(closing(self._executor(manifest, needs)))
            manifest, at_once = self._laid_out(manifest, needs, executor)
            manifest.write(directory)
            while too_wide := self._supervise(directory, manifest, sweep, executor, at_once):
                manifest = replace(manifest, shards=shards.halved(manifest.shards, too_wide))
                manifest.write(directory)
                message = f"{_count(len(too_wide), 'shard')} ran out of memory; trying half as wide"
                warnings.warn(message, RuntimeWarning, stacklevel=3)
                executor = stack.enter_context(closing(self._executor(manifest, needs)))
            run = Run(directory, scratch, sweep)
        _warn_of_divergence(run)
        return run

    def _checked_options(self, configurations: int) -> dict[str, Json]:
        """The options that are part of the experiment."""
        if self.executor not in ("local", "ray"):
            raise unknown("executor", str(self.executor), ("local", "ray"))
        count_rule(1, MAX_WORKERS)._replace(optional=True).check("workers", self.workers)
        period = count_rule(1, MAX_STEPS)._replace(optional=True)
        if self.callback is not None and not callable(self.callback):
            raise FnrlError(f"callback must be a function of one Progress; got {self.callback!r}")
        if self.tensorboard:
            if self.dir is None:
                raise FnrlError("tensorboard=True writes under dir, so give a dir")
            check_boards(configurations)
        here = self.executor == "local"
        device = checked_device(self.device, here)
        check_compile(self.compile, device if here else None)
        return {
            "device": device.type,
            "compile": self.compile,
            "dtype": str(torch.get_default_dtype()).removeprefix("torch."),
            "tf32": device.type == "cuda" and tf32_is_asked_for(),
            "eval_every": period.check("eval_every", self.eval_every),
        }

    def _executor(self, manifest: Manifest, needs: Sequence[shards.Needs]) -> Executor:
        on_gpu = manifest.options["device"] != "cpu"
        if self.executor == "ray":
            return RayCluster(on_gpu)
        local = LocalWorkers(self._gpus()) if on_gpu else self.local or LocalWorkers()
        alone = (on_gpu and not self._gpus()) or shards.is_tiny(manifest.members(), needs)
        if (self.workers or (1 if alone else local.capacity())) > 1:
            return local
        local.close()
        return Inline()

    def _gpus(self) -> list[str]:
        """Those to spread the shards over: all for "cuda", and none for one such as "cuda:1"."""
        return visible_gpus() if torch.device(self.device) == torch.device("cuda") else []

    def _memories(self, executor: Executor, needs: Sequence[shards.Needs]) -> list[int]:
        """The free bytes of each place where shards run: a machine, a GPU or a cluster's CPU."""
        device = torch.device(self.device)
        if isinstance(executor, RayCluster):
            if device.type == "cuda":
                return executor.on_each_gpu(free_memory)
            largest = max(CLUSTER_SHARD_BYTES, *(2 * each.memory for each in needs))
            return [largest] * (self.workers or executor.capacity())
        count = len(self._gpus()) if isinstance(executor, LocalWorkers) else 0
        devices = [torch.device("cuda", index) for index in range(count)] or [device]
        return [shards.available_memory(each) for each in devices]

    def _laid_out(
        self, manifest: Manifest, needs: Sequence[shards.Needs], executor: Executor
    ) -> tuple[Manifest, int]:
        """With new shards for the members that have none, and how many shards may run at once."""
        workers, memories = (
            int(self.workers or executor.capacity()),
            self._memories(executor, needs),
        )
        memory = min(memories)  # any shard may go to any place
        for_each_worker = memory // math.ceil(workers / len(memories))
        placed = {member for shard in manifest.shards for member in shard}
        new = [member for member in manifest.members() if member not in placed]
        layout = manifest.shards + shards.split(new, needs, workers, workers * for_each_worker)
        if self.executor == "local":
            workers = min(workers, len(memories) * shards.shards_at_once(layout, needs, memory))
        return replace(manifest, shards=layout, command=self.command or manifest.command), workers

    def _supervise(
        self, directory: Path, manifest: Manifest, sweep: Sweep, executor: Executor, at_once: int
    ) -> list[int]:
        """Train what is pending. Gives the shards that did not fit in memory."""
        numbers = range(len(manifest.shards))
        last = [last_checkpoint(shard_directory(directory, number)) for number in numbers]
        pending = [
            number
            for number, checkpoint in enumerate(last)
            if not (checkpoint and checkpoint.steps >= manifest.steps and checkpoint.is_scored())
        ]
        labels = configuration_labels(manifest)
        tracker = Tracker(manifest, [c.steps if c else 0 for c in last], pending)
        if self.progress:
            _introduce(manifest, tracker, len(pending), min(at_once, len(pending)))
        if not pending:
            return []
        jobs = [self._job(directory, manifest, sweep, number, labels) for number in pending]
        display = make_display(tracker, labels) if self.progress else None
        supervisor = Supervisor(StatusFiles(directory), tracker, display, self.callback)
        return supervisor.run(executor, jobs, at_once)

    def _job(
        self, directory: Path, manifest: Manifest, sweep: Sweep, number: int, labels: list[str]
    ) -> Job:
        shard = manifest.shards[number]
        configurations = [sweep.configurations[index] for index, _ in shard]
        options = dict(manifest.options)
        if self.executor == "local":  # Ray shows each task only the GPU that it was given
            options["device"] = str(self.device)
        return Job(
            run=directory,
            shard=number,
            members=[configuration.algo for configuration in configurations],
            seeds=[seed for _, seed in shard],
            env=sweep.envs[configurations[0].env],
            steps=manifest.steps,
            checkpoint_seconds=None if self.dir is None else CHECKPOINT_SECONDS,
            tensorboard=tensorboard_slots(shard, labels) if self.tensorboard else {},
            **options,
        )


def _introduce(manifest: Manifest, tracker: Tracker, pending: int, workers: int) -> None:
    for tasks in manifest.environments.values():
        for _, source in tasks:
            if source["twin"]:
                say(f"{source['source']} runs as its built-in tensor twin")
    members = _count(len(tracker.steps), "member")
    if not pending:
        say(f"nothing to do: {members} finished {manifest.steps:,} steps")
        return
    verb = "resuming" if tracker.steps.any() else "training"
    say(f"{verb} {members} in {_count(pending, 'shard')}, {workers} at a time")


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _warn_of_versions(stored: Manifest, given: Manifest) -> None:
    if changes := "; ".join(differences("", stored.versions, given.versions)):
        message = f"this run began elsewhere ({changes}), so it may not match an unbroken one"
        warnings.warn(message, RuntimeWarning, stacklevel=4)


def _warn_of_divergence(run: Run) -> None:
    if diverged := [member for member in run.members if member.status == "diverged"]:
        warnings.warn(
            f"{len(diverged):,} of {len(run.members):,} members diverged and were frozen; "
            f"the first is {diverged[0]!r}",
            RuntimeWarning,
            stacklevel=4,
        )
