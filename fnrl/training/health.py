"""Freezing the members that have diverged."""

from typing import Any

import torch
from torch import Tensor

from fnrl.core.tree import leaves
from fnrl.nets.module import learned_weights
from fnrl.nets.net import named_nets
from fnrl.training.loop_state import NEVER

DIVERGED_WEIGHT = 1e4  # Adam moves a weight by about `lr` a step, so healthy ones stay far below


def is_healthy(state: Any) -> Tensor:
    finite = [leaf.flatten().isfinite().all() for leaf in leaves(state) if leaf.is_floating_point()]
    weights = leaves([learned_weights(net) for net in named_nets(state).values()])
    small = [(weight.flatten().abs() < DIVERGED_WEIGHT).all() for weight in weights]
    return torch.stack(finite + small).all()


def freeze(
    health: tuple[Tensor, Tensor], state: Any, steps: Tensor
) -> tuple[tuple[Tensor, Tensor], tuple[()]]:
    """The phase that moves `alive` and `diverged_at`."""
    alive, diverged_at = health[0] & is_healthy(state), health[1]
    return (alive, torch.where(~alive & (diverged_at == NEVER), steps, diverged_at)), ()
