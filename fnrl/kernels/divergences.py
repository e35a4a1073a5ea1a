"""The dual objective of SMODICE (Ma et al. 2022), and the importance weights that it gives."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fnrl.core.shapes import same_shape


class Divergence(NamedTuple):
    """An f-divergence through its dual. Both functions take residuals `e` `[..., N]`.

    Attributes:
        conjugate: `[...]`, the convex conjugate of the divergence.
        weights: `[..., N]`, the non-negative density ratios that `e` stands for.
    """

    conjugate: Callable[[Tensor], Tensor]
    weights: Callable[[Tensor], Tensor]


def chi_conjugate(residual: Tensor) -> Tensor:
    """`mean(e^2 / 2 + e)`, for the divergence `mean((w - 1)^2 / 2)`."""
    return (0.5 * residual * residual + residual).mean(-1)


def chi_weights(residual: Tensor) -> Tensor:
    """`max(0, 1 + e)`."""
    return (1 + residual).relu()


def kl_conjugate(residual: Tensor) -> Tensor:
    """`logsumexp(e) - log N`, for the divergence `mean(w log w)` with `mean(w) = 1`."""
    return residual.logsumexp(-1) - math.log(residual.shape[-1])


def kl_weights(residual: Tensor) -> Tensor:
    """`N softmax(e)`. It must see all `N` rows at once."""
    return residual.shape[-1] * residual.softmax(-1)


DIVERGENCES = {
    "chi": Divergence(chi_conjugate, chi_weights),
    "kl": Divergence(kl_conjugate, kl_weights),
}


def bellman_residual(
    reward: Tensor, q: Tensor, next_q: Tensor, terminated: Tensor, gamma: Tensor | float
) -> Tensor:
    """`e = R + gamma Q(s', a') - Q(s, a)`, less the middle term where terminated. All are `[N]`.

    Unlike a critic's target, it passes the gradient to both values.
    """
    same_shape(reward=reward, q=q, next_q=next_q, terminated=terminated)
    return reward + gamma * torch.where(terminated, 0.0, next_q) - q


def dual_loss(
    start_q: Tensor, residual: Tensor, gamma: Tensor | float, divergence: Divergence
) -> tuple[Tensor, Tensor]:
    """The loss's two terms: `(1 - gamma) mean Q(s0, a0)` and the conjugate of `residual` `[N]`."""
    return (1 - gamma) * start_q.mean(), divergence.conjugate(residual)
