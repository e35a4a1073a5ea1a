"""Draws from the gamma law, and so from Dirichlet, Beta, Chi2 and StudentT."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fnrl.core import random
from fnrl.core.ordinary.draws import draws, next_key
from fnrl.core.ordinary.forms import replaces
from fnrl.core.torch_private import DIRICHLET, DIRICHLET_SLOPE, GAMMA, GAMMA_SLOPE

TRIES = 8  # each fails less than 5% of the time, so all of them less than 4e-11


def _log_gamma_draw(shape: Tensor) -> Tensor:
    """By Marsaglia and Tsang (2000). Below 1, a draw for `shape + 1` is scaled by `u^(1/shape)`."""
    key, size = next_key(), (TRIES, *shape.shape)
    normal = random.normal(random.fold_in(key, "normal"), size).to(shape.dtype)
    log_u = random.uniform(key, (TRIES + 1, *shape.shape)).to(shape.dtype).log()
    d = shape + (shape < 1) - 1 / 3
    v = (1 + normal / (9 * d).sqrt()) ** 3
    accepted = log_u[1:] < normal**2 / 2 + d * (1 - v + v.log())  # never if v is negative
    first = accepted & (accepted.cumsum(0) == 1)
    return d.log() + v.where(first, 1).log().sum(0) + (log_u[0] / shape).where(shape < 1, 0)


@draws(GAMMA)
def _gamma(shape: Tensor) -> Tensor:
    """Its gradient is torch's own (Figurnov et al. 2018)."""
    fixed = shape.detach()
    drawn = _log_gamma_draw(fixed).exp().clamp(min=torch.finfo(shape.dtype).tiny)
    return drawn + (shape - fixed) * _Elementwise.apply(GAMMA_SLOPE, fixed, drawn)


@draws(DIRICHLET)
def _dirichlet(concentration: Tensor) -> Tensor:
    limits = torch.finfo(concentration.dtype)
    return _log_gamma_draw(concentration).softmax(-1).clamp(limits.tiny, 1 - limits.eps / 2)


@replaces(DIRICHLET_SLOPE)
def _dirichlet_slope(*tensors: Tensor) -> Tensor:
    return _Elementwise.apply(DIRICHLET_SLOPE, *(x.detach() for x in tensors))


class _Elementwise(torch.autograd.Function):
    """Gives a function of tensors of one shape the rule for `vmap` that it lacks."""

    @staticmethod
    def forward(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        return function(*tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.mark_non_differentiable(output)

    @staticmethod
    def vmap(_: Any, in_dims: Any, function: Callable[..., Tensor], *tensors: Tensor) -> Any:
        pairs = zip(tensors, in_dims[1:], strict=True)
        moved = (x if dim is None else x.movedim(dim, 0) for x, dim in pairs)
        return _Elementwise.apply(function, *torch.broadcast_tensors(*moved)), 0
