"""What the wrappers around a Gymnasium environment mean for training."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper


def time_limit(env: Any) -> int | None:
    """Of a vector, the longest among its environments; None if any has no limit."""
    if isinstance(env, VectorEnv):
        base = env.unwrapped
        if isinstance(base, SyncVectorEnv):
            own = [time_limit(each) for each in base.envs]
        elif isinstance(base, AsyncVectorEnv):
            limited = all(base.call("has_wrapper_attr", "_max_episode_steps"))
            own = list(base.get_attr("_max_episode_steps")) if limited else [None]
        else:  # `make_vec` notes another limit only among its arguments
            spec = env.spec
            own = [spec.kwargs.get("max_episode_steps", spec.max_episode_steps) if spec else None]
        return max(own) if all(own) else None  # type: ignore[type-var]
    # `spec` has the limit only for registered environments.
    limits = [
        w._max_episode_steps for w in wrappers_of(env) if isinstance(w, gym.wrappers.TimeLimit)
    ]
    return min(limits, default=None)


def wrappers_of(env: Any) -> Iterator[Any]:
    """From the outside in, and on into the first environment of a vector in this process."""
    while isinstance(env, gym.Wrapper | VectorWrapper):
        yield env
        env = env.env
    if isinstance(env, SyncVectorEnv):
        yield from wrappers_of(env.envs[0])
