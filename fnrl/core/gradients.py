"""What is constant in a loss, and yet differentiable for a gradient of the whole update."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from fnrl.core.torch_private import outside_transform, transform_level

_loss_level: ContextVar[int | None] = ContextVar("loss_level", default=None)


def in_loss() -> AbstractContextManager[None]:
    """The innermost `torch.func` transform is the gradient of a loss."""
    return _losses_at(transform_level())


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
