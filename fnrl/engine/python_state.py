"""Whether a user's `run_update` would order its phases the same way every time.

Tensor work between phases shows when it runs, but a Python counter or a coin does not. So the code
is read: it may store to no global or attribute, and everything it can reach must be unchangeable.
"""

import builtins
import inspect
import math
from abc import ABC
from collections import namedtuple
from collections.abc import Collection, Hashable, Iterator
from enum import Enum
from functools import cache, partial
from types import CodeType, FunctionType, ModuleType
from typing import Any, Generic

from fnrl.core.reachable import instructions
from fnrl.core.user_code import is_fnrls

_CONSTANTS = (type(None), bool, int, float, str, bytes, range, Enum)
_PURE_BUILTINS = (
    "abs all any bool dict enumerate filter float int isinstance len list map max min range "
    "reversed round sorted str sum super tuple zip"
)
_HARMLESS = {id(value) for value in (math, *map(vars(builtins).get, _PURE_BUILTINS.split()))}
_GENERATED = {  # by `namedtuple` and `dataclass`, or run only when an object is made
    *vars(namedtuple("Empty", "")),
    *("__init__", "__post_init__", "__eq__", "__hash__", "__setattr__", "__delattr__"),
}
_OUTWARD = ("STORE_GLOBAL", "STORE_ATTR", "DELETE_GLOBAL", "DELETE_ATTR", "IMPORT_NAME")


class _MayChange(Exception):
    pass


def values_read(
    owner: Any, method: str, phases: Collection[Any], held: Collection[Any]
) -> Hashable | None:
    """The constants that `owner.method` can read outside `phases`, or None if it may keep state.

    `held` are the classes and the other Python values in its arguments.
    """
    walk = _Walk(owner, {_function_of(phase) for phase in phases})
    try:
        return (*walk.attributes(frozenset([method])), *walk.value(tuple(held)))
    except _MayChange:
        return None


class _Walk:
    def __init__(self, owner: Any, phases: set[Any]) -> None:
        self._owner, self._seen = owner, phases

    def attributes(self, names: frozenset[str]) -> Iterator[Any]:
        """Those of `names` that the owner has, and its special methods, such as `__call__`."""
        classes = [cls for cls in type(self._owner).__mro__ if not _is_library_class(cls)]
        for namespace in map(vars, (self._owner, *classes)):
            for name in sorted(namespace):
                if name in names or _is_special_method(name, namespace[name]):
                    yield from self.value(namespace[name])

    def value(self, value: Any) -> Iterator[Any]:
        value = _function_of(value)
        if isinstance(value, _CONSTANTS):
            yield value
        elif type(value) is tuple:
            for part in value:
                yield from self.value(part)
        elif id(value) in _HARMLESS or value is self._owner or _is_library(value):
            return
        elif isinstance(value, type) and issubclass(value, tuple):
            yield from self._named_tuple(value)
        elif not isinstance(value, FunctionType) or vars(value):
            raise _MayChange
        elif value not in self._seen:
            self._seen.add(value)
            yield value
            yield from self._function(value)

    def _named_tuple(self, cls: Any) -> Iterator[Any]:
        """All that the user added to its fields."""
        for each in cls.__mro__:
            if each not in self._seen and not _is_library_class(each):
                self._seen.add(each)
                for name, member in sorted(vars(each).items()):
                    is_added = name not in _GENERATED and name not in getattr(cls, "_fields", ())
                    if _is_special_method(name, member) or (is_added and name[:2] != "__"):
                        yield from self.value(member)

    def _function(self, function: FunctionType) -> Iterator[Any]:
        names, outer = _names_in(function.__code__)
        scope = vars(builtins) | function.__globals__
        reached = [scope.get(name) for name in outer]
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        reached += [cell.cell_contents for name, cell in cells if name != "__class__"]
        reached += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        for value in reached:
            yield from self.value(value)
        yield from self.attributes(names)


@cache
def _names_in(code: CodeType) -> tuple[frozenset[str], tuple[str, ...]]:
    """The attributes, and the globals, that `code` and the functions within it use."""
    steps = list(instructions(code))
    rebound = {step.argval for step in steps if step.opname == "STORE_DEREF"}
    if rebound.intersection(code.co_freevars) or any(step.opname in _OUTWARD for step in steps):
        raise _MayChange
    attributes = frozenset(s.argval for s in steps if s.opname.endswith(("_ATTR", "_METHOD")))
    if any(name.startswith("__") for name in attributes):
        raise _MayChange
    return attributes, tuple(step.argval for step in steps if step.opname == "LOAD_GLOBAL")


def _is_special_method(name: str, member: Any) -> bool:
    return name[:2] == "__" and name not in _GENERATED and isinstance(member, FunctionType)


def _is_library_class(cls: type) -> bool:
    return is_fnrls(cls) or cls in (object, tuple, ABC, Generic)


def _function_of(value: Any) -> Any:
    if isinstance(value, property):
        return value.fget
    is_wrapper = inspect.ismethod(value) or isinstance(value, staticmethod | classmethod)
    return value.__func__ if is_wrapper else value


def _is_library(value: Any) -> bool:
    """fnrl's own code keeps no state, and what torch does is seen as it runs."""
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] in ("fnrl", "torch")
    return value is partial or (isinstance(value, type | FunctionType) and is_fnrls(value))
