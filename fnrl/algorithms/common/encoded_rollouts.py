"""PPO's rollout with an encoder or memory. Each image is encoded once, and is a frame until used.

`act` keeps each value. The next value is then the following step's, and only the last step and
truncated ones have their next observation encoded.
"""

from typing import Any

import torch
from torch import Tensor

from fnrl.algorithms.common import encoders, memory
from fnrl.algorithms.common.policy_gradient import Rows, rows_with_values
from fnrl.core.call import Call
from fnrl.core.losses import Metrics
from fnrl.core.tree import Static, take
from fnrl.data.frames import Frames, flat_observations
from fnrl.data.normalizers import scaled_reward
from fnrl.data.transition import Transition

FRAMES = "frames"  # the key of a rollout's extras that holds them, if its images are frames
MaybeFrames = Frames | tuple[()]


def is_needed(state: Any) -> bool:
    return bool(encoders.weights_of(state) or memory.weights_of(state))


def value_to_keep(state: Any, inputs: Tensor) -> Metrics:
    return {"value": state.critic(inputs)} if is_needed(state) else {}


def split_frames(rollout: Transition) -> tuple[Transition, Any]:
    extras = dict(rollout.extras)
    frames = extras.pop(FRAMES, ())
    return rollout._replace(extras=extras), frames


def encoder_inputs(state: Any, obs: Any, frames: MaybeFrames) -> Tensor:
    """For the `obs` of some `Rows`. Those from a plain rollout are normalised already."""
    return (
        state.experience.normalize_obs(flat_observations(obs, frames)) if is_needed(state) else obs
    )


def prepare(
    call: Call, state: Any, rollout: Transition, frames: MaybeFrames, normalize: bool
) -> tuple[Rows, Tensor, Metrics]:
    last, is_cut = call(_last_value, state, rollout, frames)
    _, at_cuts = call.scan(_next_value, (), _after(rollout), state, frames, where=is_cut)
    return call(_rows, state, rollout, last, at_cuts, Static(normalize))


def _after(rollout: Transition) -> tuple[Any, Any]:
    """Each step's next observation, with the critic's memory of the episode that it belongs to."""
    return rollout.next_obs, rollout.extras.get(memory.NEXT, ())


def _next_value(carry: Any, after: Any, state: Any, frames: MaybeFrames) -> tuple[Any, Tensor]:
    features = encoders.perceived(state, flat_observations(after[0], frames))
    return carry, state.critic(memory.recalled(state, "critic", features, after[1])[0])


def _last_value(state: Any, rollout: Transition, frames: MaybeFrames) -> tuple[Tensor, Tensor]:
    """`[E]`, and whether an earlier step was truncated."""
    _, value = _next_value((), take(_after(rollout), -1), state, frames)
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
