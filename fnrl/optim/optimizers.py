"""Optimisers as pure init and update pairs over a dict of weights, and the ones that have names."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fnrl.core.gradients import safe_sqrt
from fnrl.core.settings import Rule
from fnrl.core.tree import tree_map
from fnrl.nets.net import Weights
from fnrl.optim.adam import adam_init, adam_update

UPDATE_INPUTS = ("params", "grads", "state", "lr")


@dataclass(frozen=True)
class Optimizer:
    """`state = init(params)`, and `params, state = update(params, grads, state, lr)`.

    `update` may ask for settings as a loss does. `weight_decay` holds unless that setting is set.
    """

    init: Callable[..., Any]
    update: Callable[..., Any]
    weight_decay: float = 0.0


def _zeros(params: Weights) -> Weights:
    return tree_map(torch.zeros_like, params)


def rmsprop_update(
    params: Weights,
    grads: Weights,
    state: Weights,
    lr: Tensor,
    *,
    rmsprop_alpha: Any = 0.99,
    rmsprop_eps: Any = 1e-8,
) -> tuple[Weights, Weights]:
    """`v = alpha v + (1 - alpha) g^2`, `params -= lr g / (sqrt(v) + eps)` (Hinton 2012)."""
    state = tree_map(lambda v, g: rmsprop_alpha * v + (1 - rmsprop_alpha) * g * g, state, grads)
    moved = tree_map(
        lambda p, g, v: p - lr * g / (safe_sqrt(v) + rmsprop_eps), params, grads, state
    )
    return moved, state


def sgd_update(
    params: Weights, grads: Weights, state: Weights, lr: Tensor, *, momentum: Any = 0.0
) -> tuple[Weights, Weights]:
    """`b = momentum b + g`, `params -= lr b`."""
    state = tree_map(lambda b, g: momentum * b + g, state, grads)
    return tree_map(lambda p, b: p - lr * b, params, state), state


OPTIMIZERS = {
    "adam": Optimizer(adam_init, adam_update),
    "adamw": Optimizer(adam_init, adam_update, weight_decay=0.01),
    "rmsprop": Optimizer(_zeros, rmsprop_update),
    "sgd": Optimizer(_zeros, sgd_update),
}
DEFAULT = Optimizer(adam_init, adam_update)  # equal to "adam", but shows that none was chosen


def _pair(value: Any) -> tuple[Any, ...]:
    if hasattr(value, "init") and hasattr(value, "update"):
        return value.init, value.update
    return (*value,) if isinstance(value, tuple | list) else ()


def _accepts(value: Any) -> bool:
    if isinstance(value, str):
        return value.lower() in OPTIMIZERS
    return len(_pair(value)) == 2 and all(map(callable, _pair(value)))


def _kept(value: Any) -> str | Optimizer:
    if isinstance(value, str):
        return value.lower()
    return value if isinstance(value, Optimizer) else Optimizer(*_pair(value))


def as_optimizer(value: Any) -> Optimizer:
    """From a name, a pair, or an object with `init` and `update`."""
    kept = RULE.check("optimizer", value)
    return OPTIMIZERS[kept] if isinstance(kept, str) else kept


RULE = Rule(
    f"one of {', '.join(OPTIMIZERS)}, or a pair of pure functions (init, update)",
    _accepts,
    _kept,
    loss_inputs=UPDATE_INPUTS,
    function=lambda value: as_optimizer(value).update,
)
