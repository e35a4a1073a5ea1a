"""Opens one shard and trains it to the end, in whichever process runs it."""

from collections.abc import Callable
from contextlib import closing, nullcontext, suppress
from typing import Any

import torch
from filelock import FileLock, Timeout

from fnrl.core.errors import FnrlError
from fnrl.engine.calls import check_speed_of, make_call
from fnrl.engine.cpu.team import team
from fnrl.engine.cuda.gpus import is_out_of_memory, release_memory
from fnrl.engine.reproducible import reproducible
from fnrl.experiment.running.orders import Orders
from fnrl.experiment.running.shard_training import ShardTraining
from fnrl.experiment.running.status_files import Status, StatusFiles
from fnrl.experiment.store.checkpoints import LOCK, last_checkpoint
from fnrl.experiment.store.files import make_directory
from fnrl.training.trainer import make_trainer

LOCK_SECONDS = 200  # for the worker of a killed run to notice, or an NFS lease of 90 s to run out


class Job(Orders):
    """Calling it again after a crash goes on from the last checkpoint."""

    def __call__(self, on_report: Callable[[], None] | None = None) -> None:
        """In a worker there is no `on_report`, and warnings go to the caller by a status file."""
        status_files = StatusFiles(self.run)
        if not status_files.directory.is_dir():
            raise FnrlError(f"a worker cannot see {self.run}; choose a dir that all nodes share")
        if status_files.stop():
            return
        if self.shard or self.device != "cpu":
            release_memory()
        status_files.post(self.shard, Status("starting"))
        with self._locked(), nullcontext() if on_report else status_files.forwarding_warnings():
            try:
                self._train(status_files, on_report or (lambda: None))
            except Exception as error:
                if not is_out_of_memory(error):
                    with suppress(FnrlError):  # so that it does not pass for stalled
                        status_files.post(self.shard, Status("failed"))
                    raise
                self._ask_to_be_split(status_files)

    def _train(self, files: StatusFiles, on_report: Callable[[], None]) -> None:
        with reproducible(self.dtype, self.device, self.tf32), team.of(self.threads):
            check_speed_of(self.precision, self.compile, torch.device(self.device))
            call = make_call(self.compile, self.device, files.post_compiling, shared=True)
            how = self.device, self.steps, self.processes, self.precision
            trainer = make_trainer(self.members, self.seeds, self.env, call, *how)
            with closing(trainer), closing(ShardTraining(self, trainer, files, on_report)) as shard:
                shard.run()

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
        status_files.post(self.shard, Status("too wide"))

    def _locked(self) -> Any:
        try:
            make_directory(self.directory)
            return FileLock(self.directory / LOCK).acquire(LOCK_SECONDS)
        except Timeout:
            raise FnrlError(f"another process is writing to {self.directory}; stop it") from None
