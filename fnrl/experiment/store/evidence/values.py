"""Digests of plain data, at any depth. What the code has changed counts by its first value."""

import hashlib
import marshal
import os
from abc import ABC, abstractmethod
from array import array
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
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
from fnrl.experiment.store.evidence.first_values import first_entries, first_whole, is_table
from fnrl.experiment.store.evidence.ownership import file_of, is_users, module_of, unbound
from fnrl.experiment.store.evidence.scopes import closure_of, parts_of

DEEPEST, LONG = 40, 1000
_PLAIN = (type(None), int, float, Number, bytes, bytearray, array, range, slice, date, timedelta)


class ValueWalk(ABC):
    """It leaves the user's functions and classes in `_pending`.

    Attributes:
        labelled: for each value, the digests of the functions and the data in it that have names.
        holders: by id, the containers and objects that the code might change.
        named: the files that the code or its data name.
    """

    def __init__(self, values: Sequence[Any], hashes_arrays: bool) -> None:
        self.labelled = [defaultdict[str, list[str]](list) for _ in values]
        self.holders, self.named = dict[int, Any](), set[Path]()
        given, self._root, self._hashes_arrays = unbound(values[0]), 0, hashes_arrays
        self._given, self._home = module_of(given), Path(file_of(given)).absolute().parent
        self._known: dict[int, tuple[Any, str]] = {}
        self._pending, self._depth, self._texts = deque[FunctionType | type](), 0, set[str]()

    @abstractmethod
    def _partial(self, value: partial[Any]) -> str: ...

    @abstractmethod
    def _add_registered(self, env_id: str) -> None: ...

    def _label(self, name: str, digest: str) -> str:
        if digest:
            self.labelled[self._root][name].append(digest)
        return digest

    def _value(self, value: Any) -> str:
        if isinstance(value, Enum):
            return hashed(value.name, self._value(value.value))
        if isinstance(value, np.generic):
            return repr(value.item())
        if isinstance(value, _PLAIN):
            return repr(value)
        if isinstance(value, str | PurePath):
            return self._text(str(value))
        if self._depth > DEEPEST:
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
            self.named.add(file)
        if text not in self._texts:
            self._texts.add(text)
            self._add_registered(text)
        if text.startswith("/") and Path(text).is_relative_to(self._home.parent):
            return repr(os.path.relpath(text, self._home))
        return repr(text)

    def _compound(self, value: Any) -> str:
        if isinstance(value, type | FunctionType):
            return self._definition(value)
        if isinstance(value, partial):
            return self._partial(value)
        if isinstance(value, MethodType):
            return self._all([value.__func__, value.__self__])
        if isinstance(value, staticmethod | classmethod):
            return self._value(value.__func__)
        if isinstance(value, property | cached_property):
            return self._all(getattr(value, name, None) for name in ("func", "fget", "fset"))
        if (contents := self._contents(first_whole(value))) is not None:
            self.holders[id(value)] = value
            return hashed(contents, self._users_class(value))
        if callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):
            return hashed(self._value(value.__wrapped__), self._users_class(value))
        parts = parts_of(value, self._given)
        if isinstance(value, ModuleType):
            return self._parts(vars(value), parts) if parts else value.__name__.partition(".")[0]
        if parts is not None:
            self.holders[id(value)] = value
        if isinstance(value, Mapping) and parts is not None:
            return hashed(self._parts(value, parts), self._users_class(value))
        owner = f"{type(value).__name__}."
        pieces = [self._value(type(value)), self._parts(value, parts or {}, owner)]
        if isinstance(value, nn.Module):
            pieces.append(self._all(value.children()))
            pieces.append(self._all(value.state_dict(keep_vars=True).values()))
        return hashed(*pieces)

    def _contents(self, value: Any) -> str | None:
        """Of a collection that has no named parts."""
        if isinstance(value, list | tuple | dict) and len(value) > LONG:
            with suppress(ValueError):  # far quicker, if it holds only built-in types
                first: Any = first_entries(value) if isinstance(value, dict) else value
                return hashlib.sha256(marshal.dumps(first, 2)).hexdigest()
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            return self._parts(value, value._asdict())
        if isinstance(value, list | tuple | deque):
            return self._all(value)
        if isinstance(value, set | frozenset):
            return hashed(*sorted(map(self._value, value)))
        is_numeric = type(value) is np.ndarray and not value.dtype.hasobject
        if not self._hashes_arrays and (is_numeric or isinstance(value, Tensor) or is_table(value)):
            return ""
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
        if is_table(value):
            table = value.to_frame() if value.ndim == 1 else value
            columns = [(name, x.to_numpy()) for name, x in table.items()]
            return self._all([value.index.to_numpy(), columns])
        return None

    def _all(self, values: Iterable[Any]) -> str:
        return hashed(*map(self._value, values))

    def _users_class(self, value: Any) -> str:
        return self._value(type(value)) if is_users(type(value), self._given) else ""

    def _parts(self, holder: Any, parts: Mapping[Any, Any], owner: str | None = None) -> str:
        """With an `owner`, they are labelled."""
        keys = sorted(((self._value(key), key) for key in list(parts)), key=lambda pair: pair[0])
        pieces = []
        for text, key in keys:
            if digest := self._part(holder, key, parts[key]):
                pieces.append(text + digest)
                if owner is not None and not callable(parts[key]):
                    self._label(f"{owner}{key}", digest)
        return hashed(*pieces)

    def _part(self, holder: Any, key: Hashable, value: Any) -> str:
        """Empty for secrets."""
        self.holders[id(holder)] = holder
        is_code = isinstance(value, type | FunctionType)
        return "" if is_secret(key, value) and not is_code else self._value(value)

    def _definition(self, value: type | FunctionType) -> str:
        if is_users(value, self._given):
            self._pending.append(value)
        elif isinstance(value, FunctionType):  # a decorator's, or one that a library has built
            if "__wrapped__" in vars(value):
                return self._value(vars(value)["__wrapped__"])
            if closure := closure_of(value):
                return hashed(value.__name__, self._all(closure.values()))
        return value.__name__


def hashed(*pieces: str) -> str:
    return hashlib.sha256("\0".join(pieces).encode(errors="backslashreplace")).hexdigest()[:16]
