"""Algorithms and environments as JSON values, and how those read to a user."""

import math
from collections.abc import Iterator, Mapping
from textwrap import shorten
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import load_env_creator

from fnrl.algorithms.base import Algorithm
from fnrl.algorithms.table import ALGORITHMS
from fnrl.envs.source import EnvSource
from fnrl.envs.space_json import space_to_json
from fnrl.experiment.store.code_hashes import code_hash, name_of
from fnrl.training.sources import Sources, by_task

Json = Any
SHOWN_LETTERS = 120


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
            self._code[id(value)] = value, {"code": name_of(value), "hash": code_hash(value)}
        return self._code[id(value)][1]

    def _environment(self, source: EnvSource) -> Json:
        return {
            "source": source.id or self(source.origin),
            "kwargs": self(source.kwargs),
            "twin": source.tensor is not None and source.make is not None,
            "stepping": source.stepping,
            "images": self(source.images),
            "logged": self(source.logged),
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
    return {"registered": {"code": name_of(creator), "hash": code_hash((creator, spec.kwargs))}}


def built_in_name(algo: Algorithm) -> str | None:
    return next((name for name, cls in ALGORITHMS.items() if type(algo) is cls), None)


def is_code(value: Json) -> bool:
    return isinstance(value, dict) and value.keys() == {"code", "hash"}


def _is_algorithm(value: Json) -> bool:
    return isinstance(value, dict) and value.keys() == {"algorithm", "settings"}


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


class Edit(str):
    """A difference within code that has kept its name."""


def differences(path: str, stored: Json, given: Json) -> Iterator[str]:
    """One phrase for each place where two descriptions differ."""
    if stored == given:
        return
    if is_code(stored) and is_code(given) and stored["code"] == given["code"]:
        yield Edit(f"{path}: {stored['code']}, or code that it uses, has been edited")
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
        yield _change(path, readable(stored), readable(given))


def _change(path: str, old: Any, new: Any) -> str:
    """Of long tuples, the first entry that differs."""
    if isinstance(old, tuple) and isinstance(new, tuple) and len(repr((old, new))) > SHOWN_LETTERS:
        if len(old) != len(new):
            return f"{path}: {len(old):,} entries -> {len(new):,}"
        for place in (place for place in range(len(old)) if old[place] != new[place]):
            return _change(f"{path}[{place}]", old[place], new[place])
    sides = (
        shorten(repr(side), 200, placeholder=" ...", break_long_words=False) for side in (old, new)
    )
    return f"{path}: {' -> '.join(sides)}"
