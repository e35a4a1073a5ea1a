"""What the user's data held before their code changed it, remembered for the process.

So a counter or a list of episodes counts by how it began, however often the code has run since.
"""

import sys
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from operator import is_
from types import CellType, MemberDescriptorType
from typing import Any

import numpy as np
from torch import Tensor

WHOLE = ...  # the key of all that a list, an array or a cell holds
MOST_NUMBERS = 4_000_000  # a larger array is not copied, so it counts as it is
_ABSENT = object()
Entries = Mapping[Any, Any]


# By the id of the holder: each changed place's first value, and what the code last left there.
_changes: dict[int, tuple[Any, dict[Hashable, tuple[Any, Any]]]] = {}


@contextmanager
def changes_noted(holders: Iterable[Any]) -> Iterator[None]:
    """Takes all that changes meanwhile in these dicts, lists and objects as the code's work."""
    copies = []
    for holder in holders:
        with suppress(Exception):  # such as a proxy for something that has closed
            copies.append((holder, {key: _copy(x, key) for key, x in _entries(holder).items()}))
    try:
        yield
    finally:
        for holder, before in copies:
            with suppress(Exception):
                now = _entries(holder)
                for key in before.keys() | now.keys():
                    if not _is_same(old := before.get(key, _ABSENT), now.get(key, _ABSENT), key):
                        _note(holder, key, old, _copy(now.get(key, _ABSENT), key))


def _note(holder: Any, key: Hashable, old: Any, new: Any) -> None:
    """A place that the code goes on changing keeps its first value, as training changes it too."""
    changes = _changes.setdefault(id(holder), (holder, {}))[1]
    first, last = changes.get(key, (old, old))
    changes[key] = first if type(last) is type(old) else old, new


def first_entries(holder: Any) -> Entries:
    """Its items or attributes. One that someone else has changed since counts as it is."""
    now = _entries(holder)
    if id(holder) not in _changes:
        return now
    entries = dict(now)
    for key, (first, last) in _changes[id(holder)][1].items():
        if _is_same(last, now.get(key, _ABSENT), key):
            entries[key] = first
    return {key: x for key, x in entries.items() if x is not _ABSENT}


def first_whole(value: Any) -> Any:
    """Of a list or an array. Anything else is given back."""
    return first_entries(value).get(WHOLE, value) if id(value) in _changes else value


def first_nested(value: Any) -> Any:
    """Of dicts and lists within one another."""
    if isinstance(value, Mapping):
        return {key: first_nested(part) for key, part in first_entries(value).items()}
    return list(map(first_nested, first_whole(value))) if isinstance(value, list) else value


def is_table(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return bool(pandas and isinstance(value, pandas.DataFrame | pandas.Series))


def _entries(holder: Any) -> Entries:
    if isinstance(holder, Mapping):
        return holder
    if isinstance(holder, list | set | deque):
        return {WHOLE: holder}
    if isinstance(holder, np.ndarray | Tensor) or is_table(holder):
        is_small = np.prod(holder.shape) <= MOST_NUMBERS and not isinstance(holder, np.memmap)
        return {WHOLE: holder} if is_small else {}
    if isinstance(holder, CellType):
        with suppress(ValueError):  # a variable that has no value yet
            return {None: holder.cell_contents}
        return {}
    found = dict(getattr(holder, "__dict__", {}))
    for base in () if isinstance(holder, type) else type(holder).__mro__:
        slots = (n for n, x in vars(base).items() if isinstance(x, MemberDescriptorType))
        found |= {name: getattr(holder, name, None) for name in slots}
    return found


def _copy(value: Any, key: Hashable) -> Any:
    if key is not WHOLE or value is _ABSENT:
        return value
    return value.detach().clone() if isinstance(value, Tensor) else value.copy()


def _is_same(a: Any, b: Any, key: Hashable) -> bool:
    if key is not WHOLE or a is _ABSENT or b is _ABSENT:
        return a is b or (type(a) is type(b) and isinstance(a, int | float | str) and a == b)
    if isinstance(a, np.ndarray):
        return a.shape == b.shape and a.tobytes() == b.tobytes()
    if isinstance(a, Tensor):
        return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())
    if isinstance(a, list | deque):
        return len(a) == len(b) and all(map(is_, a, b))
    return bool(a == b if isinstance(a, set) else a.equals(b))
