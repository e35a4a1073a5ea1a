"""The policies that act in the trial which an environment gets before it is trained on."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from gymnasium import Space
from torch import Tensor

from fnrl.core import random
from fnrl.core.masks import MaskSpan
from fnrl.core.spaces import Structured, describe_any_actions
from fnrl.envs.codecs import constant_action, random_action


class TrialPolicy(NamedTuple):
    """`act` gives actions of `space` for `obs` `[..., features]`, with `mask` in them; or None.

    If it `is_free`, no action is ruled out, so a trial may also take random ones.
    """

    space: Space
    act: Callable[[Tensor], Any]
    mask: MaskSpan | None = None
    is_free: bool = False

    @property
    def adds_mask(self) -> bool:
        """Whether the mask is no part of the user's observation, and must be added to it."""
        return bool(self.mask and self.mask.is_added)


TrialPolicyFactory = Callable[[Space, Space], TrialPolicy]  # of the observation and action spaces


def constant(observation_space: Space, action_space: Space) -> TrialPolicy:
    return TrialPolicy(
        action_space, lambda obs: constant_action(action_space, obs.shape[:-1]), is_free=True
    )


def no_step(observation_space: Space, action_space: Space) -> TrialPolicy:
    return TrialPolicy(action_space, lambda obs: None)


def random_legal(space: Space, mask: MaskSpan | None, obs: Tensor, key: Tensor) -> Any:
    """Uniform actions, among those that any mask in `obs` `[..., features]` allows."""
    if mask is None:
        return random_action(space, obs.shape[:-1], key)
    draws = torch.where(mask.flags(obs) != 0, random.uniform(key, mask.flags(obs).shape), -1.0)
    indices = torch.stack([part.argmax(-1) for part in draws.split([*mask.counts], -1)], -1)
    if not isinstance(actions := describe_any_actions(space), Structured):
        return indices[..., 0]
    reals = random.uniform(random.fold_in(key, "reals"), (*obs.shape[:-1], actions.reals), -1)
    return actions.nested(indices, reals)
