"""The running statistics of `NormalizeReward` wrappers, which outlast a replayed episode."""

from collections.abc import Sequence

import gymnasium as gym
import numpy as np

from fnrl.envs.gymnasium.wrappers import layers_of


class RewardStatistics:
    """Of a batch's environments, in their order. It is empty unless each has such a wrapper."""

    def __init__(self, envs: Sequence[gym.Env], grid: tuple[int, int]) -> None:
        kind = gym.wrappers.NormalizeReward
        found = [[x for x in layers_of(env) if isinstance(x, kind)] for env in envs]
        self._wrappers = [wrappers[-1] for wrappers in found] if all(found) else []
        self._grid = grid

    def dump(self) -> dict[str, np.ndarray]:
        """`[M, E, 4]`: the mean, variance and count of discounted returns, and the current one."""
        rows = [
            (w.return_rms.mean, w.return_rms.var, w.return_rms.count, w.discounted_reward[0])
            for w in self._wrappers
        ]
        return {"reward_statistics": np.reshape(rows, (*self._grid, 4))} if rows else {}

    def load(self, arrays: dict[str, np.ndarray]) -> bool:
        """The inverse of `dump`. False if there was nothing to load."""
        if not self._wrappers or "reward_statistics" not in arrays:
            return False
        for w, row in zip(self._wrappers, arrays["reward_statistics"].reshape(-1, 4), strict=True):
            w.return_rms.mean, w.return_rms.var, w.return_rms.count = row[:3]
            w.discounted_reward = row[3:].copy()
        return True
