"""What the wrappers around a Gymnasium environment mean for training."""

import warnings
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
from gymnasium.vector import SyncVectorEnv, VectorEnv, VectorWrapper

_LOST = {
    "NormalizeObservation": "a policy would lack its statistics; set normalize_obs=True",
    "NormalizeReward": "returns and scores would be in its units; set normalize_reward=True",
}


def time_limit(env: Any) -> int | None:
    if isinstance(env, VectorEnv):
        return env.spec.max_episode_steps if env.spec else None
    # `spec` has the limit only for registered environments.
    limits = [
        w._max_episode_steps for w in wrappers_of(env) if isinstance(w, gym.wrappers.TimeLimit)
    ]
    return min(limits, default=None)


def warn_of_normalizers(env: Any) -> None:
    """Their statistics start afresh in each evaluation, and no checkpoint holds them."""
    for wrapper in wrappers_of(env):
        name = type(wrapper).__name__
        if name in _LOST and getattr(wrapper, "update_running_mean", True):
            message = f"drop the {name} wrapper: {_LOST[name]} on the algorithm instead"
            warnings.warn(message, RuntimeWarning, stacklevel=1)


def wrappers_of(env: Any) -> Iterator[Any]:
    """From the outside in, and on into the first environment of a vector in this process."""
    while isinstance(env, gym.Wrapper | VectorWrapper):
        yield env
        env = env.env
    if isinstance(env, SyncVectorEnv):
        yield from wrappers_of(env.envs[0])
