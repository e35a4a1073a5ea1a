"""Gives an environment that draws from a global generator a seeded stream of its own."""

import ctypes
import random
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

Result = TypeVar("Result")


class _Generator(NamedTuple):
    """`peek` gives a value that changes whenever the generator does."""

    get: Callable[[], Any]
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


_GENERATORS = {
    "numpy": _Generator(get_bit_generator, set_bit_generator, np.random.MT19937, _peek_numpy),
    "python": _Generator(
        random.getstate,
        random.setstate,
        lambda seed: random.Random(seed).getstate(),
        lambda: (_PYTHONS_WORDS.raw, _PYTHONS.gauss_next),
    ),
    "torch": _Generator(
        torch.default_generator.get_state,
        torch.default_generator.set_state,
        lambda seed: torch.Generator().manual_seed(seed).get_state(),
        lambda: torch.default_generator.get_state().numpy().tobytes(),
    ),
}
ALL = frozenset(_GENERATORS)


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
        self.names = names
        self.seed(seed)

    def seed(self, seed: int) -> None:
        self._seed, self._states = seed % 2**31, dict[str, Any]()

    def call(self, function: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
        outer = {name: _GENERATORS[name].get() for name in self.names}
        try:
            for name in outer:
                generator, state = _GENERATORS[name], self._states.get(name)
                generator.put(generator.seeded(self._seed) if state is None else state)
            return function(*args, **kwargs)
        finally:
            for name, state in outer.items():
                self._states[name] = _GENERATORS[name].get()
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

    The call in which that happens must be done again. So environments that may not repeat
    themselves are isolated from the start.

    Args:
        seeds: gives those of their current episodes.
        replays: whether they do repeat themselves.
    """

    def __init__(self, envs: Sequence[Any], seeds: Callable[[], np.ndarray], replays: bool) -> None:
        self._envs, self._seeds, self._names = envs, seeds, set[str]()
        if not (replays and envs):
            self._isolate(set(ALL))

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
