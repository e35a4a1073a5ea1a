"""`precision="bfloat16"`: which products have their operands rounded, for every backend alike.

The rule reads one member's shapes alone, so a run rounds the same values on any machine. A backend
that has bfloat16 instructions uses them for a product of two `rounded` operands.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from fnrl.engine.watcher import Watcher

aten = torch.ops.aten
PRECISIONS = ("float32", "bfloat16")
SHORTEST_SIDE, FEWEST_TERMS = 32, 2**18  # below these, packing costs about what it saves

_precision: ContextVar[str] = ContextVar("precision", default="float32")
current_precision = _precision.get

# An operator of its own, since Inductor drops a cast that another undoes.
_library = torch.library.Library("fnrl", "FRAGMENT")
_library.define("rounded(Tensor x) -> Tensor")
_library.impl(
    "rounded",
    lambda x: x.bfloat16().float() if x.dtype == torch.float32 else x.clone(),
    "CompositeExplicitAutograd",
)
rounded = torch.ops.fnrl.rounded.default


@contextmanager
def phases_in(precision: str) -> Iterator[None]:
    """The phases that a `Call` is given meanwhile have that precision."""
    token = _precision.set(precision)
    try:
        yield
    finally:
        _precision.reset(token)


@contextmanager
def rounding(precision: str) -> Iterator[None]:
    """A backend runs a phase of that precision within this, under `vmap`."""
    with phases_in(precision), ExitStack() as stack:
        if precision == "bfloat16":
            stack.enter_context(_Rounding([]))
        yield


def is_large(*sides: int) -> bool:
    """Whether a product with these rows, columns and depth is rounded."""
    return min(sides) >= SHORTEST_SIDE and math.prod(sides) >= FEWEST_TERMS


class _Rounding(Watcher):
    """It lies beneath autograd, so the products of a gradient are rounded by the same rule."""

    def dispatch(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        count = _rounded_operands(operator, args)
        return operator(*map(rounded, args[:count]), *args[count:], **kwargs)


def _rounded_operands(operator: Any, args: Sequence[Any]) -> int:
    """How many, from the first. Under `vmap`, members are a product's batch or a layer's groups."""
    if operator is aten.bmm.default:
        count, sides = 2, (*args[0].shape[1:], args[1].shape[2])
    elif operator is aten.convolution.default:
        x, w, _, stride, padding, dilation, transposed, _, groups = args
        places = x.shape[2:] if transposed else _places(x, w, stride, padding, dilation)
        count, sides = 2, _sides(w, places, groups)
    elif operator is aten.convolution_backward.default:
        y, x, w, *_, transposed, _, groups, _ = args
        count, sides = 3, _sides(w, (x if transposed else y).shape[2:], groups)
    else:
        return 0
    return count * (args[0].dtype == torch.float32 and is_large(*sides))


def _sides(w: Tensor, places: Sequence[int], groups: int) -> tuple[int, int, int]:
    """Of a convolution, as the product of its unfolded input and its weight.

    The batch counts as `SHORTEST_SIDE` images, since `vmap` may have folded the members into it.
    """
    return SHORTEST_SIDE * math.prod(places), len(w) // groups, math.prod(w.shape[1:])


def _places(x: Tensor, w: Tensor, *settings: Sequence[int]) -> list[int]:
    """The output's size along each spatial axis. One number of a setting serves all axes."""
    stride, padding, dilation = ([*each] * ((x.ndim - 2) // len(each)) for each in settings)
    axes = zip(x.shape[2:], w.shape[2:], stride, padding, dilation, strict=True)
    return [(size + 2 * p - d * (k - 1) - 1) // s + 1 for size, k, s, p, d in axes]
