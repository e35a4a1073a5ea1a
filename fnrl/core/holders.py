"""The things in which Python keeps state. Each remembers what it held, and can go back to that."""

import pickle
import random
import zlib
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Collection, Hashable, Mapping
from contextlib import suppress
from itertools import repeat
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fnrl.core.torch_private import without_dispatch_modes, write_count

WHOLE = ...  # the key of all that something holds
ABSENT = object()
_ALL_ABSENT = repeat(ABSENT)
GENERATORS = np.random.Generator | np.random.RandomState | random.Random | torch.Generator
_DRAWS: tuple[Any, ...] = (np.random.rand, random.random)
GLOBAL_GENERATORS = {
    "NumPy's global generator": _DRAWS[0].__self__,
    "the global generator of `random`": _DRAWS[1].__self__,
    "torch's global generator": torch.default_generator,
}
MOST_COPIED = 2**16  # elements of an array; a larger one is known by its checksum
MOST_GLANCED = 2**10


class Change(NamedTuple):
    holder: "Holder"
    key: Hashable
    old: Any
    new: Any

    @property
    def name(self) -> str:
        return self.holder.name_of(self.key)

    @property
    def place(self) -> tuple[int, Hashable]:
        return id(self.holder.target), self.key

    @property
    def is_writable(self) -> bool:
        return not (self.holder.is_foreign or self.key in self.holder.shared)


class Holder(ABC):
    """`target` holds values by key.

    Attributes:
        saved: what it held at first.
        loose: the keys at which only a value of another type counts as a change.
        shared: the keys that another thread uses, which must not be written to.
        is_foreign: whether it belongs to a library's object, which must not be written to.
    """

    def __init__(self, name: str, target: Any) -> None:
        self.name, self.target = name, target
        self.saved = self.read()
        self.loose: Collection[Hashable] = ()
        self.shared: Collection[Hashable] = ()
        self.is_foreign = False

    @abstractmethod
    def read(self) -> dict[Any, Any]: ...

    @abstractmethod
    def put(self, key: Any, value: Any) -> None: ...

    def name_of(self, key: Hashable) -> str:
        return self.name if key is WHOLE else f"{self.name}[{key!r:.40}]"

    def changes(self) -> list[Change]:
        old, new = self.saved, self.read()
        if old.keys() != new.keys():
            return self._changes_of_keys(new)
        if all(map(is_, old.values(), new.values())):
            return []
        return self._changes_at(old, new)

    @property
    def size(self) -> int:
        """How many values it reads."""
        return len(self.saved)

    def glance(self) -> bool:
        """Whether it has changed, as far as that can be seen quickly."""
        return self.size <= MOST_GLANCED and bool(self.changes())

    def restore(self) -> None:
        for change in () if self.is_foreign else self.changes():
            if change.is_writable:
                self.put(change.key, change.old)

    def _changes_of_keys(self, new: dict[Any, Any]) -> list[Change]:
        return [Change(self, WHOLE, self.saved, new)]

    def _changes_at(self, keys: Collection[Hashable], new: dict[Any, Any]) -> list[Change]:
        found = (Change(self, k, self.saved.get(k, ABSENT), new.get(k, ABSENT)) for k in keys)
        return [change for change in found if not self._is_same(*change[1:])]

    def _is_same(self, key: Hashable, old: Any, new: Any) -> bool:
        is_plain = key is WHOLE or isinstance(old, int | float | str | bytes)
        is_alike = type(old) is type(new)
        return old is new or (is_alike and (key in self.loose or (is_plain and old == new)))


class Items(Holder):
    """Of a dict, a list, a deque or a set."""

    def read(self) -> dict[Any, Any]:
        if isinstance(self.target, dict):
            return dict.copy(self.target)
        if isinstance(self.target, set):
            return dict.fromkeys(self.target)
        return dict(enumerate(self.target.copy()))

    def put(self, key: Any, value: Any) -> None:
        if key is not WHOLE:
            self.target[key] = value
            return
        self.target.clear()
        if isinstance(self.target, list | deque):
            self.target.extend(value.values())
        else:
            self.target.update(value)


class Variables(Holder):
    """Those in a namespace: the globals of a module, or the attributes of an object or a class."""

    def __init__(self, name: str, target: Any, keys: Collection[str] | None = None) -> None:
        """`name` ends with a dot, or is empty. With no `keys`, it has all."""
        self._keys = keys
        self._space: Mapping[str, Any] = vars(target) if isinstance(target, type) else target
        super().__init__(name, target)

    def read(self) -> dict[Any, Any]:
        if self._keys is None:
            return dict(self._space)
        return {key: self._space.get(key, ABSENT) for key in self._keys}

    def put(self, key: Any, value: Any) -> None:
        if isinstance(self.target, type):
            delattr(self.target, key) if value is ABSENT else setattr(self.target, key, value)
        elif value is ABSENT:
            del self.target[key]
        else:
            self.target[key] = value

    def name_of(self, key: Hashable) -> str:
        return f"{self.name}{key}"

    def glance(self) -> bool:
        now = map(self._space.get, saved := self.saved, _ALL_ABSENT)
        is_whole = self._keys is not None or len(self._space) == len(saved)
        return not (is_whole and all(map(is_, now, saved.values()))) and bool(self.changes())

    def _changes_of_keys(self, new: dict[Any, Any]) -> list[Change]:
        return self._changes_at(self.saved | new, new)


class Slot(Holder):
    """One attribute that lies in no namespace, as the contents of a closure's cell do."""

    def __init__(self, name: str, target: Any, attribute: str) -> None:
        self._attribute = attribute
        super().__init__(name, target)

    def read(self) -> dict[Any, Any]:
        try:
            return {self._attribute: object.__getattribute__(self.target, self._attribute)}
        except (AttributeError, ValueError):
            return {self._attribute: ABSENT}

    def put(self, key: Any, value: Any) -> None:
        if value is ABSENT:
            object.__delattr__(self.target, key)
        else:
            object.__setattr__(self.target, key, value)

    def name_of(self, key: Hashable) -> str:
        return self.name


class Numbers(Holder):
    """Of an array or a tensor. To read one on a GPU would be to wait, so its writes are counted.

    Attributes:
        small: the data, if there is little enough to be put back.
    """

    def __init__(self, name: str, target: Any) -> None:
        self._tensor = target if isinstance(target, Tensor) else None
        self._array = array = _array_of(target)
        self.small = array if array is not None and array.size <= MOST_COPIED else None
        super().__init__(name, target)
        self._first_writes = self._writes()

    def read(self) -> dict[Any, Any]:
        address = self._tensor is not None and self._tensor.data_ptr()  # `x.data = y` moves it
        if self.small is not None:
            return {WHOLE: (self.small.tobytes(), address)}
        return {WHOLE: (self._writes(), address, self._array is None or checksum(self._array))}

    def put(self, key: Any, value: Any) -> None:
        if (small := self.small) is not None and small.flags.writeable:
            small[...] = np.frombuffer(value[0], small.dtype).reshape(small.shape)

    @property
    def size(self) -> int:
        return 1 if self._array is None else self._array.size

    def glance(self) -> bool:
        is_quick = self.size <= MOST_GLANCED
        return (is_quick or self._writes() != self._first_writes) and bool(self.changes())

    def _writes(self) -> int:
        return (
            0 if self._tensor is None or self._tensor.is_inference() else write_count(self._tensor)
        )


class Generator(Holder):
    """The state of one of `GENERATORS`."""

    def read(self) -> dict[Any, Any]:
        return {WHOLE: pickle.dumps(generator_state(self.target))}

    def put(self, key: Any, value: Any) -> None:
        set_generator_state(self.target, pickle.loads(value))


def generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy()
    return generator.getstate()


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif isinstance(generator, torch.Generator):
        generator.set_state(torch.from_numpy(state))
    else:
        generator.setstate(state)


def checksum(array: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def _array_of(target: Any) -> np.ndarray | None:
    """It shares the memory. A file that is mapped may be far too large to read."""
    if isinstance(target, np.ndarray):
        return None if isinstance(target, np.memmap) or target.dtype.hasobject else target
    with suppress(TypeError, RuntimeError), without_dispatch_modes():  # it has no such form
        return target.detach().numpy()
    return None
