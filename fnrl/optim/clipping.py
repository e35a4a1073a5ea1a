"""Gradient norms and clipping."""

from typing import Any, TypeVar

import torch
from torch import Tensor

from fnrl.core.gradients import safe_sqrt
from fnrl.core.tree import leaves, tree_map

Grads = TypeVar("Grads")


def squared_norm(tree: Any) -> Tensor:
    """The sum of squares of every entry in the tree."""
    return torch.stack([(leaf * leaf).sum() for leaf in leaves(tree)]).sum()


def clip_by_norm(grads: Grads, max_norm: Tensor | float | None) -> tuple[Grads, Tensor]:
    """`g * min(1, max_norm / (|g| + 1e-6))`, and `|g|` before clipping. None does not clip."""
    norm = safe_sqrt(squared_norm(grads))
    if max_norm is None:
        return grads, norm
    scale = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    return tree_map(lambda g: g * scale, grads), norm
