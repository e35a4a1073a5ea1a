"""The algorithms and environments behind a stored shard: given again, remembered or rebuilt."""

import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any, NamedTuple

from fnrl.algorithms.base import Algorithm
from fnrl.core.errors import FnrlError, unknown
from fnrl.envs.pilots import Pilot, no_step
from fnrl.envs.source import EnvSource, Tasks
from fnrl.envs.space_json import space_to_json
from fnrl.experiment.plan.rebuilding import (
    acts,
    are_scalars,
    as_stored,
    rebuild_algorithm,
    rebuild_env,
)
from fnrl.experiment.plan.sweep import Named, as_algorithm
from fnrl.experiment.store.descriptions import Describer, Json, differences, is_code, readable
from fnrl.experiment.store.manifest import algorithm_of
from fnrl.experiment.store.stored_shard import StoredShard
from fnrl.training.sources import Sources, by_task, resolve_sources, warn_of_flaws


class Names(NamedTuple):
    """Those of a whole run, which may span directories, and of one directory's configurations."""

    variants: Collection[str]
    envs: Collection[str]
    variant_of: Sequence[str]


class TrainedWith:
    def __init__(self, shard: StoredShard, named: Named, names: Names) -> None:
        """`named` has the objects themselves, as far as this process has passed them to `train`."""
        self._shard, self._named, self._names = shard, named, names

    def algorithm(self, slot: int, given: Any, *, to_train: bool = False) -> Algorithm:
        """A slot's algorithm: with the code of the one `given`, or else as best it is known."""
        index = self._shard.slots[slot][0]
        stored = self._shard.manifest.configurations[index]
        if isinstance(given, Mapping):
            _check_names("variant", given, self._names.variants)
            given = given.get(self._names.variant_of[index])
        if given is None and index in self._named.algos:
            return self._named.algos[index]
        if given is None:
            return rebuild_algorithm(stored, to_train=to_train)
        algo = _with_stored_values(as_algorithm(given), stored["settings"])
        sides = [algorithm_of(stored), Describer()(algo)]
        if not to_train:
            for side in sides:
                side["settings"] = {name: x for name, x in side["settings"].items() if acts(name)}
        _warn_of("algo", differences(stored["variant"], *sides))
        return algo

    def sources(self, given: Any, pilot: Pilot = no_step, *, to_train: bool = False) -> Sources:
        """The environment `given`, which must have the stored spaces, or else the run's own."""
        most = self._shard.manifest.options["max_envs"]
        if isinstance(given, Mapping):
            _check_names("environment", given, self._names.envs)
            given = given.get(self._shard.env_name)
        if given is None and self._shard.env_name in self._named.envs:
            return self._named.envs[self._shard.env_name]
        if given is None:
            env = resolve_sources(rebuild_env(self._shard.envs.items(), pilot, most))
        else:
            env = resolve_sources(given, self._kwargs_for(given), pilot, most)
        warn_of_flaws(env)
        if to_train:
            env = as_stored(env, self._shard.envs.items())
        sources, stored = by_task(env), self._shard.envs
        if list(sources) != list(stored):
            wanted = "one environment" if None in stored else f"Tasks of {list(stored)}"
            raise FnrlError(f"env must be {wanted}, as in training")
        for task, source in sources.items():
            for name in ("observation_space", "action_space"):
                if space_to_json(getattr(source, name)) != stored[task][name]:
                    raise FnrlError(f"{source.name} has another {name} than the run was trained on")
            if to_train:
                _warn_of("env", differences(source.name, stored[task], Describer()(source)))
        return env

    def source(self, task: str | None, given: Any, pilot: Pilot = no_step) -> EnvSource:
        """The one of `sources` in which `task` is played."""
        return by_task(self.sources(given, pilot))[self._shard.task(task)]

    def _kwargs_for(self, given: Any) -> Json:
        """The run's `env_kwargs` if `given` is what they were passed to. All tasks share them."""
        parts: Mapping[Any, Any] = given.envs if isinstance(given, Tasks) else {None: given}
        stored = self._shard.envs
        kwargs = next(iter(stored.values()))["kwargs"]
        if not kwargs or not all(_is(parts.get(t), env["source"]) for t, env in stored.items()):
            return None
        if not are_scalars(kwargs):
            raise FnrlError(
                f"the run's env_kwargs, {readable(kwargs)!r:.200}, are not stored exactly; "
                "pass a factory that applies them, such as env=lambda: MyEnv(**env_kwargs)"
            )
        return kwargs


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
