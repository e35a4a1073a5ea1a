"""Reading one shard of a stored run, and rebuilding what its members were trained with."""

import warnings
from collections.abc import Collection, Iterable, Mapping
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
from fnrl.envs.source import Tasks
from fnrl.envs.space_json import space_from_json, space_to_json
from fnrl.experiment.plan.rebuilding import acts, are_scalars, rebuild_algorithm, rebuild_env
from fnrl.experiment.plan.sweep import Sweep, as_algorithm
from fnrl.experiment.store import logs
from fnrl.experiment.store.checkpoints import last_checkpoint, shard_directory
from fnrl.experiment.store.descriptions import (
    Describer,
    Json,
    differences,
    is_code,
    readable,
)
from fnrl.experiment.store.directory import Scratch
from fnrl.experiment.store.files import read_tensors
from fnrl.experiment.store.manifest import Manifest, algorithm_of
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
        """The part of its history, "episodes" or "metrics", as `logs.pack` gives it."""
        files = self.checkpoint.logs if self.checkpoint else []
        parts = [read_tensors(self.directory / name, prefix) for name in files]
        return logs.join([*parts, {n: x for n, x in self.result.items() if n.startswith(prefix)}])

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
            _check_names("variant", given, {c["variant"] for c in self.manifest.configurations})
            given = given.get(stored["variant"])
        if given is None and self.sweep:
            return self.sweep.configurations[index].algo
        if given is None:
            return rebuild_algorithm(stored, to_train=to_train)
        algo = _with_stored_values(as_algorithm(given), stored["settings"])
        sides = [algorithm_of(stored), Describer()(algo)]
        if not to_train:
            for side in sides:
                side["settings"] = {name: x for name, x in side["settings"].items() if acts(name)}
        _warn_of("algo", differences(stored["variant"], *sides))
        return algo

    def sources(self, given: Any, *, to_train: bool = False) -> Sources:
        """The environment `given`, which must have the stored spaces, or else the run's own."""
        if isinstance(given, Mapping):
            _check_names("environment", given, self.manifest.environments)
            given = given.get(self.env_name)
        if given is None and self.sweep:
            return self.sweep.envs[self.env_name]
        if given is None:
            env = resolve_sources(rebuild_env(self.envs.items()))
        else:
            env = resolve_sources(given, self._kwargs_for(given))
        if list(by_task(env)) != list(self.envs):
            wanted = "one environment" if None in self.envs else f"Tasks of {list(self.envs)}"
            raise FnrlError(f"env must be {wanted}, as in training")
        for task, source in by_task(env).items():
            for name in ("observation_space", "action_space"):
                if space_to_json(getattr(source, name)) != self.envs[task][name]:
                    raise FnrlError(f"{source.name} has another {name} than the run was trained on")
            if to_train:
                _warn_of("env", differences(source.name, self.envs[task], Describer()(source)))
        return env

    def _kwargs_for(self, given: Any) -> Json:
        """The run's `env_kwargs` if `given` is what they were passed to. All tasks share them."""
        parts: Mapping[Any, Any] = given.envs if isinstance(given, Tasks) else {None: given}
        kwargs = next(iter(self.envs.values()))["kwargs"]
        if not kwargs or not all(_is(parts.get(t), env["source"]) for t, env in self.envs.items()):
            return None
        if not are_scalars(kwargs):
            raise FnrlError(
                f"the run's env_kwargs, {readable(kwargs)!r:.200}, are not stored exactly; "
                "pass a factory that applies them, such as env=lambda: MyEnv(**env_kwargs)"
            )
        return kwargs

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


def _check_names(kind: str, given: Iterable[Any], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise unknown(kind, str(name), known)


def _warn_of(argument: str, changes: Iterable[str]) -> None:
    if shown := "; ".join(changes):
        warnings.warn(f"{argument} is not the one that was trained ({shown})", stacklevel=4)


def _is(env: Any, source: Json) -> bool:
    """Whether `env` is the stored id or code. Code with a name of its own may have been edited."""
    named = is_code(source) and getattr(env, "__name__", None) == source["code"] != "<lambda>"
    return named or Describer()(env) == source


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
