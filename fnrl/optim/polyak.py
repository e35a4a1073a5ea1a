"""Target networks."""

from typing import TypeVar

import torch
from torch import Tensor

from fnrl.core.tree import tree_map

Params = TypeVar("Params")


def polyak(target: Params, online: Params, tau: Tensor | float) -> Params:
    """`(1 - tau) target + tau online`. A `tau` of 1 copies exactly, and 0 changes nothing.

    Integers and booleans have no average, so any `tau` above 0 copies them.
    """
    keep = 1 - tau

    def move(old: Tensor, new: Tensor) -> Tensor:
        if old.is_floating_point() or old.is_complex():
            return keep * old + tau * new
        return torch.where(torch.as_tensor(tau) > 0, new, old)

    return tree_map(move, target, online)


def periodic(tau: Tensor, updates: Tensor, interval: int) -> Tensor:
    """`tau` on updates 0, `interval`, 2 `interval` and so on, and 0 on the others."""
    return tau if interval == 1 else tau * (updates % interval == 0)
