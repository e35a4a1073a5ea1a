"""Functions that `vmap` would run for one member at a time, or that read a tensor's value."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fnrl.core.checks import require
from fnrl.core.errors import FnrlError
from fnrl.core.ordinary.forms import Form, replaces
from fnrl.core.torch_private import vmap_positions
from fnrl.core.user_code import user_line

_REDUCTIONS: dict[str, Form] = {"mean": torch.mean, "sum": torch.sum, "none": torch.clone}


@replaces(functional.bilinear)
def _bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    out = torch.einsum("...i,oij,...j->...o", input1, weight, input2)
    return out if bias is None else out + bias


@replaces(torch.masked_fill, Tensor.masked_fill)
def _masked_fill(input: Tensor, mask: Tensor, value: Any) -> Tensor:
    is_scalar_tensor = isinstance(value, Tensor) and not value.ndim
    return value.to(input.dtype).where(mask, input) if is_scalar_tensor else NotImplemented


@replaces(Tensor.masked_fill_)
def _masked_fill_in_place(input: Tensor, mask: Tensor, value: Any) -> Tensor:
    filled = _masked_fill(input, mask, value)
    return filled if filled is NotImplemented else input.copy_(filled)


def _compared(equal: bool, input: Tensor, other: Any) -> Tensor:
    """Inductor fails on `mask == True` if the mask is made from positions, as by `arange`."""
    if input.dtype != torch.bool:
        return NotImplemented
    if isinstance(other, Tensor) and other.dtype == torch.bool:
        return ~(input ^ other) if equal else input ^ other
    if isinstance(other, int | float) and other in (0, 1):
        return input.clone() if other == equal else ~input
    return NotImplemented


replaces(torch.eq, Tensor.eq, Tensor.__eq__)(partial(_compared, True))
replaces(torch.ne, Tensor.ne, Tensor.__ne__)(partial(_compared, False))


@replaces(torch.take, Tensor.take)
def _take(input: Tensor, index: Tensor) -> Tensor:
    return input.flatten()[index.flatten()].view(index.shape)


@replaces(torch.cov, Tensor.cov)
def _covariance(input: Tensor, *, correction: int = 1, **weights: Any) -> Tensor:
    """Of the rows. Torch's own reads its degrees of freedom from a tensor."""
    if any(x is not None for x in weights.values()) or input.ndim > 2:
        return NotImplemented
    rows = torch.atleast_2d(input)
    centred = rows - rows.sum(1, keepdim=True) / rows.shape[1]
    return (centred @ centred.T / max(rows.shape[1] - correction, 0)).squeeze()


@replaces(torch.corrcoef, Tensor.corrcoef)
def _correlation(input: Tensor) -> Tensor:
    if (covariance := _covariance(input)) is NotImplemented:
        return NotImplemented
    std = covariance.diagonal().sqrt() if covariance.ndim else covariance.sqrt()
    return (covariance / std / (std[:, None] if std.ndim else std)).clamp(-1, 1)


@replaces(torch.bincount, Tensor.bincount)
def _bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    if not minlength:
        raise FnrlError(
            f"{user_line()}bincount's shape would depend on a tensor's values; give minlength"
        )
    fits = (input >= 0) & (input < minlength)
    require(fits, f"bincount is given a value outside 0 to {minlength - 1}; raise its minlength")
    if weights is None:
        weights = torch.ones_like(input, dtype=torch.int64)
    elif weights.dtype != torch.float32:
        weights = weights.double()
    return weights.new_zeros(minlength).scatter_add(0, input.long() * fits, weights)


@replaces(torch.quantile, Tensor.quantile)
def _quantile(
    input: Tensor, q: Any, dim: int | None = None, keepdim: bool = False, **options: Any
) -> Tensor:
    """Linear between the sorted values around place `q (n - 1)`. A row with a NaN gives NaN."""
    if options not in ({}, {"interpolation": "linear"}) or not (input.ndim and input.numel()):
        return NotImplemented
    if isinstance(q, Tensor):
        require((q >= 0) & (q <= 1), "quantile needs a q from 0 to 1", q)
    elif 0 <= q <= 1:
        q = input.new_full((), q)
    else:
        return NotImplemented
    rows = (input.flatten() if dim is None else input.movedim(dim, -1)).sort().values
    last = rows.shape[-1] - 1
    place = (q.reshape(-1) * last).masked_fill(rows.isnan().any(-1, keepdim=True), last)
    below, above = (x.long().clamp(0, last) for x in (place, place.ceil()))
    found = rows.gather(-1, below).lerp(rows.gather(-1, above), place - below).movedim(-1, 0)
    if keepdim and dim is None:
        found = found.reshape(-1, *[1] * input.ndim)
    elif keepdim and dim is not None:
        found = found.unsqueeze(dim % input.ndim + 1)
    return found if q.ndim else found[0]


@replaces(functional.binary_cross_entropy_with_logits)
def _logistic_loss(input: Tensor, target: Tensor, **options: Any) -> Tensor:
    """`-weight (pos_weight t log s(x) + (1 - t) log s(-x))`, for the sigmoid `s`.

    Torch's rule for `vmap` writes in place, which fails under two forward derivatives.
    """
    weight, positive = options.pop("weight", None), options.pop("pos_weight", None)
    reduce = _REDUCTIONS.get(options.pop("reduction", "mean"))
    is_usual = (input.shape, input.dtype) == (target.shape, target.dtype)
    if not (is_usual and reduce) or any(x is not None for x in options.values()):
        return NotImplemented
    ones = target if positive is None else target * positive.expand_as(input)
    loss = -ones * functional.logsigmoid(input) - (1 - target) * functional.logsigmoid(-input)
    return reduce((loss if weight is None else loss * weight.expand_as(input)).to(input.dtype))


def _equally_batched(loss: Form, input: Tensor, target: Tensor, **options: Any) -> Tensor:
    """Under two `vmap`s, torch's rule fails if only one operand varies along the inner."""
    if input.shape != target.shape or len(vmap_positions(input.device)) < 2:
        return NotImplemented
    return loss(input + torch.zeros_like(target), target + torch.zeros_like(input), **options)


for _loss in (functional.huber_loss, functional.mse_loss, functional.smooth_l1_loss):
    replaces(_loss)(partial(_equally_batched, _loss))
