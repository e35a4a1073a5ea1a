"""Wrappers whose work fnrl takes over, so that a saved policy needs none of them."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorObservationWrapper, VectorWrapper

from fnrl.core.errors import FnrlError
from fnrl.data.normalizers import LIMIT
from fnrl.envs.task.ledger import Tap
from fnrl.envs.task.stack import Stack, bypass, clips, has_own_step, is_a

# It makes no difference whether these come before or after each entry is normalised.
_REARRANGING = (
    "FlattenObservation",
    "ReshapeObservation",
    "DtypeObservation",
    "FrameStackObservation",
    "DelayObservation",
    "TimeAwareObservation",
)


def running(layers: list[Any], name: str) -> list[Any]:
    """The normalisers of that name that still update their statistics."""
    return [w for w in layers if is_a(w, name) and getattr(w, "update_running_mean", True)]


def take_over(stack: Stack, is_normalized_below: bool = False) -> set[str]:
    """Switches them off. Gives the algorithm's settings that must stand in for them."""
    layers, is_normalized = stack.layers[1:], is_normalized_below
    for wrapper in layers:
        if is_a(wrapper, "ClipAction"):
            _use_inner(wrapper, "action_space")
        elif running([wrapper], "NormalizeObservation") or (is_normalized and _clips(wrapper)):
            is_normalized = True
            bypass(wrapper, in_reset_too=True)
            _use_inner(wrapper, "observation_space")
        elif is_normalized and _needs_normalized(wrapper):
            raise _reads_normalized(wrapper)
        elif is_normalized and has_own_step(wrapper):
            _refuse_changes(wrapper)
    settings = {"normalize_obs"} if is_normalized else set()
    # A vector's statistics may span members, and each partial reset would disturb them.
    shared = [w for w in running(layers, "NormalizeReward") if isinstance(w, VectorWrapper)]
    for wrapper in stack.reward_shapers[stack.reward_shapers.index(shared[0]) :] if shared else ():
        bypass(wrapper)
    return settings | ({"normalize_reward"} if shared else set())


def _reads_normalized(wrapper: Any) -> FnrlError:
    return FnrlError(
        f"{type(wrapper).__name__} stands outside NormalizeObservation, so it reads statistics "
        "that no saved policy has; move it inside, or drop it. fnrl's normalize_obs takes the "
        f"place of that wrapper, and of a clip at {LIMIT:g}"
    )


def _refuse_changes(wrapper: Any) -> None:
    """Only its steps show whether a plain wrapper changes observations."""
    inner, step = Tap(wrapper.env), wrapper.step

    def checked_step(action: Any) -> Any:
        inner.clear()
        result = step(action)
        if inner.last and not np.array_equal(result[0], inner.last[0]):
            raise _reads_normalized(wrapper)
        return result

    wrapper.step = checked_step


def _use_inner(wrapper: Any, space: str) -> None:
    for name in (space, f"single_{space}") if isinstance(wrapper, VectorWrapper) else (space,):
        setattr(wrapper, name, getattr(wrapper.env, name))


def _clips(wrapper: Any) -> bool:
    """Whether it clips observations as `normalize_obs` does."""
    if type(wrapper).__name__ != "TransformObservation":
        return False
    return clips(wrapper.func, wrapper.env.observation_space.shape, LIMIT)


def _needs_normalized(wrapper: Any) -> bool:
    reads = isinstance(wrapper, gym.ObservationWrapper | VectorObservationWrapper)
    return reads and not is_a(wrapper, *_REARRANGING)
