"""What is constant in a loss, and yet differentiable for a gradient of the whole update."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from fnrl.core.errors import FnrlError
from fnrl.core.torch_private import outside_transform, transform_level

_loss_level: ContextVar[int | None] = ContextVar("loss_level", default=None)


def in_update() -> AbstractContextManager[None]:
    """The transforms that are running are around a whole update, so none is a loss's gradient."""
    level = transform_level()
    return _losses_at(level and level + 1)


@contextmanager
def _losses_at(level: int | None) -> Iterator[None]:
    token = _loss_level.set(level)
    try:
        yield
    finally:
        _loss_level.reset(token)


def stop_gradient(x: Tensor) -> Tensor:
    """`x.detach()`, but a gradient around the loss's, or of the update, sees through it."""
    loss, running = _loss_level.get(), transform_level()
    if not (loss and running) or running > loss:
        return x.detach()
    return outside_transform(x, loss) if running == loss else x


def safe_sqrt(x: Tensor) -> Tensor:
    """The root of a sum of squares, whose derivative at 0 is 0 and not infinite."""
    return x.clamp(min=torch.finfo(x.dtype).tiny).sqrt()


def divided_where(wanted: Tensor, x: Tensor | float, by: Tensor) -> Tensor:
    """`x / by` where `wanted`, else `x`. A quotient by 0 spoils a gradient even if it is unused."""
    return x / torch.where(wanted, by, 1.0)


def grad_and_aux(
    loss: Callable[..., tuple[Tensor, Any]], *inputs: Tensor
) -> tuple[tuple[Tensor, ...], Any]:
    """For `value, aux = loss(*inputs)`: the gradient of `value` `[]` by each input, and `aux`.

    `torch.func.grad` would import Dynamo for its backward pass, which takes over a second. So that
    pass is taken inside the transform, which is left only a constant to differentiate.
    """

    def with_backward(inputs: tuple[Tensor, ...]) -> tuple[Tensor, Any]:
        with _losses_at(transform_level()):
            value, aux = loss(*inputs)
        if not isinstance(value, Tensor) or value.ndim:
            raise FnrlError("a loss must be a scalar tensor, such as a mean")
        found: Any = [None] * len(inputs)
        if value.requires_grad:
            found = torch.autograd.grad(value, inputs, create_graph=True, allow_unused=True)
        pairs = zip(inputs, found, strict=True)
        grads = (torch.zeros_like(x) if g is None else g for x, g in pairs)
        return value.detach(), ((*grads,), aux)

    return torch.func.grad(with_backward, has_aux=True)(inputs)[1]
