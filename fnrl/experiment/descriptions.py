"""Algorithms and environments as JSON values, and what can be rebuilt from those without code."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import load_env_creator

from fnrl.algorithms.base import Algorithm
from fnrl.algorithms.table import ALGORITHMS
from fnrl.core.errors import FnrlError
from fnrl.envs.builtin import OWN_TASKS
from fnrl.envs.source import EnvSource, Tasks, resolve
from fnrl.envs.space_json import space_to_json
from fnrl.experiment.fingerprint import fingerprint, name_of
from fnrl.training.trainer import Sources, by_task

Json = Any


class Describer:
    """Turns values into JSON. Code becomes a name and a hash, computed once for each object."""

    def __init__(self) -> None:
        self._code: dict[int, tuple[Any, Json]] = {}

    def __call__(self, value: Any) -> Json:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, float) and not math.isfinite(value):
            return {"code": str(value), "hash": ""}
        if isinstance(value, bool | int | float | str | None):
            return value
        if isinstance(value, list | tuple):
            return [self(part) for part in value]
        if isinstance(value, Mapping):
            return {str(key): self(part) for key, part in value.items()}
        if isinstance(value, Algorithm):
            name = built_in_name(value) or self(type(value))
            return {"algorithm": name, "settings": self(value.settings())}
        if isinstance(value, EnvSource):
            return self._environment(value)
        if id(value) not in self._code:
            self._code[id(value)] = value, {"code": name_of(value), "hash": fingerprint(value)}
        return self._code[id(value)][1]

    def _environment(self, source: EnvSource) -> Json:
        return {
            "source": source.id or self(source.origin),
            "kwargs": self(source.kwargs),
            "twin": source.tensor is not None and source.make is not None,
            "max_steps": source.max_steps,
            "observation_space": space_to_json(source.observation_space),
            "action_space": space_to_json(source.action_space),
            **_registration(source.name),
        }

    def sources(self, env: Sources) -> Json:
        """A list of `[task, environment]`, where a lone environment's task is null."""
        return [[task, self(source)] for task, source in by_task(env).items()]


def _registration(env_id: str) -> Json:
    """The code behind an id that is not Gymnasium's own, since the id alone shows no edit."""
    spec = gym.registry.get(env_id)
    if spec is None or spec.entry_point is None or str(spec.entry_point).startswith("gymnasium."):
        return {}
    entry = spec.entry_point
    creator = load_env_creator(entry) if isinstance(entry, str) else entry
    return {"registered": {"code": name_of(creator), "hash": fingerprint((creator, spec.kwargs))}}


def built_in_name(algo: Algorithm) -> str | None:
    return next((name for name, cls in ALGORITHMS.items() if type(algo) is cls), None)


def is_code(value: Json) -> bool:
    return isinstance(value, dict) and value.keys() == {"code", "hash"}


def _is_algorithm(value: Json) -> bool:
    return isinstance(value, dict) and value.keys() == {"algorithm", "settings"}


def _holds_code(value: Json) -> bool:
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return is_code(value) or any(map(_holds_code, parts))


def are_scalars(kwargs: Json) -> bool:
    """Then they are stored exactly. A stored list may have been a tuple, and a key a number."""
    return not any(isinstance(value, list | dict) for value in kwargs.values())


def acts(setting: str) -> bool:
    """Whether a policy depends on the function in this setting."""
    return setting.endswith("network")


def readable(value: Json, with_hash: bool = False) -> Any:
    """A stored setting as users know it: tuples for lists, and names for code."""
    if is_code(value):
        return value["code"] + (f" #{value['hash'][:8]}" if with_hash else "")
    if _is_algorithm(value):
        settings = readable(value["settings"], with_hash).items()
        return f"{readable(value['algorithm'])}({', '.join(f'{n}={v}' for n, v in settings)})"
    if isinstance(value, dict):
        return {key: readable(part, with_hash) for key, part in value.items()}
    if isinstance(value, list):
        return tuple(readable(part, with_hash) for part in value)
    return value


def differences(path: str, stored: Json, given: Json) -> Iterator[str]:
    """One phrase for each place where two descriptions differ."""
    if stored == given:
        return
    if is_code(stored) and is_code(given) and stored["code"] == given["code"]:
        yield f"{path}: {stored['code']} has been edited"
    elif _is_algorithm(stored) and _is_algorithm(given):
        if stored["algorithm"] != given["algorithm"]:
            yield from differences(path, stored["algorithm"], given["algorithm"])
        else:
            yield from differences(path, stored["settings"], given["settings"])
    elif all(isinstance(value, dict) and not is_code(value) for value in (stored, given)):
        for key in stored | given:
            place = f"{path}.{key}" if path else key
            yield from differences(place, stored.get(key), given.get(key))
    else:
        yield f"{path}: {readable(stored)!r:.200} -> {readable(given)!r:.200}"


def rebuild_algorithm(stored: Json, *, to_train: bool) -> Algorithm:
    """A built-in algorithm from its description.

    To act, it needs none of the user's functions but the networks; defaults stand in for the rest.
    """
    name = stored["algorithm"]
    if is_code(name) or name not in ALGORITHMS:
        raise _needs(f"the algorithm class {readable(name)}", "algo")
    cls, settings = ALGORITHMS[name], {}
    for entry in fields(cls):
        if entry.name not in stored["settings"]:
            continue
        value = stored["settings"][entry.name]
        if not is_code(value):
            settings[entry.name] = readable(value)
        elif value != Describer()(entry.default) and (to_train or acts(entry.name)):
            raise _needs(f"{entry.name}={value['code']}", "algo")
    algo = cls(**settings)
    swept = {n: stored["settings"].get(n, value) for n, value in algo.swept_settings().items()}
    return algo.replace(**swept)


def rebuild_source(stored: Json) -> EnvSource:
    """A registered environment from its description. No module that it names is imported."""
    inexact = "registered" in stored and not are_scalars(stored["kwargs"])
    if is_code(stored["source"]) or _holds_code(stored["kwargs"]) or inexact:
        raise _needs(f"the environment {readable(stored['source'])}", "env")
    module, _, name = stored["source"].rpartition(":")
    if module or (name not in gym.registry and name not in OWN_TASKS):
        raise _needs(f"the environment {stored['source']}", "env")
    return resolve(name, stored["kwargs"])


def rebuild_env(stored: Json) -> EnvSource | Tasks:
    """What `train` takes as `env`, from the result of `Describer.sources`."""
    tasks = {task: rebuild_source(source) for task, source in stored}
    return tasks.get(None) or Tasks(tasks)


class NeedsCode(FnrlError):
    """The stored run names code of the user's that was not handed over."""

    what: str


def _needs(what: str, argument: str) -> NeedsCode:
    error = NeedsCode(f"this needs {what}, and a stored run holds no code; pass it as {argument}=")
    error.what = what
    return error
