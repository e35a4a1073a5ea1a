"""Translates the operators that walk along one axis to the routines of `include/rows.h`."""

from typing import Any

import torch

from fnrl.engine.cpu.graph import View, copy
from fnrl.engine.cpu.lower import Op, along, lowers

_ACCUMULATORS = {"cumsum": "Sum", "cumprod": "Product", "logcumsumexp": "LogSumExp"}


def _is_trivial(x: View, dim: int) -> bool:
    return not x.shape or x.shape[dim] < 2 or 0 in x.shape


def _along_rows(op: Op, routine: str, x: View, dim: int, dtype: torch.dtype) -> View:
    dim %= len(x.shape)
    order = [d for d in range(len(x.shape)) if d != dim] + [dim]
    rows = copy(x.permute(order))
    result = op.graph.add("rows", routine, rows.shape, dtype, rows)
    return result.permute([order.index(d) for d in range(len(order))])


def _chosen(op: Op, routine: str, x: View, dim: int) -> tuple[View, View]:
    """The values at the positions that `routine` gives, and those positions."""
    if _is_trivial(x, dim):
        return x, op.graph.constant(0, torch.int64, x.shape)
    positions = _along_rows(op, routine, op.numeric(x, x.dtype), dim, torch.int64)
    return op.graph.gather(*along(x, dim, positions)), positions


@lowers(*_ACCUMULATORS)
def _cumulative(op: Op, x: View, dim: int, *_: Any) -> View:
    if _is_trivial(x, dim):
        return op.operand(x)
    return _along_rows(op, f"accumulate<{_ACCUMULATORS[op.name]}>", op.operand(x), dim, op.dtype)


@lowers("cummax", "cummin")
def _running_extreme(op: Op, x: View, dim: int) -> tuple[View, View]:
    return _chosen(op, f"leaders<{int(op.name == 'cummax')}>", x, dim)


@lowers("sort")
def _sort(op: Op, x: View, *options: Any) -> tuple[View, View]:
    dim, descending = options[-2:]
    return _chosen(op, f"argsort<{int(descending)}>", x, dim)


@lowers("topk")
def _top(op: Op, x: View, count: int, dim: int, largest: bool, _sorted: bool) -> Any:
    ranked = _sort(op, x, dim, largest)
    return tuple(v.strided(dim % len(x.shape), 0, count) if x.shape else v for v in ranked)


@lowers("linalg_solve_triangular")
def _solve(op: Op, a: View, b: View, upper: bool, left: bool, unit: bool) -> View:
    """`A X = B` has a system for each column of `B`, and `X A = B` one in `A^T` for each row."""
    rank, size = len(op.shape), a.shape[-1]
    if size < 2 or 0 in op.shape:
        return b if unit else op.map("{0} / {1}", b, a)
    b, a_rank = b.broadcast(op.shape), len(a.shape)
    swap = [*range(rank - 2), rank - 1, rank - 2]
    rows = copy(b.permute(swap) if left else b)
    matrix = copy(a if left else a.permute([*range(a_rank - 2), a_rank - 1, a_rank - 2]))
    matrix = matrix.spread((*rows.shape, size), [*range(rank - a_rank, rank - 2), rank - 1, rank])
    routine = f"substitute<{int(upper == left)}, {int(unit)}>"
    solved = op.graph.add("rows", routine, rows.shape, op.dtype, rows, matrix)
    return solved.permute(swap) if left else solved
