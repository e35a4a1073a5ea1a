"""The named parts of a value that count as data."""

import argparse
import os
from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from functools import cache, cached_property
from inspect import getattr_static
from types import ModuleType, SimpleNamespace
from typing import Any

import gymnasium as gym
from torch import nn

from fnrl.experiment.store.evidence.first_values import first_entries
from fnrl.experiment.store.evidence.ownership import is_users

_NAMESPACES = (argparse.Namespace, SimpleNamespace)
_DATA_LIBRARIES = ("scipy.", "sklearn.", "networkx.")  # their objects hold no connections
# Python and Gymnasium keep these for themselves.
_BOOKKEEPING = ("_abc_impl", "_is_protocol")
_GYMNASIUMS = ("metadata", "spec")


def parts_of(value: Any, given: str) -> Mapping[Any, Any] | None:
    """None for a library's object, which may be a connection, a logger or a generator."""
    if isinstance(value, Mapping):
        return None if value is os.environ else first_entries(value)
    if isinstance(value, ModuleType | type):
        return _namespace(value) if is_users(value, given) else None
    kind = type(value)
    is_data = isinstance(value, _NAMESPACES) or kind.__module__.startswith(_DATA_LIBRARIES)
    if is_data or is_users(kind, given):
        return _attributes(value)
    if is_dataclass(value):  # without defaults, so that a library may add fields
        entries = first_entries(value)
        values = {f: entries.get(f.name, MISSING) for f in fields(value) if f.compare}
        return {f.name: x for f, x in values.items() if not _is_default(x, f.default)}
    if callable(value) and not isinstance(value, nn.Module):
        return {name: x for name, x in _attributes(value).items() if not name.startswith("_")}
    return None


def _is_default(value: Any, default: Any) -> bool:
    return value is default or (isinstance(value, int | float | str) and value == default)


def _namespace(owner: ModuleType | type) -> dict[str, Any]:
    is_env = isinstance(owner, type) and issubclass(owner, gym.Env | gym.vector.VectorEnv)
    left_out = _BOOKKEEPING + _GYMNASIUMS * is_env
    return {
        name: value
        for name, value in first_entries(
            vars(owner) if isinstance(owner, ModuleType) else owner
        ).items()
        if name not in left_out and (not name.startswith("__") or _is_written(value))
    }


def _is_written(method: Any) -> bool:
    """Rather than generated, as a dataclass's are."""
    code = getattr(getattr(method, "__func__", method), "__code__", None)
    return bool(code and is_users(method) and "__create_fn__" not in code.co_qualname)


def _attributes(value: Any) -> dict[str, Any]:
    kind = type(value)
    left_out = _torchs() if isinstance(value, nn.Module) else ()
    return {
        name: part
        for name, part in first_entries(value).items()
        if not (name.startswith("__") or name in left_out)
        and not isinstance(getattr_static(kind, name, None), cached_property)
    }


@cache
def _torchs() -> set[str]:
    return set(vars(nn.Module()))
