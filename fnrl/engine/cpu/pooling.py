"""Max and average pooling, fixed or adaptive, as gathers along one spatial axis after another."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnrl.engine.cpu.graph import Shape
from fnrl.engine.cpu.rewrites import rewrites


class Window(NamedTuple):
    """The inputs of one output along one axis, and their count with any padding."""

    places: list[int]
    padded: int


Windows = list[list[Window]]  # for each spatial axis, and each output along it


def _fixed(
    sizes: Shape, kernel: Shape, stride: Shape, padding: Shape, dilation: Shape, ceil: bool
) -> Windows:
    given = kernel, stride or kernel, padding, dilation
    settings = (_for_each(values, len(sizes)) for values in given)
    found = []
    for size, width, step, margin, gap in zip(sizes, *settings, strict=True):
        span = gap * (width - 1) + 1
        starts = range(-margin, size + margin - span + (step if ceil else 1), step)
        taps = [range(start, start + span, gap) for start in starts if start < size]
        found.append(
            [
                Window([i for i in tap if 0 <= i < size], sum(i < size + margin for i in tap))
                for tap in taps
            ]
        )
    return found


def _for_each(values: Sequence[int] | int, count: int) -> list[int]:
    listed = [values] if isinstance(values, int) else list(values)
    return listed * (count // len(listed))


def _adaptive(sizes: Sequence[int], outputs: Sequence[int]) -> Windows:
    return [
        [
            Window(places := [*range(i * size // count, -(-(i + 1) * size // count))], len(places))
            for i in range(count)
        ]
        for size, count in zip(sizes, outputs, strict=True)
    ]


def _gathered(x: Tensor, dim: int, lists: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
    """`x[..., lists, ...]` with a new last axis, and that index. A short list repeats its end."""
    width = max(map(len, lists))
    index = torch.tensor([[*row] + [row[-1]] * (width - len(row)) for row in lists])
    return x.movedim(dim, -1)[..., index].movedim(-2, dim - 1), index


def _maximum(x: Tensor, windows: Windows) -> tuple[Tensor, Tensor]:
    """The last axis goes first, so that of equal values the first in row-major order wins."""
    sizes = x.shape[-len(windows) :]
    where = torch.arange(math.prod(sizes)).view(sizes).expand(x.shape)
    for dim in range(-1, -len(windows) - 1, -1):
        lists = [window.places for window in windows[dim]]
        x, best = _gathered(x, dim, lists)[0].max(-1)
        where = _gathered(where, dim, lists)[0].gather(-1, best[..., None]).squeeze(-1)
    return x.contiguous(), where.contiguous()


def _maximum_backward(rank: int, grad: Tensor, x: Tensor, *others: Any) -> Tensor:
    where = others[-1].flatten(-rank)
    zeros = x.new_zeros(*x.shape[:-rank], math.prod(x.shape[-rank:]))
    return zeros.scatter_add(-1, where, grad.flatten(-rank)).view(x.shape)


Shares = list[dict[int, float]]  # for each output along an axis: the weight of each of its inputs


def _mixed(x: Tensor, axes: Sequence[Shares]) -> Tensor:
    for dim, shares in enumerate(axes, -len(axes)):
        values, index = _gathered(x, dim, [[*row] or [0] for row in shares])
        weights = [[*row.values(), *[0.0] * (index.shape[1] - len(row))] for row in shares]
        laid = torch.tensor(weights, dtype=x.dtype).view(len(shares), *[1] * (-1 - dim), -1)
        x = (values * laid).sum(-1)
    return x.contiguous()


def _shares(
    windows: Windows, with_padding: bool = False, divisor: int | None = None
) -> list[Shares]:
    def share(window: Window, dim: int) -> float:
        if divisor:
            return 1 if dim else 1 / divisor
        return 1 / (window.padded if with_padding else len(window.places))

    return [
        [dict.fromkeys(window.places, share(window, dim)) for window in along]
        for dim, along in enumerate(windows)
    ]


def _transposed(axes: Sequence[Shares], x: Tensor) -> list[Shares]:
    return [
        [{out: row[i] for out, row in enumerate(shares) if i in row} for i in range(size)]
        for shares, size in zip(axes, x.shape[-len(axes) :], strict=True)
    ]


def _register(rank: int) -> None:
    def averaging(x: Tensor, kernel: Any, stride: Any, padding: Any, *options: Any) -> list[Shares]:
        ceil, with_padding, divisor = options
        windows = _fixed(x.shape[-rank:], kernel, stride, padding, (1,), ceil)
        return _shares(windows, with_padding, divisor)

    def adapting(x: Tensor, outputs: Sequence[int]) -> Windows:
        return _adaptive(x.shape[-rank:], outputs[-rank:])

    operators: dict[str, Any] = {
        "max_pool{}d_with_indices": lambda x, *rest: _maximum(x, _fixed(x.shape[-rank:], *rest)),
        "max_pool{}d_with_indices_backward": partial(_maximum_backward, rank),
        "adaptive_max_pool{}d": lambda x, outputs: _maximum(x, adapting(x, outputs)),
        "adaptive_max_pool{}d_backward": partial(_maximum_backward, rank),
        "avg_pool{}d": lambda x, *rest: _mixed(x, averaging(x, *rest)),
        "avg_pool{}d_backward": lambda grad, x, *rest: _mixed(
            grad, _transposed(averaging(x, *rest), x)
        ),
        "_adaptive_avg_pool{}d": lambda x, outputs: _mixed(x, _shares(adapting(x, outputs))),
        "_adaptive_avg_pool{}d_backward": lambda grad, x: _mixed(
            grad, _transposed(_shares(adapting(x, grad.shape)), x)
        ),
    }
    for name, rewrite in operators.items():
        rewrites(name.format(rank))(rewrite)


_register(2)  # torch pools along one axis as along two
_register(3)
