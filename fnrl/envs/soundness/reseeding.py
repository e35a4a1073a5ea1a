"""Finds a seed that is hard-coded in `reset`.

Such an environment repeats itself as a sound one does, so the generator is moved to see if it
matters. One that only draws a fixed level is allowed, if something else follows the given seed.
"""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from itertools import count
from types import FrameType
from typing import Any

import numpy as np

from fnrl.core.errors import FnrlError
from fnrl.core.holders import GLOBAL_GENERATORS
from fnrl.envs.soundness.causes import SAME_DRAWS
from fnrl.envs.soundness.findings import OWN_GENERATOR, Finding, flaw
from fnrl.envs.soundness.instances import Opener, Resetting
from fnrl.envs.soundness.places import instance_places
from fnrl.envs.soundness.plays import LONG_SECONDS, same_but_for_rounding
from fnrl.envs.soundness.snapshots import (
    advance,
    disturb,
    fingerprint,
    held_generators,
)

TRIES, OTHER_SEEDS = 4, 8  # since a few coins may fall alike
_UNTRACED = {"fnrl", "numpy", "torch", *sys.stdlib_module_names}
_Name = tuple[str, int]


def hard_coded_seed(opener: Opener) -> Finding | None:
    """It opens one instance at a time."""
    if not (names := _reseeded(opener)):
        return None
    uses_seed = list[bool]()

    def noting(env: Any, reset: Callable[[], Any]) -> Any:
        uses_seed.append(_has_drawn_from_seed(env, names))
        return reset()

    with closing(opener(0, noting)) as first:
        expected = first.played_until(first.has_seen_an_end)
        uses_seed.append(_has_drawn_from_seed(first.env, names))

    def repeats(*how: Any) -> bool:
        with suppress(FnrlError), closing(opener(*how)) as instance:
            return same_but_for_rounding(instance.played(len(expected) - 1), expected)
        return False

    def culprit(moving: Callable[[_Name], Resetting]) -> str | None:
        for name in names:
            resetting = moving(name)
            if not all(repeats(0, resetting) for _ in range(TRIES)):
                return name[0]
        return None

    found = culprit(_moving_afterwards)
    if not (found or any(uses_seed)):
        is_one_episode = all(repeats(key + 1) for key in range(OTHER_SEEDS))
        found = culprit(_moving_throughout) if is_one_episode else None
    if not (found and repeats()):
        return None
    return flaw(
        f"it ignores its seed: reset gives {found} a fixed seed, {SAME_DRAWS}; {OWN_GENERATOR} "
        "(a level that is meant to be fixed can be drawn once, in __init__)"
    )


def _reseeded(opener: Opener) -> list[_Name]:
    """The generators that a reset puts in one state for any seed, the innermost first."""
    with closing(opener()) as instance:
        start = instance.generator_states()
        disturb(instance.env)
        instance.restart(strays=True)
    return [name for name in reversed(start) if start[name] == instance.strayed.get(name)]


def _has_drawn_from_seed(env: Any, fixed: list[_Name]) -> bool:
    """From `np_random`. That may decide something too rare to show in a trial."""
    for place in instance_places(env):
        if place.attribute == "_np_random" and (place.name, 0) not in fixed:
            seed = vars(place.owner).get("_np_random_seed") or -1
            if seed >= 0 and fingerprint(place.value) != fingerprint(np.random.default_rng(seed)):
                return True
    return False


def _named(env: Any, name: _Name) -> list[Any]:
    """The generator, if it exists by now."""
    if name[0] in GLOBAL_GENERATORS:
        return [GLOBAL_GENERATORS[name[0]]]
    return held_generators(env, name[0])[name[1] : name[1] + 1]


def _moving_afterwards(name: _Name) -> Resetting:
    """This changes what `step` draws, by another distance for each reset."""
    distances = _distances()

    def resetting(env: Any, reset: Callable[[], Any]) -> Any:
        result = reset()
        for generator in _named(env, name):
            advance(generator, next(distances))
        return result

    return resetting


def _moving_throughout(name: _Name) -> Resetting:
    """This changes what `reset` draws: the generator is moved after each line that changes it."""
    distances, seconds = _distances(), 0.0

    def resetting(env: Any, reset: Callable[[], Any]) -> Any:
        known, distance = list[bytes](), next(distances)

        def on_line(frame: FrameType, event: str, arg: Any) -> Any:
            nonlocal seconds
            began = time.monotonic()
            if seconds < LONG_SECONDS:
                if list(map(fingerprint, found := _named(env, name))) != known:
                    for generator in found:
                        advance(generator, distance)
                    known[:] = map(fingerprint, found)
                seconds += time.monotonic() - began
            return on_line

        def on_call(frame: FrameType, event: str, arg: Any) -> Any:
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            return None if package in _UNTRACED else on_line

        tracer = sys.gettrace()
        sys.settrace(on_call)
        try:
            return reset()
        finally:
            sys.settrace(tracer)

    return resetting


def _distances() -> Iterator[int]:
    return (1 + number % 100 for number in count())
