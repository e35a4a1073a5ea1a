"""PPO's rollout when it has an encoder: each image is encoded once, and stays a frame until used.

`act` keeps each value. The next value is then the following step's, and only the last step and
truncated ones have their next observation encoded.
"""

from typing import Any

import torch
from torch import Tensor

from fnrl.algorithms.common import encoders
from fnrl.algorithms.common.policy_gradient import Rows, rows_with_values
from fnrl.core.call import Call
from fnrl.core.losses import Metrics
from fnrl.core.tree import Static, take
from fnrl.data.frames import Frames, flat_observations
from fnrl.data.normalizers import scaled_reward
from fnrl.data.transition import Transition

FRAMES = "frames"  # the key of a rollout's extras that holds them, if its images are frames
MaybeFrames = Frames | tuple[()]


def value_to_keep(state: Any, encoded: Tensor) -> Metrics:
    return {"value": state.critic(encoded)} if encoders.weights_of(state) else {}


def split_frames(rollout: Transition) -> tuple[Transition, Any]:
    extras = dict(rollout.extras)
    frames = extras.pop(FRAMES, ())
    return rollout._replace(extras=extras), frames


def encoder_inputs(state: Any, obs: Any, frames: MaybeFrames) -> Tensor:
    """For the `obs` of some `Rows`. Without an encoder they are normalised already."""
    return (
        state.experience.normalize_obs(flat_observations(obs, frames))
        if encoders.weights_of(state)
        else obs
    )


def prepare(
    call: Call, state: Any, rollout: Transition, frames: MaybeFrames, normalize: bool
) -> tuple[Rows, Tensor, Metrics]:
    last, is_cut = call(_last_value, state, rollout, frames)
    _, at_cuts = call.scan(_next_value, (), rollout.next_obs, state, frames, where=is_cut)
    return call(_rows, state, rollout, last, at_cuts, Static(normalize))


def _next_value(carry: tuple[()], obs: Any, state: Any, frames: MaybeFrames) -> tuple[Any, Tensor]:
    return carry, state.critic(encoders.perceived(state, flat_observations(obs, frames)))


def _last_value(state: Any, rollout: Transition, frames: MaybeFrames) -> tuple[Tensor, Tensor]:
    """`[E]`, and whether an earlier step was truncated."""
    _, value = _next_value((), take(rollout.next_obs, -1), state, frames)
    return value, rollout.truncated[:-1].any()


def _rows(
    state: Any, rollout: Transition, last: Tensor, at_cuts: Tensor, normalize: Static[bool]
) -> tuple[Rows, Tensor, Metrics]:
    value = rollout.extras["value"]
    following = torch.where(rollout.truncated[:-1], at_cuts[:-1], value[1:])
    rows, metrics = rows_with_values(
        rollout._replace(reward=scaled_reward(state.experience, rollout.reward)),
        value,
        torch.cat([following, last[None]]),
        state.settings,
        normalize.value,
    )
    return rows, torch.ones_like(state.settings["lr"], dtype=torch.bool), metrics
