"""What the wrappers around a Gymnasium environment mean for training."""

import warnings
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper

MAX_EPISODE_STEPS = 20_000  # where evaluation cuts an episode, if there is no time limit
_LOST = {
    "NormalizeObservation": "a policy would lack its statistics; set normalize_obs=True",
    "NormalizeReward": "returns and scores would be in its units; set normalize_reward=True",
}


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


def warn_of_normalizers(env: Any) -> bool:
    """Their statistics start afresh in each evaluation, and no checkpoint holds them."""
    found = False
    for wrapper in wrappers_of(env):
        name = type(wrapper).__name__
        if name in _LOST and getattr(wrapper, "update_running_mean", True):
            message = f"drop the {name} wrapper: {_LOST[name]} on the algorithm instead"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            found = True
    return found


def wrappers_of(env: Any) -> Iterator[Any]:
    """From the outside in, and on into the first environment of a vector in this process."""
    while isinstance(env, gym.Wrapper | VectorWrapper):
        yield env
        env = env.env
    if isinstance(env, SyncVectorEnv):
        yield from wrappers_of(env.envs[0])
