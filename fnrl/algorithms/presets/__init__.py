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


def _tables(name: str) -> dict[str, dict[str, Any]]:
    for path in files(__name__).iterdir():
        if path.name == f"{name.lower()}.toml":
            return tomllib.loads(path.read_text("utf-8"))
    return {}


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
    names = (path.name[:-5] for path in files(__name__).iterdir() if path.name.endswith(".toml"))
    found = {}
    for name in sorted(names):
        if tuned := find_preset(name, env_id):
            found[name] = changed_settings(tuned.algo)
    return found


def preset(name: str, env_id: str) -> Algorithm:
    """The named algorithm with the settings tuned for an environment. Change it with `replace`."""
    found = find_preset(name, env_id)
    if found is None:
        there = ", ".join(_tables(name)) or "no environment"
        raise FnrlError(f"{name} has no preset for {env_id!r}; it has presets for {there}")
    return found.algo
