"""How a multi-stage environment's observations and actions divide among its stages."""

from dataclasses import dataclass
from typing import Any

import torch
from gymnasium import Space, spaces
from torch import Tensor

from fnrl.core.errors import FnrlError
from fnrl.core.spaces import describe_actions, observation_size, observation_spans, one_line
from fnrl.core.tree import node

MAX_STAGES = 32


@node("offset", "kinds", "parts")
@dataclass(frozen=True)
class Stages:
    """A pytree with no leaves.

    Attributes:
        offset: where the one-hot stage starts in the flat observation.
        kinds: `"ddpg"` or `"dqn"` for each stage.
        parts: for a Dict of actions, the key that each stage fills; otherwise None.
    """

    offset: int
    kinds: tuple[str, ...]
    parts: tuple[str, ...] | None

    @classmethod
    def of(
        cls, observation_space: Space, action_space: Space, kinds: tuple[str, ...] | None
    ) -> "Stages":
        offset, number = _find_stage(observation_space)
        offered = _kinds_offered(action_space)
        if kinds is None and len(offered) > 1:
            raise FnrlError(
                "the actions are a Dict of a Box and a Discrete; say which each stage takes "
                f"by giving kinds {number} entries, each 'ddpg' or 'dqn'"
            )
        kinds = kinds or (*offered,) * number
        if len(kinds) != number:
            raise FnrlError(
                f"kinds has {len(kinds)} entries but the environment has {number} stages; "
                "give one for each stage"
            )
        if set(kinds) != set(offered):
            raise FnrlError(
                f"kinds {list(kinds)} do not suit the actions {one_line(action_space)}; 'ddpg' "
                "needs a Box, 'dqn' a Discrete, and a mix of them a Dict with one of each"
            )
        is_dict = isinstance(action_space, spaces.Dict)
        return cls(offset, kinds, tuple(offered[kind] for kind in kinds) if is_dict else None)

    def is_in(self, stage: int, obs: Tensor) -> Tensor:
        """`[...]`: whether each of the raw observations `[..., features]` reports `stage`."""
        return obs[..., self.offset + stage] > 0.5

    def without_stage(self, obs: Tensor) -> Tensor:
        """What a unit sees."""
        return torch.cat([obs[..., : self.offset], obs[..., self.offset + len(self.kinds) :]], -1)

    def part(self, stage: int, whole: Any) -> Any:
        """The stage's own part of an action, or of the action space."""
        return whole if self.parts is None else whole[self.parts[stage]]

    def join(self, obs: Tensor, actions: list[Tensor]) -> Any:
        """From every unit's action, that of the current stage. A part not in use is zero."""
        chosen: dict[str | None, Tensor] = {}
        for stage, action in enumerate(actions):
            name, active = None if self.parts is None else self.parts[stage], self.is_in(stage, obs)
            active = active[..., None] if action.is_floating_point() else active
            chosen[name] = torch.where(active, action, chosen.get(name, 0))
        return chosen[None] if self.parts is None else chosen


def _find_stage(space: Space) -> tuple[int, int]:
    """The offset of the one-hot stage in the flat observation, and the number of stages."""
    for path, leaf, span in observation_spans(space):
        if path == ("stage",) and isinstance(leaf, spaces.Discrete):
            if leaf.n > MAX_STAGES:
                raise FnrlError(f"MultiStage takes up to {MAX_STAGES} stages; got {leaf.n}")
            if leaf.n == observation_size(space):
                raise FnrlError("the observation holds only the stage; add the state beside it")
            return span.start, int(leaf.n)
    raise FnrlError(
        "MultiStage needs an observation space Dict(stage=Discrete(K), ...), but the environment "
        f"has {one_line(space)}; add the stage with a wrapper"
    )


def _kinds_offered(space: Space) -> dict[str, str]:
    """The kinds of unit that can act in `space`, each with its key if the space is a Dict."""
    parts = space.spaces if isinstance(space, spaces.Dict) else {"": space}
    offered = {
        "dqn" if describe_actions(part).discrete else "ddpg": name for name, part in parts.items()
    }
    if len(offered) < len(parts):
        raise FnrlError(
            f"a Dict of actions may hold one Box and one Discrete, but it is {one_line(space)}; "
            "merge the parts of one kind"
        )
    return offered
