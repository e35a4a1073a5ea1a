"""Reading one shard of a stored run, and rebuilding what its members were trained with."""

import warnings
from collections.abc import Mapping
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor

from fnrl.algorithms.base import Algorithm
from fnrl.core import random
from fnrl.core.errors import FnrlError, unknown
from fnrl.core.tree import from_named, named_leaves, under
from fnrl.envs.space_json import space_from_json, space_to_json
from fnrl.experiment import history
from fnrl.experiment.checkpoints import last_checkpoint, shard_directory
from fnrl.experiment.descriptions import (
    Describer,
    Json,
    differences,
    is_code,
    readable,
    rebuild_algorithm,
    rebuild_env,
)
from fnrl.experiment.directory import Scratch
from fnrl.experiment.files import read_tensors
from fnrl.experiment.manifest import Manifest, algorithm_of
from fnrl.experiment.sweep import Sweep, as_algorithm
from fnrl.training.trainer import NEVER, Sources, by_task, resolve_sources


class StoredShard:
    """A shard at its last whole checkpoint.

    Attributes:
        sweep: the objects that it was trained with, if that was in this process.
    """

    def __init__(
        self, run: Path, manifest: Manifest, number: int, sweep: Sweep | None, keep: Scratch | None
    ) -> None:
        self.manifest, self.sweep, self._keep = manifest, sweep, keep
        self.slots = manifest.shards[number]
        self.directory = shard_directory(run, number)
        self.checkpoint = last = last_checkpoint(self.directory, with_rows=False)
        self.steps = last.steps if last else 0
        self.env_name = manifest.configurations[self.slots[0][0]]["env"]
        self.envs: dict[str | None, Json] = dict(manifest.environments[self.env_name])
        self.result = read_tensors(last.result) if last and last.is_scored() else {}
        never = torch.full((len(self.slots),), NEVER)
        self.diverged_at = self.tensors("diverged_at")["diverged_at"] if last else never

    def tensors(self, prefix: str, slot: int | None = None) -> dict[str, Tensor]:
        if self.checkpoint is None:
            raise FnrlError("this member has no checkpoint yet; resume the run to train it")
        if not self.checkpoint.path.exists():
            raise FnrlError(f"{self.checkpoint.path} has been replaced; load the run again")
        return read_tensors(self.checkpoint.path, prefix, slot)

    def log(self, prefix: str) -> dict[str, Tensor]:
        """The part of its history, "episodes" or "metrics", as `history.pack` gives it."""
        files = self.checkpoint.logs if self.checkpoint else []
        parts = [read_tensors(self.directory / name, prefix) for name in files]
        return history.join(
            [*parts, {n: x for n, x in self.result.items() if n.startswith(prefix)}]
        )

    def scores(self, purpose: str) -> Tensor:
        """Mean returns `[tasks, members]`, NaN where there are none."""
        absent = torch.full((len(self.envs), len(self.slots), 1), torch.nan, dtype=torch.float64)
        return self.result.get(f"scores.{purpose}", absent).mean(-1)

    def task(self, name: str | None) -> str | None:
        """`name`, once it is known to be one of its tasks."""
        if name in self.envs:
            return name
        if None in self.envs:
            raise FnrlError(f"this run has no tasks, so leave out task={name!r}")
        if name is None:
            raise FnrlError(f"this run has several tasks; pass task= one of {list(self.envs)}")
        raise unknown("task", str(name), map(str, self.envs))

    @cached_property
    def spaces(self) -> dict[str | None, tuple[Space, Space]]:
        """The observation and action space of each task."""
        return {
            task: (space_from_json(env["observation_space"]), space_from_json(env["action_space"]))
            for task, env in self.envs.items()
        }

    def algorithm(self, slot: int, given: Any, *, to_train: bool = False) -> Algorithm:
        """A slot's algorithm: with the code of the one `given`, or else as best it is known."""
        index = self.slots[slot][0]
        stored = self.manifest.configurations[index]
        if isinstance(given, Mapping):
            given = given.get(stored["variant"])
        if given is None and self.sweep:
            return self.sweep.configurations[index].algo
        if given is None:
            return rebuild_algorithm(stored, to_train=to_train)
        algo = _with_stored_values(as_algorithm(given), stored["settings"])
        changes = differences(stored["variant"], algorithm_of(stored), Describer()(algo))
        if to_train and (shown := "; ".join(changes)):
            warnings.warn(f"algo is not the one that was trained ({shown})", stacklevel=4)
        return algo

    def sources(self, given: Any) -> Sources:
        """The environment `given`, which must have the stored spaces, or else the run's own."""
        if isinstance(given, Mapping):
            given = given.get(self.env_name)
        if given is None and self.sweep:
            return self.sweep.envs[self.env_name]
        env = resolve_sources(rebuild_env(self.envs.items()) if given is None else given, None)
        if list(by_task(env)) != list(self.envs):
            wanted = "one environment" if None in self.envs else f"Tasks of {list(self.envs)}"
            raise FnrlError(f"env must be {wanted}, as in training")
        for task, source in by_task(env).items():
            for name in ("observation_space", "action_space"):
                if space_to_json(getattr(source, name)) != self.envs[task][name]:
                    raise FnrlError(f"{source.name} has another {name} than the run was trained on")
        return env

    def state(self, algo: Algorithm, tensors: Mapping[str, Tensor], stacked: bool) -> Any:
        """Stored tensors, of one member or of all, in the structure of `algo`'s state."""
        pairs = self.spaces
        spaces: Any = pairs.get(None) or [{t: pair[i] for t, pair in pairs.items()} for i in (0, 1)]
        template = algo.init(random.key(0), *spaces)
        # A stand-in for the user's loss may declare settings that were never stored.
        width = (len(self.slots),) if stacked else ()
        settings = {f"settings.{name}": x.expand(width) for name, x in template.settings.items()}
        named = settings | under("state", tensors)
        state = from_named(template, named)
        for path, like in named_leaves(template).items():
            if named[path].shape != (*width, *like.shape):
                raise FnrlError(
                    f"algo gives {path} another shape than the run's; pass the same one"
                )
        return state


def _with_stored_values(algo: Algorithm, stored: Json) -> Algorithm:
    """`algo`'s functions, with the stored numbers and names for its other settings."""
    own, plain = algo.settings(), bool | int | float | str | None
    names = {entry.name for entry in fields(algo)} | own.keys()
    values = {
        name: readable(value)
        for name, value in stored.items()
        if name in names
        and not is_code(value)
        and all(isinstance(part, plain) for part in (value if isinstance(value, list) else [value]))
    }
    return algo.replace(**values)
