"""Parameters together with their optimiser, and the gradient that moves them."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from fnrl.core.tree import flatten
from fnrl.optim.adam import AdamState, adam_init, adam_update
from fnrl.optim.clipping import clip_by_norm

Params = TypeVar("Params")
Aux = TypeVar("Aux")


def gradient(
    loss: Callable[[Params], tuple[Tensor, Aux]], params: Params
) -> tuple[Params, Tensor, Aux]:
    """For `value, aux = loss(params)`: the gradient of `value`, then `value` and `aux`."""
    tensors, structure = flatten(params)
    grads, (value, aux) = torch.func.grad_and_value(
        lambda flat: loss(structure.unflatten(flat)),  # type: ignore[arg-type]
        has_aux=True,
    )(tensors)
    return structure.unflatten(grads), value, aux  # type: ignore[return-value]


class Learner(NamedTuple):
    """Any pytree of parameters, with its Adam state."""

    params: Any
    adam: AdamState

    @classmethod
    def of(cls, params: Any) -> "Learner":
        return cls(params, adam_init(params))

    def __call__(self, *inputs: Tensor) -> Any:
        """Apply the network that `params` is."""
        return self.params(*inputs)

    def step(
        self, grads: Any, lr: Tensor | float, max_grad_norm: Tensor | float | None = None
    ) -> tuple["Learner", Tensor]:
        """The learner after one clipped Adam step, and the gradient's norm before clipping."""
        grads, norm = clip_by_norm(grads, max_grad_norm)
        return Learner(*adam_update(self.params, grads, self.adam, lr)), norm
