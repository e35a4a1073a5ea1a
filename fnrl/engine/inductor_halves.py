"""For a GPU, gives a product of two `rounded` operands to its bfloat16 units."""

from typing import Any

import torch
from torch import Tensor, fx

from fnrl.engine.precision import rounded

aten = torch.ops.aten


def use_bfloat16_units(graph: fx.GraphModule) -> None:
    """Each rounding becomes a cast, which Inductor fuses into the kernel that makes the operand."""
    forms = {
        aten.bmm.default: product,
        aten.convolution.default: convolution,
        aten.convolution_backward.default: convolution_gradients,
    }
    node: Any
    for node in graph.graph.find_nodes(op="call_function", target=rounded):
        node.target = narrowed
        for user in node.users:
            user.target = forms.get(user.target, user.target)
    graph.recompile()


def narrowed(x: Tensor) -> Tensor:
    return x.bfloat16()


def product(a: Tensor, b: Tensor) -> Tensor:
    return aten.bmm.dtype(a, b, torch.float32)


def convolution(*args: Any) -> Tensor:
    """cuDNN sums in float32, but gives the result in the operands' type."""
    return aten.convolution(*args).float()


def convolution_gradients(*args: Any) -> list[Tensor | None]:
    return [x if x is None else x.float() for x in aten.convolution_backward(*args)]
