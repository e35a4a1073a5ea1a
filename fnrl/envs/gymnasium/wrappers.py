"""The layers of a Gymnasium environment, and what its standard wrappers hold."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper


def layers_of(env: Any, enter: bool = False) -> list[Any]:
    """From the inside out: an environment or a vector, and then its wrappers.

    If it may `enter` a `SyncVectorEnv`, the layers of that one's first environment come before.
    """
    if isinstance(env, gym.Wrapper | VectorWrapper):
        return [*layers_of(env.env, enter), env]
    return [*layers_of(env.envs[0]), env] if enter and isinstance(env, SyncVectorEnv) else [env]


def comes_from(package: str, env: Any) -> bool:
    return any(cls.__module__.partition(".")[0] == package for cls in type(env.unwrapped).__mro__)


def time_limit(env: Any) -> int | None:
    """Of a vector, the longest among its environments; None if any has no limit."""
    if not isinstance(env, VectorEnv):  # `spec` has the limit only for registered environments
        wrappers = [x for x in layers_of(env) if isinstance(x, gym.wrappers.TimeLimit)]
        return min((wrapper._max_episode_steps for wrapper in wrappers), default=None)
    base: Any = env.unwrapped
    if comes_from("envpool", env):
        return limit if (limit := base.config["max_episode_steps"]) < 2**31 - 1 else None
    if type(base) is CartPoleVectorEnv:
        return base.max_episode_steps
    if isinstance(base, SyncVectorEnv):
        limits: Any = [time_limit(each) for each in base.envs]
    elif isinstance(base, AsyncVectorEnv):
        is_limited = all(base.call("has_wrapper_attr", "_max_episode_steps"))
        limits = base.get_attr("_max_episode_steps") if is_limited else [None]
    else:  # `make_vec` notes another limit only among its arguments
        limits = [env.spec and env.spec.kwargs.get("max_episode_steps", env.spec.max_episode_steps)]
    return max(limits) if all(limits) else None


class RewardStatistics:
    """The running statistics of `NormalizeReward` wrappers, which outlast a replayed episode.

    They are those of a batch's environments, in order, and empty unless each has such a wrapper.
    """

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
