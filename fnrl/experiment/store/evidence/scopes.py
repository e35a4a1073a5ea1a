"""The values behind the names that a function takes from outside, and behind their parts."""

import argparse
import os
from collections.abc import Hashable, Mapping
from dataclasses import MISSING, fields, is_dataclass
from functools import cached_property
from inspect import getattr_static
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import gymnasium as gym
from torch import nn

from fnrl.experiment.store.evidence.first_values import first_entries
from fnrl.experiment.store.evidence.ownership import imported, is_users
from fnrl.experiment.store.evidence.syntax import Step, Syntax

Scope = dict[str, tuple[Any, Hashable, Any]]  # the holder, the key and the value behind each name
_NAMESPACES = (argparse.Namespace, SimpleNamespace)
_DATA_LIBRARIES = ("scipy.", "sklearn.", "networkx.")  # their objects hold no connections
# Python, Gymnasium and torch keep these for themselves.
_BOOKKEEPING = ("_abc_impl", "_is_protocol")
_GYMNASIUMS = ("metadata", "spec")
_TORCHS = set(vars(nn.Module()))


def holder_of(value: Any, step: Step, given: str) -> tuple[Any, Any] | None:
    """What holds the part that `step` names, and that part. A method needs all of its object."""
    if (parts := parts_of(value, given)) is None:
        return None
    if isinstance(value, ModuleType):
        return vars(value), parts.get(step.key)
    if isinstance(value, Mapping) and not step.is_attribute:
        return value, parts.get(step.key)
    kinds = (value if isinstance(value, type) else type(value)).__mro__
    for holder in (value, *kinds) if step.is_attribute else ():
        held = parts if holder is value else parts_of(holder, given) or {}
        if step.key in held:
            return None if hasattr(type(held[step.key]), "__get__") else (holder, held[step.key])
    return None


def _cells(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def closure_of(function: FunctionType) -> dict[str, Any]:
    return {n: x for n, cell in _cells(function).items() for x in first_entries(cell).values()}


def scope_of(function: FunctionType, syntax: Syntax) -> Scope:
    """Of the names that it takes from outside."""
    names, cells = function.__globals__, _cells(function)
    first = first_entries(names)
    scope: Scope = {
        name: (names, name, first[name])
        for name in syntax.outer
        if name in first and not name.startswith("__")
    }
    scope |= {name: (cells[name], name, x) for name, x in closure_of(function).items()}
    for alias, (source, name) in syntax.imports.items():
        scope.pop(alias, None)
        if module := imported(source, name, names.get("__package__")):
            value = first_entries(vars(module)).get(name) if name else module
            scope[alias] = vars(module), name, value
    return scope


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
    entries = first_entries(vars(owner) if isinstance(owner, ModuleType) else owner)
    return {
        name: value
        for name, value in entries.items()
        if name not in left_out and (not name.startswith("__") or _is_written(value))
    }


def _is_written(method: Any) -> bool:
    """Rather than generated, as a dataclass's are."""
    code = getattr(getattr(method, "__func__", method), "__code__", None)
    return bool(code and is_users(method) and "__create_fn__" not in code.co_qualname)


def _attributes(value: Any) -> dict[str, Any]:
    kind = type(value)
    left_out = _TORCHS if isinstance(value, nn.Module) else ()
    return {
        name: part
        for name, part in first_entries(value).items()
        if not (name.startswith("__") or name in left_out)
        and not isinstance(getattr_static(kind, name, None), cached_property)
    }
