"""Another process imports the user's modules afresh. This brings it what has been set in them."""

import io
import pickle
import sys
import zlib
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, EnumMeta
from functools import partial
from importlib import import_module
from numbers import Number
from operator import setitem
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec

from fnrl.core.errors import FnrlError
from fnrl.core.holders import ABSENT, GENERATORS, Holder, Items, Slot, Variables, checksum
from fnrl.core.reachable import Reachable, instructions, is_users_own

MOST_SENT, MOST_ENTRIES = 2**26, 1000  # bytes of an array; entries that are compared one by one
_PLAIN = (type(None), Number, str, bytes, range, Enum, PurePath, np.generic, torch.dtype)
_CODE = (type, FunctionType, BuiltinFunctionType, ModuleType)
_ADDERS = {"add", "append", "extend", "setdefault", "update"}


@dataclass(eq=False)
class _Value:
    """`pickled` has the value, or its class if it has `parts`. It is empty if it cannot be sent."""

    mark: Hashable
    pickled: bytes = b""
    parts: dict[tuple[bool, Any], "_Value | None"] | None = None


_Done = dict[int, tuple[Any, _Value]]  # by id, each object that has been brought in line


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.code = list[Any]()

    def reducer_override(self, value: Any) -> Any:
        code = value
        if isinstance(value, EnvSpec) and isinstance(value.entry_point, str):
            module, _, name = value.entry_point.partition(":")
            code = getattr(sys.modules.get(module), name, None)
        if isinstance(code, type | FunctionType | ModuleType) and is_users_own(code):
            self.code.append(code)
        return super().reducer_override(value)


def dumps(value: Any) -> bytes:
    """As cloudpickle's, with what the user's code in `value` can reach in imported modules."""
    (pickler := _Pickler(file := io.BytesIO())).dump(value)
    modules = _Description(pickler.code).modules if pickler.code else {}
    return pickle.dumps((modules, file.getvalue()))


def loads(data: bytes) -> Any:
    modules, pickled = pickle.loads(data)
    done: _Done = {}
    for name, module in modules.items():
        with suppress(ImportError):  # the code reports that itself, if it needs the module
            _update(import_module(name), module, name, done)
    return pickle.loads(pickled)


class _Description:
    """Of each imported module of the user's, as far as `code` leads."""

    def __init__(self, code: list[Any]) -> None:
        reach = Reachable(roots := [x for x in code if not isinstance(x, ModuleType)])
        named = {id(holder.target) for holder in reach.holders}
        if held := [x for x in code if isinstance(x, ModuleType) and id(vars(x)) not in named]:
            reach = Reachable(roots + held)
        self._written = {name for x in reach.functions for name in _written_by(x)}
        self._known, self._holders = dict[int, _Value](), defaultdict[int, list[Holder]](list)
        for holder in (x for x in reach.holders if not x.is_foreign):
            self._holders[id(holder.target)].append(holder)
        spaces = [x.target for x in reach.holders if isinstance(x.target, dict)]
        names = {str(dict.get(x, "__name__")) for x in spaces}
        names |= {str(x.__module__) for x in (*roots, *reach.functions)}
        self.modules: dict[str, _Value] = {}
        for name in sorted(names - {"__main__", *cloudpickle.list_registry_pickle_by_value()}):
            if getattr(module := sys.modules.get(name), "__spec__", None) and is_users_own(module):
                parts = {(False, k): x for k, x in vars(module).items() if self._holders_of(x)}
                self.modules[name] = _Value(name, parts=self._parts(module, parts))

    def _holders_of(self, value: Any) -> list[Holder]:
        targets = [value] if _has_parts(value) else []
        with suppress(AttributeError):
            targets += [object.__getattribute__(x, "__dict__") for x in targets]
        return [holder for x in targets for holder in self._holders.get(id(x), ())]

    def _parts(self, value: Any, parts: dict[tuple[bool, Any], Any]) -> dict[Any, _Value | None]:
        is_module = isinstance(value, ModuleType)
        for holder in self._holders[id(vars(value))] if is_module else self._holders_of(value):
            parts |= {(isinstance(holder, Items), key): x for key, x in holder.saved.items()}
        return {
            (is_item, key): None if self._is_own(value, key, x) else self._of(x)
            for (is_item, key), x in parts.items()
            if x is not ABSENT and _is_named(key)
        }

    def _is_own(self, holder: Any, key: Hashable, value: Any) -> bool:
        """What the code itself writes, such as a flag of lazy set-up, stays each process's own."""
        classes = (holder if isinstance(holder, type) else type(holder)).__mro__
        is_written = self._written & {key, *((cls.__name__, key) for cls in classes)}
        is_count = type(value) is int and not isinstance(holder, ModuleType)
        return bool(is_written) and not (is_count or isinstance(value, float))

    def _of(self, value: Any) -> _Value:
        if id(value) in self._known:
            return self._known[id(value)]
        self._known[id(value)] = found = _Value(mark := _mark(value))
        is_object = isinstance(mark, str) and not isinstance(value, _CODE)
        has_parts = isinstance(mark, str) and bool(self._holders_of(value))
        is_light = isinstance(value, GENERATORS) or (isinstance(value, dict) and not value)
        with suppress(Exception):
            if is_object and has_parts:
                found.pickled = cloudpickle.dumps(type(value))
            elif is_light or not (is_object or isinstance(mark, _Large)):
                found.pickled = cloudpickle.dumps(value)
        if has_parts:
            found.parts = self._parts(value, {})
        elif isinstance(value, tuple | list) and len(value) <= MOST_ENTRIES:
            parts = {(True, n): self._of(x) for n, x in enumerate(value) if _has_parts(x)}
            found.parts = {**parts} or None
        return found


class _Large(int):
    """The checksum of an array that is too large to send."""


def _has_parts(value: Any) -> bool:
    return not isinstance(value, (*_PLAIN, ModuleType, FunctionType, EnumMeta))


def _is_named(key: Any) -> bool:
    if isinstance(key, tuple):
        return all(map(_is_named, key))
    return isinstance(key, _PLAIN) and not str(key).startswith(("__", "_abc_"))


def _mark(value: Any) -> Hashable:
    """The same for equal data in any process. Other things have their name, or their type's."""
    if isinstance(value, _PLAIN):
        return (repr(value),)
    with suppress(Exception):  # such as a tensor on a GPU
        if isinstance(value, FunctionType) and "<" in value.__qualname__:
            cells = [x.cell_contents for x in value.__closure__ or ()]
            given = [x for x in (*cells, *(value.__defaults__ or ())) if x is not value]
            return value.__qualname__, value.__code__.co_firstlineno, _mark(given)
        if isinstance(value, _CODE):
            return f"{getattr(value, '__module__', '')}:{value.__name__}"
        array = value.detach().numpy() if isinstance(value, torch.Tensor) else value
        if type(array) is np.ndarray and not array.dtype.hasobject:
            total = checksum(array)
            return _Large(total) if array.nbytes > MOST_SENT else (array.shape, array.dtype, total)
        if type(value) is partial:
            return _mark((value.func, value.args, *value.keywords.items()))
        if isinstance(value, tuple | list | set | frozenset | dict) and len(value) > MOST_ENTRIES:
            return (zlib.crc32(pickle.dumps(value)),)
        if isinstance(value, set | frozenset):
            return frozenset(map(_mark, value))
        if isinstance(value, tuple | list | deque):
            return (type(value).__name__, *map(_mark, value))
    return f"a {type(value).__name__}"


def _update(target: Any, value: _Value, name: str, done: _Done, is_new: bool = False) -> None:
    """In place, since others may hold `target` too."""
    done[id(target)], parts = (target, value), value.parts or {}
    if isinstance(target, dict):
        for key in [x for x in target if _is_named(x) and (True, x) not in parts]:
            del target[key]
    for (is_item, key), part in parts.items():
        if is_item:
            old = target.get(key, ABSENT) if isinstance(target, dict) else target[key]
            place, put = f"{name}[{key!r}]", partial(setitem, target)
        else:
            is_class = isinstance(target, type)
            holder = Variables("", target, [key]) if is_class else Slot("", target, key)
            old, place, put = holder.saved[key], f"{name}.{key}", partial(holder.put)
        if is_new and not (part and part.pickled):
            raise _unsendable(name)
        is_private = not (is_item or isinstance(target, ModuleType | type)) and key.startswith("_")
        if part and (part.pickled or part.parts or not (old is ABSENT or is_private)):  # or a cache
            new = _matched(old, part, place, done)
            if new is not old and not isinstance(target, tuple):
                put(key, new)


def _matched(old: Any, value: _Value, name: str, done: _Done) -> Any:
    if old is not ABSENT and _mark(old) == value.mark:
        if value.parts is not None and id(old) not in done:
            _update(old, value, name, done)
        if value.parts is None or done[id(old)][1] is value:
            return old
    if not value.pickled:
        raise _unsendable(name)
    new = pickle.loads(value.pickled)
    if value.parts is None or not str(value.mark).startswith("a "):
        return new
    if made := [x for x, source in done.values() if source is value]:
        return made[0]
    _update(new := new.__new__(new), value, name, done, is_new=True)
    return new


def _unsendable(name: str) -> FnrlError:
    return FnrlError(
        f"{name} is not what importing its module gives, and cannot be sent to other processes, "
        "which import that afresh; set it in the module itself, pass it as an argument, or use "
        "workers=1 on the CPU"
    )


def _written_by(function: FunctionType) -> Iterator[Hashable]:
    """The names and keys that it sets or adds to. One of `self` comes with its class's name."""
    steps = [step for step in instructions(function.__code__) if step.opname != "EXTENDED_ARG"]
    *_, cls, title = "", *function.__qualname__.split(".")
    for first, second, step in zip(steps, steps[1:], steps[2:], strict=False):
        is_local = second.opname.startswith("LOAD_FAST")
        if step.opname == "STORE_GLOBAL" or (step.opname == "STORE_ATTR" and not is_local):
            yield step.argval
        elif step.opname == "STORE_ATTR" and title not in ("__init__", "__post_init__"):
            yield cls, step.argval
        elif step.opname == "STORE_SUBSCR" and not first.opname.startswith("LOAD_FAST"):
            yield (second if second.opname == "LOAD_CONST" else first).argval
        elif step.opname.endswith(("_ATTR", "_METHOD")) and step.argval in _ADDERS and not is_local:
            yield second.argval
