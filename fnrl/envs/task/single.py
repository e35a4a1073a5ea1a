"""One wrapped environment as its task: to be scored, or to train while its returns are counted.

A *life* is an episode of training that ends while the task's episode goes on.
"""

from typing import Any

import gymnasium as gym
import numpy as np

from fnrl.envs.infos import TASK_EPISODE
from fnrl.envs.task.ledger import Ledger
from fnrl.envs.task.stack import Stack


class _Task(gym.Wrapper):
    """Stands outside the stack, and sees to it that a reset from outside starts a new episode."""

    def __init__(self, stack: Stack) -> None:
        super().__init__(stack.layers[-1])
        self._ledger = Ledger(stack)
        self._core = core = self._ledger.taps[0]
        self._reset_core, core.layer.reset = core.layer.reset, self._on_core_reset
        outside = stack.layers[stack.layers.index(core.layer) + 1 :]
        self._limits = [w for w in outside if isinstance(w, gym.wrappers.TimeLimit)]
        self._action: Any = None
        self._was_reset = False
        self._paid_in_reset = 0.0  # wrappers take steps of their own there

    def _on_core_reset(self, **how: Any) -> Any:
        result = self._reset_core(**how)
        self._core.clear()
        self._was_reset = True
        return result

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._was_reset = False
        result = self.env.reset(seed=seed, options=options)
        if not self._was_reset and self._action is not None:
            self._announce_end()
            result = self.env.reset(seed=seed, options=options)
        self._paid_in_reset = self._core.reward
        self._ledger.clear()
        return result

    def _announce_end(self) -> None:
        """A life wrapper resets only an episode that it has seen end."""
        core = self._core
        step, core.inner_step = core.inner_step, lambda _: (core.last[0], 0.0, True, False, {})
        try:
            self.env.step(self._action)
        finally:
            core.inner_step = step

    def _step(self, action: Any) -> tuple[Any, float, bool]:
        """The stack's result, the task's reward, and whether the task's episode has ended."""
        self._action, result = action, self.env.step(action)
        reward, ended = self._ledger.read()
        reward, self._paid_in_reset = float(reward + self._paid_in_reset), 0.0
        return result, reward, bool(ended or result[3])

    def _next_life(self) -> tuple[Any, bool]:
        """The stack's `reset`, and whether the task's episode ended in it. Time limits run on."""
        elapsed, self._was_reset = [limit._elapsed_steps for limit in self._limits], False
        result = self.env.reset()
        if not self._was_reset:
            for limit, steps in zip(self._limits, elapsed, strict=True):
                limit._elapsed_steps = steps
        self._paid_in_reset, ended = self._core.reward, bool(self._core.ended)
        self._ledger.clear()
        return result, ended


class ScoredTask(_Task):
    """Gives the task's rewards, and plays on through the ends of lives as training does."""

    _is_between_lives = False

    def step(self, action: Any) -> Any:
        (obs, _, terminated, truncated, info), reward, ended = self._step(action)
        if terminated and not ended:
            self._is_between_lives = True
            try:
                (obs, fresh), ended = self._next_life()
            finally:
                self._is_between_lives = False
            reward, self._paid_in_reset = reward + float(self._paid_in_reset), 0.0
            info = {**info, **fresh, **(self._core.last[4] if ended else {})}
        return obs, reward, ended and bool(terminated or not truncated), truncated, info

    def _on_core_reset(self, **how: Any) -> Any:
        if not self._is_between_lives:
            return super()._on_core_reset(**how)
        if self._core.ended:  # what it was paid until then is still to be read
            return self._reset_core(**how)
        return self._core.last[0], self._core.last[4]


class TrainedTask(_Task):
    """Gives what the stack does, and at each ending `info[TASK_EPISODE]`.

    After a life, a `reset` with no seed is the stack's own. If that starts the task afresh, the
    episode that it abandons is never reported.
    """

    _total, _length, _is_over, _life_ended = 0.0, 0, False, False

    def step(self, action: Any) -> Any:
        (obs, shaped, terminated, truncated, info), reward, ended = self._step(action)
        if not self._is_over:
            self._total, self._length, self._is_over = self._total + reward, self._length + 1, ended
        self._life_ended = bool(terminated) and not self._is_over
        if terminated or truncated:
            info = {**info, TASK_EPISODE: np.array([self._total, self._length * self._is_over])}
        return obs, shaped, terminated, truncated, info

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        goes_on, self._life_ended = self._life_ended and seed is None, False
        result = self._next_life()[0] if goes_on else super().reset(seed=seed, options=options)
        if self._was_reset or not goes_on:
            self._total, self._length, self._is_over = 0.0, 0, False
        return result
