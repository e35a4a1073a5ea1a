"""Adam (Kingma and Ba 2015), as a pure init and update pair."""

import math
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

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
    params: Params, grads: Params, state: AdamState, lr: Tensor | float
) -> tuple[Params, AdamState]:
    """One step down `grads`, the `t`-th.

    m = b1 m + (1 - b1) g,    v = b2 v + (1 - b2) g^2
    params -= lr (m / (1 - b1^t)) / (sqrt(v / (1 - b2^t)) + 1e-8)
    """
    tensors, structure = flatten(params)
    gradients = leaves(grads)
    steps = state.steps + 1
    t = steps.to(tensors[0].dtype)
    # Both corrections are folded into two scalars, which leaves one division for each entry.
    root = (-torch.expm1(t * math.log(BETA2))).sqrt()
    size, floor = lr * root / -torch.expm1(t * math.log(BETA1)), EPSILON * root
    first = tuple(BETA1 * m + (1 - BETA1) * g for m, g in zip(state.first, gradients, strict=True))
    second = tuple(
        BETA2 * v + (1 - BETA2) * g * g for v, g in zip(state.second, gradients, strict=True)
    )
    moved = [
        p - size * m / (v.sqrt() + floor) for p, m, v in zip(tensors, first, second, strict=True)
    ]
    return structure.unflatten(moved), AdamState(steps, first, second)  # type: ignore[return-value]
