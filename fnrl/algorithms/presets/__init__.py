"""Tuned settings, kept as data: one TOML file for each algorithm, one table for each environment.

A table holds settings, and the `steps` that they were tuned for. A file such as `td3-gsde.toml`
holds another form of the algorithm before the hyphen.
"""

import tomllib
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

from fnrl.algorithms.base import Algorithm
from fnrl.algorithms.table import algorithm_class
from fnrl.core.errors import FnrlError
from fnrl.core.settings import changed_settings


class Preset(NamedTuple):
    algo: Algorithm
    steps: int


def _names() -> list[str]:
    return sorted(x.name[:-5] for x in files(__name__).iterdir() if x.name.endswith(".toml"))


def _tables(name: str) -> dict[str, dict[str, Any]]:
    if name.lower() not in _names():
        return {}
    return tomllib.loads((files(__name__) / f"{name.lower()}.toml").read_text("utf-8"))


def find_preset(name: str, env_id: str) -> Preset | None:
    tables = _tables(name)
    cls = algorithm_class(name.partition("-")[0] if tables else name)
    settings = tables.get(env_id)
    if settings is None:
        return None
    steps = settings.pop("steps")
    return Preset(cls(**settings), steps)


@cache
def tuned_settings(env_id: str) -> dict[str, dict[str, Any]]:
    """By the name of each preset for the environment, its settings that are not the defaults."""
    found = {name: find_preset(name, env_id) for name in _names()}
    return {name: changed_settings(tuned.algo) for name, tuned in found.items() if tuned}


def given_by_preset(algo: Algorithm) -> set[str]:
    """The settings that `algo` seems to have kept from a preset: three of one, or most of it."""
    changed, given = changed_settings(algo), set()
    for name in _names():
        if algorithm_class(name.partition("-")[0]) is type(algo):
            for env_id in _tables(name):
                tuned = changed_settings(preset(name, env_id))
                kept = {key for key, value in tuned.items() if changed.get(key, ...) == value}
                given |= kept if len(kept) > min(2, len(tuned) / 2) else set()
    return given


def preset(name: str, env_id: str) -> Algorithm:
    """The named algorithm with the settings tuned for an environment. Change it with `replace`."""
    found = find_preset(name, env_id)
    if found is None:
        there = ", ".join(_tables(name)) or "no environment"
        raise FnrlError(f"{name} has no preset for {env_id!r}; it has presets for {there}")
    return found.algo
