"""Freezing the members that have diverged."""

from typing import Any

import torch
from torch import Tensor

from fnrl.core.tree import leaves
from fnrl.training.loop_state import NEVER


def is_healthy(state: Any) -> Tensor:
    finite = [leaf.flatten().isfinite().all() for leaf in leaves(state) if leaf.is_floating_point()]
    return torch.stack(finite).all()


def freeze(
    health: tuple[Tensor, Tensor], state: Any, steps: Tensor
) -> tuple[tuple[Tensor, Tensor], tuple[()]]:
    """The phase that moves `alive` and `diverged_at`."""
    alive, diverged_at = health[0] & is_healthy(state), health[1]
    return (alive, torch.where(~alive & (diverged_at == NEVER), steps, diverged_at)), ()
