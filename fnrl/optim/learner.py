"""Parameters together with their optimiser, and the gradient that moves them."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from fnrl.core import random
from fnrl.core.tree import flatten, tree_map
from fnrl.nets.modes import training
from fnrl.nets.module import moded_layer
from fnrl.nets.net import Net
from fnrl.optim.adam import adam_init, adam_update
from fnrl.optim.clipping import clip_by_norm
from fnrl.optim.equipped import Equipped
from fnrl.optim.optimizers import as_optimizer

Params = TypeVar("Params")
Aux = TypeVar("Aux")


def gradient(
    loss: Callable[[Params], tuple[Tensor, Aux]], params: Params, key: Tensor | None = None
) -> tuple[Params, Tensor, Aux]:
    """For `value, aux = loss(params)`: the gradient of `value`, then `value` and `aux`.

    The networks in `params` run in training mode, with their random layers drawing from `key`.
    In a buffer's place the gradient has its old value less its new one, for `Learner.step`.
    """
    tensors, structure = flatten(params)

    def on_leaves(flat: list[Tensor]) -> tuple[Tensor, tuple[Aux, dict[int, Tensor]]]:
        with training(flat, key) as mode:
            value, aux = loss(structure.unflatten(flat))  # type: ignore[arg-type]
        return value, (aux, {i: x - mode.moved[x] for i, x in enumerate(flat) if x in mode.moved})

    grads, (value, (aux, moves)) = torch.func.grad_and_value(on_leaves, has_aux=True)(tensors)
    return structure.unflatten([moves.get(i, g) for i, g in enumerate(grads)]), value, aux  # type: ignore[return-value]


class Learner(NamedTuple):
    """Any pytree of parameters, with its optimiser's state, in which `steps` counts the steps."""

    params: Any
    adam: Any  # an `AdamState`, or an `Equipped`

    @classmethod
    def of(cls, params: Any, optimizer: Any = None) -> "Learner":
        """`optimizer` is a name, or a pure init and update pair. None is Adam."""
        if optimizer is None and not moded_layer(params):
            return cls(params, adam_init(params))
        return cls(params, Equipped.start(params, as_optimizer(optimizer), {}))

    def __call__(self, *inputs: Tensor) -> Any:
        """Apply the network that `params` is."""
        return self.params(*inputs)

    @property
    def key(self) -> Any:
        """For `gradient`: new at each step, if a built-in algorithm has random parts; or None."""
        stream = getattr(self.adam, "stream", ())
        return random.fold_in(stream, 0) if isinstance(stream, Tensor) else None

    def step(
        self, grads: Any, lr: Tensor | float, max_grad_norm: Tensor | float | None = None
    ) -> tuple["Learner", Tensor]:
        """The learner after one clipped step, and the gradient's norm before clipping."""
        if isinstance(self.adam, Equipped):
            params, state, norm = self.adam.step(self.params, grads, lr, max_grad_norm)
            return Learner(params, state), norm
        grads, norm = clip_by_norm(grads, max_grad_norm)
        return Learner(*adam_update(self.params, grads, self.adam, lr)), norm

    def reset(self, key: Tensor) -> "Learner":
        """With its network drawn anew from `key`, and an optimiser that has taken no step."""
        return restarted(self, Net.init(self.params.architecture, key))


def restarted(learner: Learner, params: Any) -> Learner:
    """Other `params`, with the same kind of optimiser in its first state."""
    is_equipped = isinstance(learner.adam, Equipped)
    return Learner(params, learner.adam.restarted(params) if is_equipped else adam_init(params))


def map_learners(function: Callable[..., Any], tree: Params, *others: Any) -> Params:
    """`tree_map` over the learners in `tree`. Its other leaves stay."""

    def each(part: Any, *beside: Any) -> Any:
        return function(part, *beside) if isinstance(part, Learner) else part

    return tree_map(each, tree, *others, is_leaf=lambda part: isinstance(part, Learner))
