"""The hash by which formats 1 and 2 knew the user's code. Only `upgrade` calls this.

Stored runs hold its results, so it must never give another.
"""

import ast
import dis
import hashlib
import inspect
import sys
import sysconfig
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, is_dataclass
from enum import Enum
from functools import cache, partial
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from fnrl.core.settings import Configurable
from fnrl.experiment.store.earlier_classes import earlier_fields

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_SIMPLE = (type(None), bool, int, float, complex, str, bytes, np.generic, Enum, range)
_EVERY_PART = "**"


def code_hash(value: Any) -> str:
    return text_hash("\n".join(_Walk(value).given(value)))


def text_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


class _Walk:
    """Yields the pieces of text that stand for a value."""

    def __init__(self, root: Any) -> None:
        while isinstance(root, partial):
            root = root.func
        self._package = _package(root)
        self._seen: set[int] = set()

    def given(self, value: Any) -> Iterator[str]:
        """A value that the user handed over: containers and attributes count."""
        if isinstance(value, Mapping):
            for key in sorted(value, key=str):
                yield from self.given((key, value[key]))
        elif isinstance(value, list | tuple):
            yield str(len(value))
            for part in value:
                yield from self.given(part)
        elif isinstance(value, set | frozenset):
            yield from self.given(sorted(value, key=str))
        elif isinstance(value, PurePath):
            yield str(value)
        elif isinstance(value, nn.Module):
            yield repr(value)
            yield from self._instance(value)
            yield from self.given(value.state_dict())
        elif isinstance(value, (*_SIMPLE, np.ndarray, Tensor, partial, type, FunctionType)):
            yield from self._used(value)
        else:
            yield from self._instance(value)

    def _used(self, value: Any) -> Iterator[str]:
        if isinstance(value, _SIMPLE):
            yield repr(value)
        elif isinstance(value, tuple):
            for part in value:
                yield from self._used(part)
        elif isinstance(value, Tensor):
            yield from self._used(value.detach().double().numpy(force=True))
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            yield f"{value.shape} {hashlib.sha256(value.tobytes()).hexdigest()}"
        elif isinstance(value, partial):
            yield from self.given((value.func, value.args, value.keywords))
        elif isinstance(value, type | FunctionType):
            yield value.__name__
            if id(value) not in self._seen:
                self._seen.add(id(value))
                yield from self._class(value) if isinstance(value, type) else self._function(value)
        elif callable(value) and not isinstance(value, ModuleType):
            yield from self._instance(value)

    def _instance(self, value: Any) -> Iterator[str]:
        yield getattr(value, "__name__", type(value).__name__)
        if id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, MethodType):
            yield from self.given((value.__func__, value.__self__))
            return
        yield from self._used(type(value))
        attributes = getattr(value, "__dict__", {})
        yield from self.given(attributes) if is_dataclass(value) else self._public(attributes)
        yield from self._used(attributes.get("__wrapped__", ()))

    def _class(self, cls: type) -> Iterator[str]:
        if not self._is_users(cls):
            return
        yield from self._used(cls.__bases__)
        try:
            yield _source(cls)
        except (OSError, TypeError, SyntaxError):
            yield from self._public(vars(cls))
        for _, member in sorted(_earlier_members(cls).items()):
            function = getattr(member, "__func__", getattr(member, "fget", member))
            if isinstance(function, FunctionType) and function.__code__.co_filename != "<string>":
                yield from self._used(function)

    def _function(self, function: FunctionType) -> Iterator[str]:
        code, scope = function.__code__, {}
        if self._is_users(function):
            yield from _text(code)
            yield from self._used(function.__defaults__)
            yield from self._public(function.__kwdefaults__ or {})
            scope = {n: function.__globals__.get(n) for n in _names(code, "LOAD_GLOBAL")}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # a variable that has no value yet
                scope[name] = cell.cell_contents
        assigned = _names(code, "STORE_GLOBAL") | _names(code, "STORE_DEREF")
        for name in sorted(scope.keys() - assigned):
            yield from self._used(scope[name])
        for name, part in sorted(_parts_read(code)) if self._is_users(function) else ():
            if name in scope.keys() - assigned:
                yield from self._part(scope[name], part)

    def _part(self, whole: Any, part: str) -> Iterator[str]:
        if part == _EVERY_PART:
            yield from self.given(whole)
        elif isinstance(whole, Mapping):
            yield from self._used(whole.get(part))
        elif not isinstance(whole, ModuleType | type) or self._is_users(whole):
            yield from self._used(inspect.getattr_static(whole, part, None))

    def _public(self, attributes: Mapping[str, Any]) -> Iterator[str]:
        for name in sorted(attributes):
            if not name.startswith("_"):
                yield from self._used((name, attributes[name]))

    def _is_users(self, value: Any) -> bool:
        """Libraries go by name alone, so that upgrading one is not taken for an edit."""
        package = _package(value)
        if package in ("fnrl", "torch", "gymnasium", *sys.builtin_module_names):
            return False
        file = getattr(inspect.getmodule(value), "__file__", None) or ""
        return package == self._package or not file.startswith(_INSTALLED)


def _earlier_members(cls: type) -> dict[str, Any]:
    """An algorithm now inherits its `__repr__`. Then, `dataclass` wrote one, which was hashed."""
    members = dict(vars(cls))
    inherited = [base.__repr__ for base in cls.__mro__[1:]]
    if issubclass(cls, Configurable) and members["__repr__"] in inherited:
        del members["__repr__"]
        if getattr(members.get("__dataclass_params__"), "repr", False):
            members["__repr__"] = _generated_repr(cls)  # type: ignore[arg-type]
    return members


@cache  # it also keeps the function alive, since a walk goes by `id`
def _generated_repr(cls: type) -> Any:
    shown = {name: Any for name, is_shown in earlier_fields(cls).items() if is_shown}
    namespace = {"__annotations__": shown, "__module__": cls.__module__}
    return dataclass(type(cls.__name__, (), namespace)).__repr__


def _package(value: Any) -> str:
    name = getattr(value, "__name__" if isinstance(value, ModuleType) else "__module__", "")
    return str(name).partition(".")[0]


def _source(value: Any) -> str:
    return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(value))))


def _text(code: CodeType) -> list[str]:
    """The source, or else the bytecode. A lambda's source would be the whole line around it."""
    if code.co_name != "<lambda>":
        with suppress(OSError, SyntaxError):
            return [_source(code)]
    return [
        f"{step.opname} {sorted(map(repr, step.argval))}"
        if isinstance(step.argval, frozenset)
        else f"{step.opname} {'' if isinstance(step.argval, CodeType) else step.argval!r}"
        for step in _instructions(code)
    ]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _names(code: CodeType, operation: str) -> set[str]:
    return {step.argval for step in _instructions(code) if step.opname == operation}


def _parts_read(code: CodeType) -> set[tuple[str, str]]:
    """Each `name.part`, `name["part"]` and `**name` of an outer variable that it never sets."""
    steps, read, written = list(_instructions(code)), set(), set()
    for load, first, second in zip(steps, steps[1:], steps[2:], strict=False):
        if load.opname not in ("LOAD_GLOBAL", "LOAD_DEREF"):
            continue
        match first.opname, second.opname:  # a COPY starts an assignment such as `+=`
            case "DICT_MERGE", _:
                read.add((load.argval, _EVERY_PART))
            case "COPY", "LOAD_ATTR":
                written.add((load.argval, second.argval))
            case ("STORE_ATTR", _) | ("LOAD_CONST", "COPY" | "STORE_SUBSCR"):
                written.add((load.argval, first.argval))
            case "LOAD_ATTR" | "LOAD_METHOD" | "LOAD_CONST", _ if isinstance(first.argval, str):
                read.add((load.argval, first.argval))
    return read - written
