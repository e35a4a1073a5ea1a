"""Gives an environment that draws from a global generator a seeded stream of its own."""

import ctypes
import random
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from ctypes import string_at
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from fnrl.core.torch_private import generator_head

Result = TypeVar("Result")


class _Generator(NamedTuple):
    """`get` takes what it last gave. `peek` gives a value that changes with the generator."""

    get: Callable[[Any], Any]
    put: Callable[[Any], Any]
    seeded: Callable[[int], Any]
    peek: Callable[[], Any]


# `getstate` would add 50 us to each step, so the Mersenne Twisters are read where they lie.
_TWISTER_BYTES = 625 * 4  # 624 words, and the place among them
_PYTHONS: Any = random.random.__self__  # type: ignore[attr-defined]
_PYTHONS_WORDS = (ctypes.c_char * _TWISTER_BYTES).from_address(id(_PYTHONS) + object.__basicsize__)
_PYTHONS_PLACE = ctypes.c_uint64.from_buffer(_PYTHONS_WORDS)
_TORCHS_PLACE = generator_head(torch.default_generator)


def _peek_numpy() -> Any:
    bits = get_bit_generator()
    if type(bits) is not np.random.MT19937:
        return repr(bits.state)
    return string_at(bits.ctypes.state_address, _TWISTER_BYTES)


def _peek_python() -> Any:
    return _PYTHONS_WORDS.raw, _PYTHONS.gauss_next


def _get_python(last: Any) -> Any:
    words = _peek_python()
    return last if last and last[0] == words else (words, random.getstate())


_GENERATORS = {
    "numpy": _Generator(
        lambda _: get_bit_generator(), set_bit_generator, np.random.MT19937, _peek_numpy
    ),
    "python": _Generator(
        _get_python,
        lambda state: random.setstate(state[1]),
        lambda seed: (None, random.Random(seed).getstate()),
        _peek_python,
    ),
    "torch": _Generator(
        lambda _: torch.default_generator.get_state(),
        torch.default_generator.set_state,
        lambda seed: torch.Generator().manual_seed(seed).get_state(),
        lambda: torch.default_generator.get_state().numpy().tobytes(),
    ),
}
ALL = frozenset(_GENERATORS)


@contextmanager
def generators_kept() -> Iterator[None]:
    """Afterwards the user's global generators are as they were."""
    states = np.random.get_state(), random.getstate(), torch.get_rng_state()
    try:
        yield
    finally:
        np.random.set_state(states[0])
        random.setstate(states[1])
        torch.set_rng_state(states[2])


def _peeks() -> dict[str, Any]:
    return {name: generator.peek() for name, generator in _GENERATORS.items()}


def watched(function: Callable[..., Result], *args: Any) -> tuple[Result, set[str]]:
    """Its result, and the names of the global generators that it used."""
    set_bit_generator(get_bit_generator())  # drops a spare normal value
    before, result = _peeks(), function(*args)
    return result, {name for name, peek in _peeks().items() if peek != before[name]}


class Streams:
    """Stands in for the global generators of these `names`, during the calls that it makes."""

    def __init__(self, names: Collection[str], seed: int) -> None:
        self.names, self._outer = names, dict[str, Any]()
        self.seed(seed)

    def seed(self, seed: int) -> None:
        self._seed, self._states = seed % 2**31, dict[str, Any]()

    def call(self, function: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
        outer = {name: _GENERATORS[name].get(self._outer.get(name)) for name in self.names}
        self._outer, states = outer, self._states
        try:
            for name in outer:
                if name not in states:
                    states[name] = _GENERATORS[name].seeded(self._seed)
                _GENERATORS[name].put(states[name])
            return function(*args, **kwargs)
        finally:
            for name, state in outer.items():
                states[name] = _GENERATORS[name].get(states.get(name))
                _GENERATORS[name].put(state)


def made(make: Callable[[], Result], seed: int) -> tuple[Result, set[str]]:
    """What `make` gives with the generators seeded, and those from which it drew."""
    return Streams(ALL, ~seed).call(watched, make)


def isolate(env: Any, names: Collection[str] = ALL, seed: int = 0) -> Any:
    """`env`, a vector or not, with `Streams` of its own that start afresh at each seeded reset.

    A later change to `names` holds for it too.
    """
    streams, reset, step = Streams(names, seed), env.reset, env.step

    def seeded_reset(*args: Any, **how: Any) -> Any:
        if isinstance(how.get("seed"), int):
            streams.seed(how["seed"])
        return streams.call(reset, *args, **how)

    env.reset, env.step = seeded_reset, lambda *args, **how: streams.call(step, *args, **how)
    return env


def make_isolated(make: Callable[[], Any], seed: int) -> Any:
    return isolate(made(make, seed)[0])


class DrawWatch:
    """Isolates environments from each generator only once one of them uses it, to save time.

    The call in which that happens must be done again, which suits only an environment that keeps
    nothing from one episode to the next.

    Args:
        seeds: gives those of their current episodes.
        isolated: the generators from which they are isolated from the start.
    """

    _bits: np.random.BitGenerator

    def __init__(
        self, envs: Sequence[Any], seeds: Callable[[], np.ndarray], isolated: Collection[str]
    ) -> None:
        self._envs, self._seeds, self._names = envs, seeds, set[str]()
        self._glanced: Any = None
        if names := set(isolated if envs else ALL):
            self._isolate(names)
        self.look()

    def look(self) -> None:
        """Note how the generators stand. Do so whenever other code may have drawn from them."""
        if self._glanced and get_bit_generator() is self._bits and not self.has_seen_a_draw():
            return
        set_bit_generator(bits := get_bit_generator())  # drops a spare normal value
        is_twister = type(bits) is np.random.MT19937
        place = bits.ctypes.state_address + _TWISTER_BYTES - 8 if is_twister else None
        self._bits, self._numpys = bits, place and ctypes.c_uint64.from_address(place)
        self._glanced, self._peeks = self._glance(), _peeks()

    def has_seen_a_draw(self) -> bool:
        """Since it last looked. This runs at every step."""
        return len(self._names) < len(ALL) and self._glance() != self._glanced

    def redo(self, again: Callable[[], object]) -> None:
        """Isolate the environments from what they drew from, and do that call `again`."""
        used = {name for name, peek in _peeks().items() if peek != self._peeks[name]}
        self._glanced = None
        while used - self._names:
            self._isolate(used)
            _, used = watched(again)
        self.look()

    def _glance(self) -> Any:
        """A twister's place and one of its words are enough to tell that it has moved."""
        numpys = self._numpys.value if self._numpys is not None else _peek_numpy()
        return numpys, _PYTHONS_PLACE.value, _PYTHONS.gauss_next, _TORCHS_PLACE.raw

    def _isolate(self, names: set[str]) -> None:
        if self._envs and not self._names:
            for env, seed in zip(self._envs, self._seeds().ravel().tolist(), strict=True):
                isolate(env, self._names, seed)
        self._names |= names
