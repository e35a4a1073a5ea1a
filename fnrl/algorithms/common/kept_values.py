"""PPO's rollout with an encoder or memory. Each image is encoded once, and is a frame until used.

`act` keeps each value. The next value is then the following step's, and only the last step and
truncated ones have their next observation encoded.
"""

from typing import Any

import torch
from torch import Tensor

from fnrl.algorithms.common.memory import NEXT
from fnrl.algorithms.learning import Past, features
from fnrl.algorithms.state import Absent, WithCritic
from fnrl.core.call import Call
from fnrl.core.tree import take
from fnrl.data.frames import Frames, flat_observations
from fnrl.data.transition import Transition

FRAMES = "frames"  # the key of a rollout's extras that holds them, if its images are frames


def split_frames(rollout: Transition) -> tuple[Transition, Any]:
    extras = dict(rollout.extras)
    frames = extras.pop(FRAMES, ())
    return rollout._replace(extras=extras), frames


def next_values(
    call: Call, state: WithCritic, rollout: Transition, frames: Frames | Absent
) -> Tensor:
    """`[T, E]`: the value of each step's next observation."""
    last, is_cut = call(_last_value, state, rollout, frames)
    _, at_cuts = call.scan(_next_value, (), _after(rollout), state, frames, where=is_cut)
    return call(_joined, rollout, last, at_cuts)


def _after(rollout: Transition) -> tuple[Any, Any]:
    """Each step's next observation, with the critic's memory of the episode that it belongs to."""
    return rollout.next_obs, rollout.extras.get(NEXT, ())


def _next_value(
    carry: Absent, after: Any, state: WithCritic, frames: Frames | Absent
) -> tuple[Absent, Tensor]:
    obs = state.experience.normalize_obs(flat_observations(after[0], frames))
    return carry, state.critic(features(state, obs, Past(critic=after[1])).critic)


def _last_value(
    state: WithCritic, rollout: Transition, frames: Frames | Absent
) -> tuple[Tensor, Tensor]:
    """`[E]`, and whether an earlier step was truncated."""
    _, value = _next_value((), take(_after(rollout), -1), state, frames)
    return value, rollout.truncated[:-1].any()


def _joined(rollout: Transition, last: Tensor, at_cuts: Tensor) -> Tensor:
    following = torch.where(rollout.truncated[:-1], at_cuts[:-1], rollout.extras["value"][1:])
    return torch.cat([following, last[None]])
