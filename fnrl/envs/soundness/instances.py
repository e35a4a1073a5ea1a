"""Instances of a Gymnasium environment that play the same actions, and note what they give."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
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
from fnrl.envs.pilots import Steering
from fnrl.envs.soundness.traces import MOST_STEPS, Trace

Guard = Callable[[], AbstractContextManager[Any]]


class Subject(NamedTuple):
    """What is tried. `size` is the number of environments that one call of `make` gives."""

    make: Callable[[], Any]
    size: int
    spaces: tuple[Space, Space]
    max_steps: int | None
    steering: Steering

    def drawn_actions(self) -> Any:
        drawn = random_action(self.spaces[1], (MOST_STEPS, 1, self.size), random.key(0))
        return tree_map(torch.Tensor.numpy, drawn)


class Instance:
    """Its actions depend only on the step's number and the observation.

    Attributes:
        seen: the observations that it acted on.
        first_step: the observations before and after it.
    """

    def __init__(self, subject: Subject, drawn: Any, key: int = 0) -> None:
        self._steering, self._drawn = subject.steering, drawn
        self._envs = GymBatch(subject.make, torch.tensor([key]), subject.size)
        self._seeds = np.array([[episode_seed(key, index, 0) for index in range(subject.size)]])
        self.dtypes, self.close = self._envs.dtypes, self._envs.close
        self._begin(0)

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

    def step(self) -> bool:
        """False if there is no action to take."""
        number, envs = len(self.trace) - 1, self._envs
        if self._steering.is_free and number:
            action = take(self._drawn, (number + self._shift) % MOST_STEPS)
        elif (action := self._steering.act(torch.from_numpy(envs.obs))) is None:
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
