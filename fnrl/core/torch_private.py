"""Every use of a private torch name, so that an upgrade has one place to check."""

from collections.abc import Callable
from typing import Any

from torch.utils import _pytree


def register_torch_node(cls: type, split: Callable[..., Any], join: Callable[..., Any]) -> None:
    """Let `torch.func` transforms see through `cls`."""
    _pytree.register_pytree_node(cls, split, join)
