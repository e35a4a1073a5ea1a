"""A digest of the user's functions, and of the plain data that they are given.

A function that names a part, as in `args.beta` or `CONFIG["beta"]`, is given that part. Whatever
else it names counts whole. What the code itself changes is state, and does not count.
"""

import hashlib
import marshal
import os
import sys
from array import array
from collections import deque
from collections.abc import Hashable, Iterable, Mapping, MutableMapping, MutableSequence, MutableSet
from contextlib import suppress
from dataclasses import MISSING
from datetime import date, timedelta
from enum import Enum
from functools import cached_property, partial
from numbers import Number
from pathlib import Path, PurePath
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from torch import Tensor, nn

from fnrl.core.secrets import is_secret
from fnrl.experiment.store.evidence.data_files import named_file
from fnrl.experiment.store.evidence.ownership import file_of, is_users, module_of, unbound
from fnrl.experiment.store.evidence.parts import parts_of
from fnrl.experiment.store.evidence.scopes import closure_of, holder_of, scope_of
from fnrl.experiment.store.evidence.syntax import CLASS, Access, Step, Syntax, syntax_of

Place = tuple[int, Hashable]  # the id of a holder, and a key in it or `WHOLE`
WHOLE = ...
DEEPEST, LONG = 40, 1000
_PLAIN = (type(None), int, float, Number, bytes, bytearray, array, range, slice, date, timedelta)
_CONTAINERS = (MutableSequence, MutableMapping, MutableSet)
_CONSTRUCTORS = ("__init__", "__post_init__")


class Walk:
    """One pass over all that some values lead to.

    Attributes:
        digests: one for each value. A definition counts for the first that leads to it.
        state: the places that were left out, and those that the code was seen to change.
        held: what each place holds, to compare with another pass.
        files: those that the code or its data name, with the times of their last changes.
        writes_files: whether the code does, so that those may be its logs.
    """

    def __init__(self, values: Iterable[Any], state: set[Place], instances: Iterable[Any]) -> None:
        """The first value is what the user gave. `instances` are objects that it has built."""
        values = list(values)
        self.state, self.held = set(state), dict[Place, Any]()
        self.files, self.writes_files = dict[Path, int](), False
        root = unbound(values[0])
        self._given, self._home = module_of(root), Path(file_of(root)).absolute().parent
        self._known: dict[int, tuple[Any, str]] = {}
        self._pending, self._depth = deque[FunctionType | type](), 0
        self._methods: list[tuple[type, FunctionType, bool]] = []
        self.digests = [self._with_definitions(value) for value in values]
        objects = [*instances, *(value for value, _ in self._known.values())]
        for cls, method, takes_class in self._methods:
            self._note_changes_to_self(cls, method, takes_class, objects)

    def _with_definitions(self, value: Any) -> str:
        pieces = [self._value(value)]
        while self._pending:
            own = self._pending.popleft()
            pieces.append(self._class(own) if isinstance(own, type) else self._function(own))
        return hashed(*pieces)

    def _value(self, value: Any) -> str:
        if isinstance(value, Enum):
            return hashed(value.name, self._value(value.value))
        if isinstance(value, np.generic):
            return repr(value.item())
        if isinstance(value, _PLAIN):
            return repr(value)
        if isinstance(value, str | PurePath):
            return self._text(str(value))
        if (id(value), WHOLE) in self.state or self._depth > DEEPEST:
            return type(value).__name__
        if id(value) not in self._known:
            self._known[id(value)] = value, type(value).__name__
            self._depth += 1
            with suppress(Exception):  # such as a proxy for something that has closed
                self._known[id(value)] = value, self._compound(value)
            self._depth -= 1
        return self._known[id(value)][1]

    def _text(self, text: str) -> str:
        """A path counts by what is there, or from the code's own directory, since both may move."""
        if file := named_file(text, self._home):
            self.files[file] = file.stat().st_mtime_ns
        if text.startswith("/") and Path(text).is_relative_to(self._home.parent):
            return repr(os.path.relpath(text, self._home))
        return repr(text)

    def _compound(self, value: Any) -> str:
        if isinstance(value, type | FunctionType):
            return self._definition(value)
        if isinstance(value, partial):
            return self._all([value.func, value.args, value.keywords])
        if isinstance(value, MethodType):
            return self._all([value.__func__, value.__self__])
        if isinstance(value, staticmethod | classmethod):
            return self._value(value.__func__)
        if isinstance(value, property | cached_property):
            return self._all(getattr(value, name, None) for name in ("func", "fget", "fset"))
        if (contents := self._contents(value)) is not None:
            self.held[id(value), WHOLE] = contents
            return hashed(contents, self._users_class(value))
        if callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):
            return hashed(self._value(value.__wrapped__), self._users_class(value))
        parts = parts_of(value, self._given)
        if isinstance(value, ModuleType):
            return self._parts(vars(value), parts) if parts else value.__name__.partition(".")[0]
        if isinstance(value, Mapping) and parts is not None:
            self.held[id(value), WHOLE] = len(value)
            return hashed(self._parts(value, value), self._users_class(value))
        pieces = [self._value(type(value)), self._parts(value, parts or {})]
        if isinstance(value, nn.Module):
            pieces += [self._all(value.children()), self._all(value.state_dict().values())]
        return hashed(*pieces)

    def _contents(self, value: Any) -> str | None:
        """Of a collection that has no named parts."""
        if isinstance(value, list | tuple | dict) and len(value) > LONG:
            with suppress(ValueError):  # far quicker, if it holds only built-in types
                return hashlib.sha256(marshal.dumps(value, 2)).hexdigest()
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            return self._parts(value, value._asdict())
        if isinstance(value, list | tuple | deque):
            return self._all(value)
        if isinstance(value, set | frozenset):
            return hashed(*sorted(map(self._value, value)))
        if isinstance(value, Tensor):
            dense = value.detach().cpu().to_dense()
            return self._contents((dense.double() if dense.is_floating_point() else dense).numpy())
        if isinstance(value, np.memmap) and value.filename:
            return self._all([value.shape, value.offset, Path(value.filename)])
        if isinstance(value, np.ndarray):
            if value.dtype.hasobject:
                return self._contents(value.ravel().tolist())
            data = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
            return f"{value.shape} {hashlib.sha256(data.data).hexdigest()}"
        if isinstance(value, spaces.Box):
            return self._all([value.low, value.high])
        if isinstance(value, Space) and not is_users(type(value)):
            return self._all(getattr(value, n, None) for n in ("n", "nvec", "start", "spaces"))
        pandas = sys.modules.get("pandas")
        if pandas and isinstance(value, pandas.DataFrame | pandas.Series):
            columns = [(name, x.to_numpy()) for name, x in pandas.DataFrame(value).items()]
            return self._all([value.index.to_numpy(), columns])
        return None

    def _all(self, values: Iterable[Any]) -> str:
        return hashed(*map(self._value, values))

    def _users_class(self, value: Any) -> str:
        return self._value(type(value)) if is_users(type(value), self._given) else ""

    def _parts(self, holder: Any, parts: Mapping[Any, Any]) -> str:
        keys = sorted(((self._value(key), key) for key in list(parts)), key=lambda pair: pair[0])
        found = ((text, self._part(holder, key, parts[key])) for text, key in keys)
        return hashed(*(text + digest for text, digest in found if digest))

    def _part(self, holder: Any, key: Hashable, value: Any) -> str:
        """Empty for state and for secrets."""
        is_code = isinstance(value, type | FunctionType)
        if (id(holder), key) in self.state or (is_secret(key, value) and not is_code):
            return ""
        self.held[id(holder), key] = repr(value) if isinstance(value, (*_PLAIN, str)) else None
        return self._value(value)

    def _definition(self, value: type | FunctionType) -> str:
        if is_users(value, self._given):
            self._pending.append(value)
        elif isinstance(value, FunctionType):  # a decorator's, or one that a library has built
            if "__wrapped__" in vars(value):
                return self._value(vars(value)["__wrapped__"])
            if closure := closure_of(value):
                return hashed(value.__name__, self._all(closure.values()))
        return value.__name__

    def _class(self, cls: type) -> str:
        parts = parts_of(cls, self._given) or {}
        for part in parts.values():
            method = getattr(part, "__func__", part) if isinstance(part, classmethod) else part
            if isinstance(method, FunctionType) and is_users(method, self._given):
                self._methods.append((cls, method, method is not part))
        entries = vars(cls).get("__dataclass_fields__", {}).values()
        factories = [e.default_factory for e in entries if e.default_factory is not MISSING]
        return hashed(self._all([*cls.__bases__, *factories]), self._parts(cls, parts))

    def _function(self, function: FunctionType) -> str:
        syntax, code = syntax_of(function), function.__code__
        self._home = Path(code.co_filename).absolute().parent
        self.writes_files |= syntax.writes_files
        for text in syntax.strings:
            self._text(text)
        scope = scope_of(function, syntax)
        for accesses, assigns in ((syntax.assigns, True), (syntax.mutates, False)):
            for access in (access for access in accesses if access.name in scope):
                self._note_change(*scope[access.name], access.steps, assigns)
        names = code.co_varnames[: code.co_argcount][::-1]
        defaults = dict(zip(names, (function.__defaults__ or ())[::-1], strict=False))
        pieces = [syntax.text, self._parts(function, defaults | (function.__kwdefaults__ or {}))]
        for access in (a for a in dict.fromkeys(syntax.reads) if a.name in scope):
            for steps in self._ways(access, scope[access.name][2], syntax):
                pieces.append(self._part(*self._reached(*scope[access.name], steps)[:3]))
        return hashed(*filter(None, pieces))

    def _ways(self, access: Access, value: Any, syntax: Syntax) -> list[tuple[Step, ...]]:
        """With no source, it is taken to read the parts whose names it mentions."""
        parts = None if syntax.has_source else parts_of(value, self._given)
        words = [word for word in syntax.strings if word in (parts or ())]
        return (
            [(Step(w, True),) for w in words] if words and not callable(value) else [access.steps]
        )

    def _reached(
        self, holder: Any, key: Hashable, value: Any, steps: Iterable[Step]
    ) -> tuple[Any, Hashable, Any, bool]:
        """The last place that `steps` name, its value, and whether they all named one."""
        for step in steps:
            if {(id(holder), key), (id(value), WHOLE)} & self.state or is_secret(key, value):
                return holder, key, value, False
            if step.key == CLASS:
                holder, key, value = value, CLASS, value if isinstance(value, type) else type(value)
                continue
            owner = holder_of(value, step, self._given)
            if owner is None:
                return holder, key, value, False
            holder, key, value = owner[0], step.key, owner[1]
        return holder, key, value, True

    def _note_change(
        self, holder: Any, key: Hashable, value: Any, steps: tuple[Step, ...], assigns: bool
    ) -> None:
        holder, key, value, found = self._reached(holder, key, value, steps[: len(steps) - assigns])
        if assigns and not steps:
            self.state.add((id(holder), key))
        elif assigns and found and (steps[-1].is_attribute or isinstance(value, Mapping)):
            own = vars(value) if isinstance(value, ModuleType) else value
            self.state.add((id(own), steps[-1].key))
        elif isinstance(value, _CONTAINERS) or (assigns and isinstance(value, np.ndarray | Tensor)):
            self.state.add((id(value), WHOLE))

    def _note_changes_to_self(
        self, cls: type, method: FunctionType, takes_class: bool, objects: list[Any]
    ) -> None:
        syntax, first = syntax_of(method), method.__code__.co_varnames[:1]
        for accesses, assigns in ((syntax.assigns, True), (syntax.mutates, False)):
            for steps in (access.steps for access in accesses if access.name in first):
                is_of_class = takes_class or steps[:1] == (Step(CLASS, True),)
                if method.__name__ in _CONSTRUCTORS and not is_of_class:
                    continue
                selves = [] if takes_class else [x for x in objects if cls in type(x).__mro__]
                for own in selves or [cls] * (is_of_class or len(steps) > assigns):
                    self._note_change(None, None, own, steps, assigns)


def hashed(*pieces: str) -> str:
    return hashlib.sha256("\0".join(pieces).encode(errors="backslashreplace")).hexdigest()[:16]
