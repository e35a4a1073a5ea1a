"""What is constant in a loss, and yet differentiable for a gradient of the whole update."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from fnrl.core.torch_private import outside_transform, transform_level

_loss_level: ContextVar[int | None] = ContextVar("loss_level", default=None)


@contextmanager
def in_loss() -> Iterator[None]:
    """The innermost `torch.func` transform is the gradient of a loss."""
    token = _loss_level.set(transform_level())
    try:
        yield
    finally:
        _loss_level.reset(token)


def stop_gradient(x: Tensor) -> Tensor:
    """`x.detach()`, except that a gradient around that of the loss still sees through it."""
    level = _loss_level.get()
    return outside_transform(x, level) if level and level == transform_level() else x.detach()


def safe_sqrt(x: Tensor) -> Tensor:
    """The root of a sum of squares, whose derivative at 0 is 0 and not infinite."""
    return x.clamp(min=torch.finfo(x.dtype).tiny).sqrt()
