"""A record of all that environments give, how long one is made, and how two are compared."""

import time
from collections.abc import Callable, Sequence

import numpy as np

from fnrl.envs.batch import Steppable
from fnrl.envs.driver import Driver
from fnrl.envs.trial_policies import TrialPolicy

# The first observation, and then for each step `[M, E, 2 * features + 3]`: the observation to act
# on next, and the fields of the `Outcome`.
Trace = Sequence[np.ndarray]

QUICK_SECONDS, PLAY_SECONDS = 0.03, 0.08
LEAST_STEPS, USUAL_STEPS, MOST_STEPS = 2, 30, 1000
ENOUGH_EPISODES = 3
LONG_STEPS, LONG_SECONDS = 10_000, 5.0  # for one play of a whole episode
LONG_NUMBERS = 2 * 10**7  # of its observations, which are kept
_ROUNDING = 1e-6


class Play(Driver):
    """A `Driver` that keeps a `trace`."""

    def __init__(
        self, envs: Steppable, policy: TrialPolicy, number: int = 0, stops: bool = True
    ) -> None:
        super().__init__(envs, policy, number, stops)
        self._begin()

    def _begin(self) -> None:
        self.trace = [self.envs.observe().numpy(force=True).copy()]
        self._first_members_ends = 0

    @property
    def steps(self) -> int:
        return len(self.trace) - 1

    def step(self) -> bool:
        if not super().step():
            return False
        given = np.dstack([x.numpy(force=True) for x in (self.envs.observe(), *self.outcome)])
        self.trace.append(given)
        self._first_members_ends += bool(given[0, :, -2:].any())
        return True

    def played(self, steps: int) -> Trace:
        while self.steps < steps and self.step():
            pass
        return self.trace

    def played_until(self, is_enough: Callable[[float], bool]) -> Trace:
        """`is_enough` takes the seconds since the first step, which may have had to warm up."""
        goes_on, began = self.step(), time.monotonic()
        while goes_on and not is_enough(time.monotonic() - began):
            goes_on = self.step()
        return self.trace

    def has_seen_enough(self, seconds: float) -> bool:
        is_varied = self._first_members_ends >= ENOUGH_EPISODES
        if self.steps >= USUAL_STEPS and (is_varied or seconds > QUICK_SECONDS):
            return True
        return self.steps >= MOST_STEPS or (self.steps >= LEAST_STEPS and seconds > PLAY_SECONDS)

    def has_seen_an_end(self, seconds: float) -> bool:
        if self._first_members_ends:
            return self.has_seen_enough(seconds)
        is_full = self.steps >= LONG_STEPS or len(self.trace) * self.trace[0].size > LONG_NUMBERS
        return self.steps >= LEAST_STEPS and (is_full or seconds > LONG_SECONDS)


def episodes(trace: Trace) -> int:
    """How many end in it."""
    return sum(int(given[..., -2:].any(-1).sum()) for given in trace[1:])


def observations(trace: Trace) -> np.ndarray:
    """`[rows, features]`: those to act on."""
    return np.concatenate([rows for given in trace for rows in given[..., : trace[0].shape[-1]]])


def first_difference(a: Trace, b: Trace) -> int | None:
    """The first entry in which they differ. One that only one of them has counts too."""
    for index, (x, y) in enumerate(zip(a, b, strict=False)):
        if x.tobytes() != y.tobytes() and not np.array_equal(x, y):
            return index
    return None if len(a) == len(b) else min(len(a), len(b))


def same(a: Trace, b: Trace) -> bool:
    return first_difference(a, b) is None


def same_but_for_rounding(a: Trace, b: Trace) -> bool:
    """Only the first difference counts, since a simulation may amplify it."""
    if (index := first_difference(a, b)) is None:
        return True
    return index < min(len(a), len(b)) and np.allclose(a[index], b[index], _ROUNDING, _ROUNDING)
