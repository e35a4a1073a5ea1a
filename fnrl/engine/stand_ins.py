"""Values that are put in place of the user's, to find out whether the code's results need them."""

import operator
import time
from collections import deque
from collections.abc import Callable, Iterator
from itertools import cycle, islice
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from fnrl.core.holders import WHOLE, Change, Numbers
from fnrl.core.reachable import Reachable

FAR, LONG = 1_000_003, 100_003  # calls from now, for a number and for a list; or seconds
MOST_ANSWERS = 1000  # so that a loop over a counter ends
_CLOCKS = [
    getattr(time, name + unit)
    for name in ("time", "monotonic", "perf_counter", "process_time")
    for unit in ("", "_ns")
]
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "and", "rshift")


class _Answers:
    def __init__(self, answer: bool) -> None:
        self._answer, self._left = answer, MOST_ANSWERS

    def give(self, truth: Any) -> Any:
        self._left -= 1
        return self._answer if self._left > 0 and isinstance(truth, bool) else truth


class _Counter:
    """A number with which every comparison has one answer, also after arithmetic."""

    answers: _Answers
    plain: Any

    def __hash__(self) -> int:
        return hash(self.plain)

    def __bool__(self) -> bool:
        return bool(self.answers.give(bool(self.plain)))


class _Int(_Counter, int):
    pass


class _Float(_Counter, float):
    pass


def _counter(value: Any, answers: _Answers) -> Any:
    if not _is_number(value):
        return value
    made = _Int(value) if isinstance(value, int | np.integer) else _Float(value)
    made.plain, made.answers = value, answers
    return made


def _method(name: str, is_reflected: bool = False) -> Callable[[_Counter, Any], Any]:
    def method(self: _Counter, other: Any) -> Any:
        pair = self.plain, other.plain if isinstance(other, _Counter) else other
        result = getattr(operator, f"__{name}__")(*(pair[::-1] if is_reflected else pair))
        return _counter(result, self.answers) if name in _ARITHMETIC else self.answers.give(result)

    return method


for _name in (*_ARITHMETIC, "lt", "le", "eq", "ne", "ge", "gt"):
    setattr(_Counter, f"__{_name}__", _method(_name))
for _name in _ARITHMETIC:
    setattr(_Counter, f"__r{_name}__", _method(_name, is_reflected=True))


def _late(clock: Callable[[], float], answers: _Answers) -> Callable[[], float]:
    return lambda: _counter(clock() + FAR * (10**9 if "_ns" in clock.__name__ else 1), answers)


def _is_clock(value: Any) -> bool:
    return any(value is clock for clock in _CLOCKS)


def moves_unseen(value: Any) -> bool:
    """Whether it has a state that no snapshot shows, and can be put far ahead all the same."""
    return value is time or _is_clock(value) or isinstance(value, Iterator)


def put_far_ahead(change: Change, answer: bool) -> None:
    """Make the place hold what it might after very many such changes, if that can be told.

    A threshold, a period or one special call then shows at once, for one `answer` or the other.
    """
    (holder, key, old, new), answers = change, _Answers(answer)
    if not change.is_writable:
        return
    if _is_number(old) and _is_number(new):
        holder.put(key, _counter(old + (FAR + answer) * (new - old), answers))
    elif isinstance(new, Iterator):
        holder.put(key, (_counter(x + FAR, answers) if _is_number(x) else x for x in new))
    elif new is time:
        late = {clock.__name__: _late(clock, answers) for clock in _CLOCKS}
        holder.put(key, SimpleNamespace(**vars(time) | late | {"sleep": float}))
    elif _is_clock(new):
        holder.put(key, _late(new, answers))
    elif isinstance(holder, Numbers):
        if (array := holder.small) is not None and array.dtype.kind in "iuf":
            first, last = (np.frombuffer(x[0], array.dtype) for x in (old, new))
            moved = first + (FAR + answer) * (last.astype(float) - first)
            with np.errstate(all="ignore"):
                holder.put(key, (moved.astype(array.dtype).tobytes(),))
    elif key is WHOLE and isinstance(holder.target, list | deque):
        length = LONG * answer * (len(new) > len(old)) or len(old) // 2
        holder.put(key, dict(enumerate(islice(cycle(new.values()), length))))


class WasRead(Exception):
    def __init__(self, name: str) -> None:
        self.name = name


class _Unreadable:
    """It may be passed along or added to. Any other use raises."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *_: Any) -> NoReturn:
        raise WasRead(self._name)

    def append(self, *_: Any) -> None:
        pass

    __setitem__ = extend = append
    __getattr__ = __bool__ = __eq__ = __hash__ = __str__ = __repr__ = _refuse


def hide(reachable: Reachable, change: Change) -> bool:
    """Put something unreadable in the place that has changed. False if that cannot be done."""
    is_entry = change.key is not WHOLE and not change.holder.is_foreign
    entries = [change] if is_entry else reachable.ways_to(change.holder.target)
    if not all(entry.is_writable for entry in entries):
        return False
    for entry in entries:
        entry.holder.put(entry.key, _Unreadable(change.name))
    return bool(entries)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.integer | np.floating) and not isinstance(value, bool)
