"""A tree of tensors as one vector, for methods that are written in terms of vectors."""

from typing import Any, TypeVar

import torch
from torch import Tensor

from fnrl.core.tree import flatten, leaves

T = TypeVar("T")


def ravel(tree: Any) -> Tensor:
    """`[P]`: every entry of the tree, in the order of its leaves."""
    return torch.cat([leaf.reshape(-1) for leaf in leaves(tree)])


def unravel(vector: Tensor, like: T) -> T:
    """The inverse of `ravel`, for a tree with the structure and shapes of `like`.

    Its integers and booleans stay as they are.
    """
    tensors, structure = flatten(like)
    parts = vector.split([tensor.numel() for tensor in tensors])
    pairs = zip(parts, tensors, strict=True)
    shaped = [
        part.reshape(x.shape).to(x.dtype) if x.is_floating_point() else x for part, x in pairs
    ]
    return structure.unflatten(shaped)  # type: ignore[return-value]


def dot(a: Tensor, b: Tensor) -> Tensor:
    """The inner product of two vectors. Under `vmap`, this is faster than `torch.dot`."""
    return (a * b).sum()
