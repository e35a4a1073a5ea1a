"""Adam (Kingma and Ba 2015), as a pure init and update pair."""

import math
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from fnrl.core.gradients import safe_sqrt
from fnrl.core.tree import flatten, leaves

Params = TypeVar("Params")
BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8


class AdamState(NamedTuple):
    """The steps taken, and two running moments for each leaf of the parameters."""

    steps: Tensor
    first: tuple[Tensor, ...]
    second: tuple[Tensor, ...]


def adam_init(params: Any) -> AdamState:
    tensors = leaves(params)
    return AdamState(
        steps=tensors[0].new_zeros((), dtype=torch.int64),
        first=tuple(map(torch.zeros_like, tensors)),
        second=tuple(map(torch.zeros_like, tensors)),
    )


def adam_update(
    params: Params,
    grads: Params,
    state: AdamState,
    lr: Tensor | float,
    *,
    adam_beta1: Tensor | float = BETA1,
    adam_beta2: Tensor | float = BETA2,
    adam_eps: Tensor | float = EPSILON,
) -> tuple[Params, AdamState]:
    """One step down `grads`, the `t`-th.

    m = b1 m + (1 - b1) g,    v = b2 v + (1 - b2) g^2
    params -= lr (m / (1 - b1^t)) / (sqrt(v / (1 - b2^t)) + eps)
    """
    tensors, structure = flatten(params)
    gradients = leaves(grads)
    steps = state.steps + 1
    t = steps.to(tensors[0].dtype)
    # Both corrections are folded into two scalars, which leaves one division for each entry.
    b1, b2 = adam_beta1, adam_beta2
    root = _correction(b2, t).sqrt()
    size, floor = lr * root / _correction(b1, t), adam_eps * root
    first = tuple(b1 * m + (1 - b1) * g for m, g in zip(state.first, gradients, strict=True))
    second = tuple(b2 * v + (1 - b2) * g * g for v, g in zip(state.second, gradients, strict=True))
    moved = [
        p - size * m / (safe_sqrt(v) + floor)
        for p, m, v in zip(tensors, first, second, strict=True)
    ]
    return structure.unflatten(moved), AdamState(steps, first, second)  # type: ignore[return-value]


def _correction(beta: Tensor | float, t: Tensor) -> Tensor:
    """`1 - beta^t`."""
    return -torch.expm1(t * (beta.log() if isinstance(beta, Tensor) else math.log(beta)))
