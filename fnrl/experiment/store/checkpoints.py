"""One shard's directory: its last two checkpoints, the files that they name, and its scores."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fnrl.core.errors import FnrlError
from fnrl.core.tree import named_leaves
from fnrl.data.replay import Ring
from fnrl.experiment.store.files import (
    copy_file,
    make_directory,
    making_sense_of,
    read_notes,
    read_tensors,
    tensor_names,
    write_tensors,
    writing,
)
from fnrl.experiment.store.kept_policies import POLICIES
from fnrl.experiment.store.outdated import OUTDATED
from fnrl.experiment.store.replay_files import Segment, read_rows, write_rows
from fnrl.experiment.store.upgrade import upgraded_tensors
from fnrl.nets.net import named_weights
from fnrl.training.trainer import Trainer

LOCK = "lock"
PURPOSES = ("final", "selection")  # of the evaluations in a result file


def shard_directory(run: Path, shard: int) -> Path:
    return run / "shards" / f"{shard:04}"


def saved_shards(run: Path) -> set[int]:
    """The numbers of those that have a checkpoint."""
    names = {path.parent.name for path in run.glob("shards/*/checkpoint-*.safetensors")}
    return {int(name) for name in names if name.isdecimal()}


def copy_shard(run: Path, shard: int, copy: int) -> None:
    target = shard_directory(run, copy)
    make_directory(target)
    with writing(target):
        for path in shard_directory(run, shard).glob("*.safetensors"):
            copy_file(path, target / path.name)


def delete_shards_from(run: Path, first: int) -> None:
    """Empty the directories from that number on, so that new shards can take them."""
    with writing(run):
        for path in sorted(run.glob("shards/*/*.safetensors*")):
            if path.parent.name.isdecimal() and int(path.parent.name) >= first:
                path.unlink()


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint file and its notes.

    Attributes:
        weights: the tensor that holds each network weight, by the weight's name.
        logs: the files with all episodes and metrics up to here, in order.
        rows: for each buffer, the files with its rows, in order.
        all_stopped: whether no member can train any further.
        owes_evaluation: whether the one that `eval_every` asks for here was broken off.
    """

    path: Path
    steps: int
    weights: dict[str, str]
    logs: list[str]
    rows: dict[str, list[str]]
    all_stopped: bool = False
    owes_evaluation: bool = False

    @property
    def result(self) -> Path:
        """Where its scores are, if training ended here."""
        return self.path.with_name(f"result-{self.steps}.safetensors")

    def files(self) -> list[Path]:
        """The other files that it needs."""
        names = self.logs + [name for files in self.rows.values() for name in files]
        return [self.path.with_name(name) for name in names]

    def is_scored(self) -> bool:
        try:
            read_notes(self.result)
        except FnrlError as error:
            if self.result.exists():
                warnings.warn(f"{error}; resume the run to score it again", stacklevel=2)
            return False
        return True


def whole_checkpoints(directory: Path, with_rows: bool = True) -> Iterator[Checkpoint]:
    """Newest first. A damaged one is passed over with a warning, unless none is left."""
    damage, found = None, False
    paths = directory.glob("checkpoint-*.safetensors")
    for path in sorted(paths, key=lambda path: (len(path.name), path.name), reverse=True):
        try:
            checkpoint = _read_checkpoint(path, with_rows)
        except FnrlError as error:
            damage = damage or error
            continue
        if damage and not found:
            message = f"{damage}; using the checkpoint at step {checkpoint.steps:,}"
            warnings.warn(message, stacklevel=2)
        found = True
        yield checkpoint
    if damage and not found:
        raise FnrlError(
            f"{damage}, and no earlier checkpoint is whole; restore the file, or delete "
            f"{directory} and resume to train its members again"
        )


def last_checkpoint(directory: Path, with_rows: bool = True) -> Checkpoint | None:
    return next(whole_checkpoints(directory, with_rows), None)


def is_finished(checkpoint: Checkpoint | None, steps: int) -> bool:
    if checkpoint is None or not checkpoint.is_scored():
        return False
    return checkpoint.steps >= steps or checkpoint.all_stopped


def _read_checkpoint(path: Path, with_rows: bool) -> Checkpoint:
    notes = read_notes(path)
    try:
        checkpoint = Checkpoint(path, **notes)
        needed = checkpoint.files()[: None if with_rows else len(checkpoint.logs)]
        is_whole = path.name == f"checkpoint-{checkpoint.steps}.safetensors"
        is_whole &= {"diverged_at", *checkpoint.weights.values()} <= tensor_names(path)
    except (TypeError, ValueError, AttributeError):
        is_whole = False
    if not is_whole:
        raise FnrlError(f"{path} is damaged, or is not a checkpoint of this fnrl")
    for file in needed:
        try:
            read_notes(file)
        except FnrlError as error:
            raise FnrlError(f"{error}, and {path.name} needs it") from None
    return checkpoint


def restore(trainer: Trainer, checkpoint: Checkpoint) -> dict[str, list[Segment]]:
    """Bring a new trainer to where the checkpoint was written."""
    stored = read_tensors(checkpoint.path)
    with making_sense_of(checkpoint.path):
        first = {"state": trainer.state, "samplers": trainer.current.samplers}
        trainer.restore(upgraded_tensors(stored, first))
        buffers = trainer.buffers if checkpoint.rows else {}  # without them it can only be scored
        counts = {name: (stored[f"added.{name}"], checkpoint.rows[name]) for name in buffers}
    segments = {}
    for name, replay in buffers.items():
        added, files = counts[name]
        segments[name] = [read_rows(checkpoint.path.with_name(file), replay) for file in files]
        replay.added.copy_(added)
    return segments


class Saver:
    """Keeps a trainer's checkpoints. It starts by restoring the last one, if there is one.

    A save writes its log and rows first, and takes effect when the checkpoint file gets its name.
    """

    def __init__(self, directory: Path, trainer: Trainer, with_rows: bool) -> None:
        self._directory, self._trainer, self._with_rows = directory, trainer, with_rows
        self.last = last_checkpoint(directory)
        self._segments = restore(trainer, self.last) if self.last else {}
        self._saved = self._counts()
        self._logs, self._logged_until = self.last.logs if self.last else [], trainer.steps

    def add_log(self, log: Mapping[str, Tensor]) -> None:
        """Store the episodes and metrics since the last call. The next checkpoint names them."""
        name = f"log-{self._logged_until}-{self._trainer.steps}.safetensors"
        if log or self._trainer.steps > self._logged_until:
            write_tensors(self._directory / name, log)
            self._logs, self._logged_until = [*self._logs, name], self._trainer.steps

    def save(self, owes_evaluation: bool = False) -> Checkpoint:
        trainer, previous = self._trainer, self.last
        span = f"{previous.steps if previous else 0}-{trainer.steps}"
        for index, (name, replay) in enumerate(self._buffers.items()):
            held = [old for old in self._segments.get(name, []) if old.is_held_by(replay)]
            new = write_rows(self._directory, f"rows{index}-{span}", replay, self._saved[name])
            self._segments[name] = [*held, *new]
        self._saved = self._counts()
        notes: dict[str, Any] = {
            "steps": trainer.steps,
            "weights": _weight_paths(trainer.state),
            "logs": self._logs,
            "rows": {name: [part.file for part in parts] for name, parts in self._segments.items()},
            "all_stopped": trainer.all_stopped,
            "owes_evaluation": owes_evaluation,
        }
        path = self._directory / f"checkpoint-{trainer.steps}.safetensors"
        write_tensors(path, trainer.snapshot() | named_leaves({"added": self._saved}), notes)
        self.last = Checkpoint(path, **notes)
        self._delete_all_but([self.last, previous] if previous else [self.last])
        return self.last

    def drop_rows(self) -> None:
        """Later checkpoints hold no replay."""
        self._with_rows, self._segments = False, {}

    @property
    def _buffers(self) -> dict[str, Ring]:
        return self._trainer.buffers if self._with_rows else {}

    def _counts(self) -> dict[str, Tensor]:
        return {name: replay.added.to("cpu", copy=True) for name, replay in self._buffers.items()}

    def _delete_all_but(self, checkpoints: list[Checkpoint]) -> None:
        kept = {path for c in checkpoints for path in (c.path, c.result, *c.files())}
        with writing(self._directory):
            # In sorted order a checkpoint goes before the files that it names.
            kept |= {*self._directory.glob(POLICIES), *self._directory.glob(OUTDATED)}
            for path in sorted(set(self._directory.glob("*.safetensors*")) - kept):
                path.unlink()


def _weight_paths(state: Any) -> dict[str, str]:
    paths: dict[torch.Tensor, str] = {x: path for path, x in named_leaves({"state": state}).items()}
    return {name: paths[weight] for name, weight in named_weights(state).items()}
