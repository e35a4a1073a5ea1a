"""Target networks."""

from typing import TypeVar

from torch import Tensor

from fnrl.core.tree import tree_map

Params = TypeVar("Params")


def polyak(target: Params, online: Params, tau: Tensor | float) -> Params:
    """`(1 - tau) target + tau online`. A `tau` of 1 copies exactly, and 0 changes nothing."""
    keep = 1 - tau
    return tree_map(lambda old, new: keep * old + tau * new, target, online)


def periodic(tau: Tensor, updates: Tensor, interval: int) -> Tensor:
    """`tau` on updates 0, `interval`, 2 `interval` and so on, and 0 on the others."""
    return tau if interval == 1 else tau * (updates % interval == 0)
