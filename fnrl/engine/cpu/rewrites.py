"""Operators that torch does not decompose, written in terms of those that the compiler has."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fnrl.core.torch_private import without_dispatch_modes

Rewrite = Callable[..., Any]
REWRITES: dict[str, Rewrite] = {}
"""By operator name. Each takes every argument of the schema in order."""


def rewrites(name: str) -> Callable[[Rewrite], Rewrite]:
    return lambda rewrite: REWRITES.setdefault(name, rewrite)


@rewrites("roll")
def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int]) -> Tensor:
    if not dims:
        return _roll(x.flatten(), shifts, [0]).view(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        head, tail = x.tensor_split([-shift % (x.shape[dim] or 1)], dim)
        x = torch.cat([tail, head], dim)
    return x


@rewrites("searchsorted")
def _search(
    edges: Tensor, x: Tensor | float, int32: bool, right: bool, side: str | None, sorter: Any
) -> Tensor:
    """Bisection, so the cost grows with the logarithm of the number of edges."""
    x, size, right = torch.as_tensor(x), edges.shape[-1], right or side == "right"
    edges = edges if sorter is None else edges.gather(-1, sorter)
    low = x.new_zeros(x.shape, dtype=torch.int64)
    high = low + size
    for _ in range(size.bit_length()):
        middle = (low + high) >> 1
        place = middle.clamp(max=size - 1)
        edge = edges.gather(-1, place.reshape(*edges.shape[:-1], -1)).view(x.shape)
        beyond = ~(edge > x if right else edge >= x) & (low < high)
        low, high = torch.where(beyond, middle + 1, low), torch.where(beyond, high, middle)
    return low.int() if int32 else low


@rewrites("bucketize")
def _bucketize(x: Tensor | float, edges: Tensor, int32: bool, right: bool) -> Tensor:
    return _search(edges, x, int32, right, None, None)


def _ranked(x: Tensor, dim: int, keep: bool, rank: Callable[[Tensor], Tensor]) -> Any:
    """The value and index at one place in each sorted row, from the count of its numbers."""
    rows = torch.atleast_1d(x)
    values, order = rows.sort(dim=dim, stable=True)
    place = rank((~rows.isnan()).sum(dim, keepdim=True))
    found = values.gather(dim, place), order.gather(dim, place)
    return tuple(part if keep and x.ndim else part.squeeze(dim) for part in found)


@rewrites("kthvalue")
def _kth_value(x: Tensor, k: int, dim: int, keep: bool) -> Any:
    return _ranked(x, dim, keep, lambda numbers: torch.full_like(numbers, k - 1))


@rewrites("median")
def _median(x: Tensor, dim: int | None = None, keep: bool = False) -> Any:
    """The lower of the two middle values, or the first NaN, which sorts after the numbers."""
    if dim is None:
        return _median(x.flatten(), 0)[0] if x.numel() else x.new_full((), math.nan)
    size = x.shape[dim] if x.ndim else 1
    return _ranked(x, dim, keep, lambda numbers: numbers.where(numbers < size, (size - 1) // 2))


@rewrites("_cdist_forward")
def _distances(a: Tensor, b: Tensor, p: float, _mode: int | None) -> Tensor:
    return torch.linalg.vector_norm(a[..., None, :] - b[..., None, :, :], p, -1).contiguous()


@rewrites("_cdist_backward")
def _distances_backward(grad: Tensor, a: Tensor, b: Tensor, p: float, found: Tensor) -> Tensor:
    gap, distance = a[..., None, :] - b[..., None, :, :], found[..., None]
    if p == math.inf:
        slope = gap.sign() * (gap.abs() == distance)
    else:
        slope = gap.sign() * (gap.abs() / distance) ** (p - 1) * (p != 0)
    return (grad[..., None] * slope.where(gap != 0, 0.0)).sum(-2).contiguous()


@rewrites("triangular_solve")
def _triangular_solve(b: Tensor, a: Tensor, upper: bool, transpose: bool, unit: bool) -> Any:
    matrix = a.mT if transpose else a
    x = torch.linalg.solve_triangular(matrix, b, upper=upper != transpose, unitriangular=unit)
    return x, a.expand(*x.shape[:-2], -1, -1).clone()


@rewrites("cholesky_solve")
def _cholesky_solve(b: Tensor, factor: Tensor, upper: bool) -> Tensor:
    lower = factor.mT if upper else factor
    half = torch.linalg.solve_triangular(lower, b, upper=False)
    return torch.linalg.solve_triangular(lower.mT, half, upper=True)


def _resize_backward(
    resize: Any, grad: Tensor, sizes: Sequence[int], shape: Sequence[int], *options: Any
) -> Tensor:
    """Resizing is a matrix along each axis, which shows when it resizes an identity."""
    axes = len(sizes)
    for axis, (old, new) in enumerate(zip(shape[2:], sizes, strict=True)):
        with without_dispatch_modes():
            along = [-1 if each == axis else 1 for each in range(axes)]
            identity = torch.eye(old, dtype=grad.dtype).view(1, old, *along)
            scales = [x if each == axis else None for each, x in enumerate(options[-axes:])]
            wanted = [new if each == axis else 1 for each in range(axes)]
            matrix = resize(identity, wanted, *options[:-axes], *scales).reshape(old, new)
        grad = (grad.movedim(2 + axis, -1) @ matrix.T).movedim(-1, 2 + axis)
    return grad.contiguous()


for _name in (
    *(f"upsample_nearest{axes}d" for axes in (1, 2, 3)),
    *(f"_upsample_nearest_exact{axes}d" for axes in (1, 2, 3)),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d"),
):
    rewrites(f"{_name}_backward")(partial(_resize_backward, getattr(torch.ops.aten, _name).default))
