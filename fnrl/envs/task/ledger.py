"""The task's own rewards and endings, read from inside a stack as it steps.

A value is a number for one environment, and an array for a vector.
"""

from itertools import pairwise
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorRewardWrapper

from fnrl.envs.task.stack import Stack


class Tap:
    """Takes the place of one layer's `step`, and adds up what that gives until an episode ends.

    Attributes:
        last: the result of the last step that it counted.
    """

    def __init__(self, layer: Any) -> None:
        self.layer, self.inner_step = layer, layer.step
        layer.step = self.step
        self.last: Any = None
        self.clear()

    def clear(self) -> None:
        self.reward: Any = 0.0
        self.ended: Any = np.False_

    def step(self, action: Any) -> Any:
        _, reward, terminated, truncated, _ = result = self.inner_step(action)
        if self.ended is np.False_ or not self.ended.all():
            self.last = result
            self.reward = self.reward + np.asarray(reward, float) * ~self.ended
            self.ended = self.ended | np.logical_or(terminated, truncated)
        return result


class Ledger:
    """Taps each layer of the task, from beneath its innermost shaper up to its mark."""

    def __init__(self, stack: Stack) -> None:
        task = stack.layers[: stack.top + 1]
        first = next((i for i, layer in enumerate(task) if stack.is_shaper(layer)), len(task))
        self.taps = [Tap(layer) for layer in task[first - 1 :]]
        self._counted = [pair for pair in pairwise(self.taps) if not stack.is_shaper(pair[1].layer)]

    def clear(self) -> None:
        for tap in self.taps:
            tap.clear()

    def read(self) -> tuple[Any, Any]:
        """The task's reward since the last reading, and whether its episode has ended."""
        reward, ended = self.taps[0].reward, self.taps[0].ended
        for below, above in self._counted:
            reward = _through(above.layer, reward, below.reward, above.reward)
            ended = ended | (above.ended & ~below.ended)
        self.clear()
        return reward, ended


def _through(wrapper: Any, reward: Any, given: Any, gave: Any) -> Any:
    """What `wrapper` would make of `reward`, if it turned `given` into `gave`; NaN if unknown."""
    if np.all(is_unshaped := reward == given):
        return gave
    if isinstance(wrapper, gym.RewardWrapper):
        return float(wrapper.reward(float(reward)))
    if isinstance(wrapper, VectorRewardWrapper):
        return wrapper.rewards(reward.copy())
    is_neutral = np.abs(gave - given) <= 1e-6 * np.abs(given)
    return np.where(is_unshaped, gave, np.where(is_neutral, reward, np.nan))
