"""How long a trial plays, and how the records of two plays are compared."""

from collections.abc import Sequence

import numpy as np

Trace = Sequence[np.ndarray]  # all that an environment gave, with an entry for each step

QUICK_SECONDS, PLAY_SECONDS = 0.03, 0.08
LEAST_STEPS, USUAL_STEPS, MOST_STEPS = 2, 30, 1000
ENOUGH_EPISODES = 3
LONG_STEPS, LONG_SECONDS = 10_000, 5.0  # for one play of a whole episode
LONG_NUMBERS = 2 * 10**7  # of its observations, which are kept
_ROUNDING = 1e-6


def has_seen_enough(steps: int, episodes: int, seconds: float) -> bool:
    if steps >= USUAL_STEPS and (episodes >= ENOUGH_EPISODES or seconds > QUICK_SECONDS):
        return True
    return steps >= MOST_STEPS or (steps >= LEAST_STEPS and seconds > PLAY_SECONDS)


def has_seen_an_end(seen: Trace, episodes: int, seconds: float) -> bool:
    """For a play that is to reach the end of an episode. `seen` are its observations."""
    if episodes:
        return has_seen_enough(len(seen) - 1, episodes, seconds)
    is_full = len(seen) > LONG_STEPS or len(seen) * seen[0].size > LONG_NUMBERS
    return len(seen) > LEAST_STEPS and (is_full or seconds > LONG_SECONDS)


def parting(a: Trace, b: Trace) -> int | None:
    """The first entry in which they differ. One that only one of them has counts too."""
    for index, (x, y) in enumerate(zip(a, b, strict=False)):
        if x.tobytes() != y.tobytes() and not np.array_equal(x, y):
            return index
    return None if len(a) == len(b) else min(len(a), len(b))


def same(a: Trace, b: Trace) -> bool:
    return parting(a, b) is None


def same_but_for_rounding(a: Trace, b: Trace) -> bool:
    """Only the first difference counts, since a simulation may amplify it."""
    if (index := parting(a, b)) is None:
        return True
    return index < min(len(a), len(b)) and np.allclose(a[index], b[index], _ROUNDING, _ROUNDING)
