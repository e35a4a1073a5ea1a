"""Shape checks for kernels. Silent broadcasting of `[B]` against `[B, 1]` is the enemy."""

from torch import Tensor

from fnrl.core.errors import FnrlError


def same_shape(**tensors: Tensor) -> None:
    if len({tensor.shape for tensor in tensors.values()}) > 1:
        shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in tensors.items())
        raise FnrlError(f"these must have one shape: {shapes}")
