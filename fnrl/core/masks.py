"""Where an action mask lies in the flat observation. It has one flag for each choice."""

from typing import NamedTuple

import torch
from gymnasium import spaces
from torch import Tensor

from fnrl.core.errors import FnrlError
from fnrl.core.spaces import (
    choice_counts,
    observation_size,
    observation_spans,
    one_line,
    space_leaves,
)

ENTRY = "action_mask"  # of `info`, or of a Dict observation


class MaskSpan(NamedTuple):
    """`counts` has the choices of each entry of the action.

    A mask that `is_added` was not in the observation, and no network sees it.
    """

    start: int
    counts: tuple[int, ...]
    is_added: bool

    @classmethod
    def of(cls, observation_space: spaces.Space, action_space: spaces.Space) -> "MaskSpan":
        if not (counts := choice_counts(action_space)):
            raise FnrlError(
                f"action_mask=True needs discrete actions, but the environment has "
                f"{one_line(action_space):.200}; drop it"
            )
        parts = [part for part in observation_spans(observation_space) if part[0][:1] == (ENTRY,)]
        if not parts:
            return cls(observation_size(observation_space), counts, is_added=True)
        span = cls(parts[0][2].start, counts, is_added=False)
        are_flags = all(isinstance(leaf, spaces.Box | spaces.MultiBinary) for _, leaf, _ in parts)
        if not are_flags or parts[-1][2].stop != span.stop:
            raise FnrlError(
                f"observation[{ENTRY!r}] must be a Box or MultiBinary with {span.size} flags, one "
                f"for each choice of {one_line(action_space):.200}"
            )
        names = [path[1:] for path, _, _ in parts]
        order = [path for path, _ in space_leaves(action_space) if path in names]
        if len(order) == len(names) and order != names:
            raise FnrlError(f"the parts of observation[{ENTRY!r}] must be in the action's order")
        return span

    @property
    def size(self) -> int:
        return sum(self.counts)

    @property
    def stop(self) -> int:
        return self.start + self.size

    def flags(self, obs: Tensor) -> Tensor:
        """`[..., size]`, where zero rules a choice out."""
        return obs[..., self.start : self.stop]

    def seen(self, obs: Tensor) -> Tensor:
        """What a network may see of `obs` `[..., features]`."""
        if not self.is_added:
            return obs
        before, after = obs[..., : self.start], obs[..., self.stop :]
        return torch.cat([before, after], -1) if after.shape[-1] else before

    def is_empty(self, obs: Tensor) -> Tensor:
        """`[...]`: whether some entry has no legal choice."""
        by_entry = (self.flags(obs) != 0).split([*self.counts], -1)
        return ~torch.stack([legal.any(-1) for legal in by_entry]).all(0)
