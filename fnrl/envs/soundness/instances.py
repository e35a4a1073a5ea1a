"""Instances of a Gymnasium environment that play the same actions, and note what they give."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space

from fnrl.core import random
from fnrl.core.errors import FnrlError
from fnrl.core.tree import take, tree_map
from fnrl.envs.batch import episode_seed
from fnrl.envs.codecs import random_action
from fnrl.envs.gymnasium.bridge import GymBatch
from fnrl.envs.gymnasium.vectors import local_envs
from fnrl.envs.soundness.places import own_places
from fnrl.envs.soundness.snapshots import GLOBAL_GENERATORS, fingerprint, generators
from fnrl.envs.soundness.traces import MOST_STEPS, Trace, has_seen_an_end, has_seen_enough
from fnrl.envs.trial_policies import TrialPolicy

Guard = Callable[[], AbstractContextManager[Any]]
Resetting = Callable[[Any, Callable[[], Any]], Any]  # takes an environment, and calls its reset
States = dict[tuple[str, int], bytes]  # of generators, by their place's name and their index there


class Subject(NamedTuple):
    """What is tried. `size` is the number of environments that one call of `make` gives."""

    make: Callable[[], Any]
    size: int
    spaces: tuple[Space, Space]
    max_steps: int | None
    trial_policy: TrialPolicy

    def drawn_actions(self) -> Any:
        drawn = random_action(self.spaces[1], (MOST_STEPS, 1, self.size), random.key(0))
        return tree_map(torch.Tensor.numpy, drawn)


class Instance:
    """Its actions depend only on the step's number and the observation.

    Attributes:
        seen: the observations that it acted on.
        first_step: the observations before and after it.
        strayed: its `generator_states` as it last began to stray.
    """

    def __init__(
        self, subject: Subject, drawn: Any, key: int = 0, resetting: Resetting | None = None
    ) -> None:
        self._trial_policy, self._drawn, self._resetting = subject.trial_policy, drawn, resetting
        self._global_states: States = {}
        self.strayed: States = {}
        self._envs = GymBatch(partial(self._made, subject), torch.tensor([key]), subject.size)
        self._seeds = np.array([[episode_seed(key, index, 0) for index in range(subject.size)]])
        self.dtypes, self.close = self._envs.dtypes, self._envs.close
        self._begin(0)

    def _made(self, subject: Subject) -> Any:
        """Only within its `reset` are the global generators its own streams."""
        env = subject.make()
        first = [*local_envs(env), env][0]

        def reset(*args: Any, _reset: Any = first.reset, **how: Any) -> Any:
            call = partial(_reset, *args, **how)
            result = self._resetting(env, call) if self._resetting else call()
            self._global_states = {(k, 0): fingerprint(x) for k, x in GLOBAL_GENERATORS.items()}
            return result

        first.reset = reset
        return env

    def generator_states(self) -> States:
        """Of the global generators, as the last reset left them; and of its own."""
        return self._global_states | {
            (place.name, index): fingerprint(generator)
            for place in own_places(self.env)
            for index, generator in enumerate(generators(place))
        }

    def _begin(self, shift: int) -> None:
        obs = self._envs.obs.copy()
        self.seen, self.trace, self.first_step = [obs], [obs], [obs, obs]
        self.env, self.episodes, self._shift = self._envs.first, 0, shift

    def restart(self) -> "Instance":
        self._envs.restart(self._seeds if self._shift else None)  # given seeds may make it anew
        self._begin(0)
        return self

    def stray(self) -> None:
        """Restart, with another seed and other actions."""
        self._envs.restart(self._seeds // 2)
        self._begin(MOST_STEPS // 2)
        self.strayed = self.generator_states()

    def step(self) -> bool:
        """False if there is no action to take."""
        number, envs = len(self.trace) - 1, self._envs
        if self._trial_policy.is_free and number:
            action = take(self._drawn, (number + self._shift) % MOST_STEPS)
        elif (action := self._trial_policy.act(torch.from_numpy(envs.obs))) is None:
            return False
        outcome = envs.step(tree_map(np.asarray, action))
        self.episodes += int((outcome.terminated | outcome.truncated).any())
        self.trace.append(np.concatenate([x.ravel() for x in (*outcome, envs.obs)]))
        self.seen.append(envs.obs.copy())
        if not number:
            self.first_step = [self.seen[0], outcome.next_obs.copy()]
        return True

    def played(self, steps: int) -> Trace:
        for _ in range(steps):
            self.step()
        return self.trace

    def played_enough(self, to_an_end: bool) -> Trace:
        began = time.monotonic()

        def is_enough() -> bool:
            if to_an_end:
                return has_seen_an_end(self.seen, self.episodes, time.monotonic() - began)
            return has_seen_enough(len(self.seen) - 1, self.episodes, time.monotonic() - began)

        while not is_enough() and self.step():
            pass
        return self.trace

    def played_beside(self, other: "Instance", steps: int, guard: Guard = nullcontext) -> Trace:
        """`guard` surrounds each move of the other. A fault cuts the trace short."""
        try:
            with guard():
                other.stray()
            for _ in range(steps):
                self.step()
                with guard():
                    other.step()
        except FnrlError:
            return self.trace[:-1]
        return self.trace
