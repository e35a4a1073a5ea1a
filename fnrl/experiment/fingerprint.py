"""A hash of the user's code, by which an edit is noticed.

It covers a function's source without comments or layout, its defaults, and what it uses from its
closure and its module: numbers, strings, tuples, arrays, and the user's other functions and
classes. Lists and dicts that it merely refers to are left out, since they often hold counters.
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
from enum import Enum
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_SIMPLE = (type(None), bool, int, float, complex, str, bytes, np.generic, Enum, range)


def name_of(value: Any) -> str:
    while isinstance(value, partial):
        value = value.func
    return getattr(value, "__name__", type(value).__name__)


def fingerprint(value: Any) -> str:
    text = "\n".join(_Walk(value).given(value))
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
        yield name_of(value)
        if id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, MethodType):
            yield from self.given((value.__func__, value.__self__))
            return
        yield from self._used(type(value))
        yield from self._public(getattr(value, "__dict__", {}))

    def _class(self, cls: type) -> Iterator[str]:
        if not self._is_users(cls):
            return
        yield from self._used(cls.__bases__)
        try:
            yield _source(cls)
        except (OSError, TypeError, SyntaxError):
            yield from self._public(vars(cls))
        for _, member in sorted(vars(cls).items()):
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
            if isinstance(module := scope[name], ModuleType) and self._is_users(module):
                attributes = _names(code, "LOAD_ATTR") | _names(code, "LOAD_METHOD")
                yield from self._public({n: x for n, x in vars(module).items() if n in attributes})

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
