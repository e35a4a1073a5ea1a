"""Gives an environment that draws from a global generator a seeded stream of its own."""

import ctypes
import random
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

Result = TypeVar("Result")


class _Generator(NamedTuple):
    """`get` takes what it last gave. `peek` gives a value that changes with the generator."""

    get: Callable[[Any], Any]
    put: Callable[[Any], Any]
    seeded: Callable[[int], Any]
    peek: Callable[[], Any]


# `getstate` would add 50 us to each step, so the two Mersenne Twisters are read where they lie.
_TWISTER_BYTES = 625 * 4  # 624 words, and the place among them
_PYTHONS: Any = random.random.__self__  # type: ignore[attr-defined]
_PYTHONS_WORDS = (ctypes.c_char * _TWISTER_BYTES).from_address(id(_PYTHONS) + object.__basicsize__)


def _peek_numpy() -> Any:
    bits = get_bit_generator()
    if type(bits) is not np.random.MT19937:
        return repr(bits.state)
    return ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES)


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
_noted: ContextVar[set[str] | None] = ContextVar("noted", default=None)


@contextmanager
def noting_draws() -> Iterator[set[str]]:
    """Collects the names of the generators whose `Streams` are drawn from."""
    token = _noted.set(names := set[str]())
    try:
        yield names
    finally:
        _noted.reset(token)


def watched(function: Callable[..., Result], *args: Any) -> tuple[Result, set[str]]:
    """Its result, and the names of the global generators that it used."""
    set_bit_generator(get_bit_generator())  # drops a spare normal value
    before = [generator.peek() for generator in _GENERATORS.values()]
    result = function(*args)
    after = [generator.peek() for generator in _GENERATORS.values()]
    if after == before:
        return result, set()
    return result, {name for name, a, b in zip(_GENERATORS, before, after, strict=True) if a != b}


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
            if (noted := _noted.get()) is None:
                return function(*args, **kwargs)
            result, used = watched(partial(function, *args, **kwargs))
            noted |= used
            return result
        finally:
            for name, state in outer.items():
                states[name] = _GENERATORS[name].get(states.get(name))
                _GENERATORS[name].put(state)


def made(make: Callable[[], Result], seed: int) -> tuple[Result, bool]:
    """What `make` gives with the generators seeded, and whether it drew from them."""
    env, used = Streams(ALL, ~seed).call(watched, make)
    return env, bool(used)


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

    def __init__(
        self, envs: Sequence[Any], seeds: Callable[[], np.ndarray], isolated: Collection[str]
    ) -> None:
        self._envs, self._seeds, self._names = envs, seeds, set[str]()
        if names := set(isolated if envs else ALL):
            self._isolate(names)

    def run(self, function: Callable[[], Result], again: Callable[[], Result]) -> Result:
        if len(self._names) == len(ALL):
            return function()
        result, used = watched(function)
        while used - self._names:
            self._isolate(used)
            result, used = watched(again)
        return result

    def _isolate(self, names: set[str]) -> None:
        if self._envs and not self._names:
            for env, seed in zip(self._envs, self._seeds().ravel().tolist(), strict=True):
                isolate(env, self._names, seed)
        self._names |= names
