"""The values behind the names that a function takes from outside, and behind their parts."""

from collections.abc import Hashable, Mapping
from types import CellType, FunctionType, ModuleType
from typing import Any

from fnrl.experiment.store.evidence.first_values import first_entries
from fnrl.experiment.store.evidence.ownership import imported
from fnrl.experiment.store.evidence.parts import parts_of
from fnrl.experiment.store.evidence.syntax import Step, Syntax

Scope = dict[str, tuple[Any, Hashable, Any]]  # the holder, the key and the value behind each name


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
