"""Saves the state in a place and puts it back, so that a trial can show that it is a cause.

Only generators and plain data are put back. A handle that was closed meanwhile could crash.
"""

import io
import pickle
import random
import sys
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    GeneratorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch

from fnrl.core.holders import GENERATORS, GLOBAL_GENERATORS, generator_state, set_generator_state
from fnrl.envs.soundness.places import Place, instance_places

MOST_PARTS, LARGEST_ARRAY, DEEPEST_DATA = 5000, 10**6, 4
_ATOMS = None | int | float | str | bytes | np.generic | np.ndarray | torch.Tensor | GENERATORS
_SEQUENCES = list | tuple | set | deque


class Snapshot:
    def __init__(self, place: Place) -> None:
        self.place, self._value = place, place.value
        self._saved = [(x, state) for x in _parts(place) if (state := _state(x)) is not None]

    def has_changed(self) -> bool:
        old, new = self._value, self.place.value
        if old is not new and not (_is_plain([old, new]) and _is_same(old, new)):
            return True
        return self._has_changed_within()

    def has_changed_for_all(self) -> bool:
        """For a shared place. An instance that takes another object changes no other instance."""
        is_common = isinstance(self.place.owner, type | ModuleType)
        return self.has_changed() if is_common else self._has_changed_within()

    def _has_changed_within(self) -> bool:
        return not all(_is_same(state, _state(part)) for part, state in self._saved)

    def restore(self) -> None:
        if self._value is not self.place.value and _is_plain([self._value, self.place.value]):
            setattr(self.place.owner, self.place.attribute, self._value)
        for part, state in self._saved:
            _put(part, state)


def generators(place: Place) -> list[Any]:
    return [part for part in _parts(place) if isinstance(part, GENERATORS)]


def generator_states(env: Any) -> dict[str, list[bytes]]:
    """By the name of each of its places that has a generator."""
    found = {place.name: [*map(fingerprint, generators(place))] for place in instance_places(env)}
    return {name: states for name, states in found.items() if states}


def fingerprint(generator: Any) -> bytes:
    return pickle.dumps(_state(generator))


def iterators(place: Place) -> list[Iterator[Any]]:
    return [x for x in _parts(place) if isinstance(x, Iterator) and not isinstance(x, io.IOBase)]


def held_generators(env: Any, name: str | None = None) -> list[Any]:
    """In its places of that name, or else in all."""
    places = [place for place in instance_places(env) if name in (None, place.name)]
    return [generator for place in places for generator in generators(place)]


def disturb(env: Any, name: str | None = None) -> None:
    """Move those generators far along their streams."""
    for generator in held_generators(env, name):
        advance(generator, 101)


def advance(generator: Any, draws: int) -> None:
    for _ in range(draws):
        if isinstance(generator, torch.Generator):
            torch.rand((), generator=generator, device=generator.device)
        else:
            generator.random()


def _parts(place: Place) -> Iterator[Any]:
    """What its value holds, the nearest first."""
    seen = {id(x): x for x in (place.owner, *GLOBAL_GENERATORS.values())}
    waiting = deque([place.value])
    while waiting and len(seen) < MOST_PARTS:
        if id(part := waiting.popleft()) not in seen and type(part) not in weakref.ProxyTypes:
            seen[id(part)] = part
            yield part
            held = islice(_held(part), MOST_PARTS)
            waiting.extend(x for x in held if type(x) not in (int, float, str))


def _held(part: Any) -> Iterable[Any]:
    if isinstance(part, _ATOMS | type | ModuleType):
        return ()
    if isinstance(part, dict | _SEQUENCES):
        return list(part.values() if isinstance(part, dict) else part)
    if isinstance(part, FunctionType):
        return *(part.__closure__ or ()), *(part.__defaults__ or ())
    if isinstance(part, CellType):
        with suppress(ValueError):  # it is still empty
            return (part.cell_contents,)
    if isinstance(part, GeneratorType) and part.gi_frame:
        return list(part.gi_frame.f_locals.values())
    if isinstance(part, partial):
        return part.func, part.args, part.keywords
    if isinstance(part, MethodType | BuiltinMethodType):
        return (part.__self__,)
    package = str(getattr(type(part), "__module__", "")).partition(".")[0]
    if isinstance(part, SimpleNamespace) or package not in sys.stdlib_module_names:
        with suppress(AttributeError):  # and no logger, queue or connection is entered
            return (object.__getattribute__(part, "__dict__"),)
    return ()


def _is_plain(value: Any, depth: int = DEEPEST_DATA) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype != object and value.size <= LARGEST_ARRAY
    if isinstance(value, torch.Tensor):
        return value.numel() <= LARGEST_ARRAY and not value.requires_grad
    if type(value) not in (dict, list, tuple, set, deque):
        return isinstance(value, _ATOMS) and not isinstance(value, random.SystemRandom)
    parts = [*value, *value.values()] if isinstance(value, dict) else value
    return depth > 0 and len(parts) < MOST_PARTS and all(_is_plain(x, depth - 1) for x in parts)


def _is_same(a: Any, b: Any) -> bool:
    """For plain data."""
    if isinstance(a, dict) and isinstance(b, dict):
        return _is_same(list(a.items()), list(b.items()))
    if isinstance(a, list | tuple | deque) and isinstance(b, list | tuple | deque):
        return len(a) == len(b) and all(map(_is_same, a, b))
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return a.equal(b)
    return a is b or pickle.dumps(a) == pickle.dumps(b)


def _state(part: Any) -> Any:
    """A shallow copy of its plain contents, or None if it has none that could change."""
    if isinstance(part, dict):
        return {key: x for key, x in part.items() if _is_plain(key) and _is_plain(x)}
    if isinstance(part, CellType):
        return list(held) if _is_plain(held := _held(part)) else None
    if not _is_plain(part):
        return None
    if isinstance(part, GENERATORS):
        return generator_state(part)
    if isinstance(part, torch.Tensor):
        return part.clone()
    if isinstance(part, np.ndarray):
        return part.copy()
    return list(part) if isinstance(part, list | set | deque) else None


def _put(part: Any, state: Any) -> None:
    if _is_same(state, now := _state(part)) or now is None:
        return
    if isinstance(part, dict):
        for key in now.keys() - state.keys():
            del part[key]
        part.update({key: x for key, x in state.items() if key in now or key not in part})
    elif isinstance(part, CellType) and state:
        (part.cell_contents,) = state
    elif isinstance(part, GENERATORS):
        set_generator_state(part, state)
    elif isinstance(part, np.ndarray | torch.Tensor):
        with suppress(ValueError, RuntimeError):  # a view that cannot be written to
            part[...] = state
    elif isinstance(part, list | set | deque):
        part.clear()
        (part.update if isinstance(part, set) else part.extend)(state)
