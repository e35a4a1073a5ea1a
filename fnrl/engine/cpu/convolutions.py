"""Translates a convolution and its two gradients to contractions, with the channels last.

All three are one sum of products over a grid, and differ in which array they leave out:

    y[b, g O + o, p] = sum over k, c of  x[b, g C + c, p stride + k dilation] w[g O + o, c, k]

`p` is a place in the output and `k` one in the kernel. Each has one, two or three axes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fnrl.engine.cpu.graph import (
    Affine,
    Graph,
    Piece,
    Shape,
    Unsupported,
    View,
    axis,
    blank,
    combine,
    contract,
    fill,
)
from fnrl.engine.cpu.lower import Op, lowers

# Torch's float32 operator is faster for thinner groups, and for weights that overflow the cache.
# The choice never rests on a timing, since it changes the last bits.
FEWEST_CHANNELS, MOST_WEIGHTS = 2, 2**20
TRANSPOSED, GROUPS = 3, 5  # their places in a schema, counting from `stride`


@dataclass(frozen=True)
class Convolution:
    """The shapes of `x`, `w` and `y` as torch has them, and the settings for each spatial axis."""

    graph: Graph
    x: Shape
    w: Shape
    y: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    groups: int

    def outputs(self, x: View, w: View) -> View:
        y = _channels_last(self.y, x)
        contract(self._at_y(y), self._at_x(self._padded(x)), self._at_w(w))
        return y

    def weight_gradient(self, x: View, y: View) -> View:
        rank = len(self.w)
        w = blank((*self.w[2:], self.w[1], self.w[0]), x.dtype)
        w = w.permute([rank - 1, rank - 2, *range(rank - 2)])
        contract(self._at_w(w), self._at_x(self._padded(x)), self._at_y(y))
        return w

    def input_gradient(self, y: View, w: View) -> View:
        x, rank = _channels_last(self._padded_shape, y), len(self._grid)
        order = [*range(rank - 2), rank - 1, rank - 2]  # here the vectors lie along `c`
        contract(*(view.permute(order) for view in (self._at_x(x), self._at_y(y), self._at_w(w))))
        return self._interior(x)

    @property
    def _grid(self) -> Shape:
        """Its axes are `b, g, *p, *k, c, o`."""
        outputs, inputs, *kernel = self.w
        return self.y[0], self.groups, *self.y[2:], *kernel, inputs, outputs // self.groups

    @property
    def _padded_shape(self) -> Shape:
        return *self.x[:2], *(n + 2 * p for n, p in zip(self.x[2:], self.padding, strict=True))

    def _sum(self, *terms: tuple[int, int]) -> Affine:
        """Of `weight * index[dim]`, for each `(weight, dim)`."""
        rank = len(self._grid)
        return combine([w for w, _ in terms], [axis(dim % rank, rank) for _, dim in terms], rank)

    def _at_x(self, x: View) -> View:
        first_k = 2 + len(self.stride)
        places = [
            self._sum((stride, 2 + d), (dilation, first_k + d))
            for d, (stride, dilation) in enumerate(zip(self.stride, self.dilation, strict=True))
        ]
        return x.at(self._grid, [self._sum((1, 0)), self._sum((self.w[1], 1), (1, -2)), *places])

    def _at_w(self, w: View) -> View:
        taps = [self._sum((1, 2 + len(self.stride) + d)) for d in range(len(self.stride))]
        return w.at(self._grid, [self._output_channel(), self._sum((1, -2)), *taps])

    def _at_y(self, y: View) -> View:
        places = [self._sum((1, 2 + d)) for d in range(len(self.stride))]
        return y.at(self._grid, [self._sum((1, 0)), self._output_channel(), *places])

    def _output_channel(self) -> Affine:
        return self._sum((self._grid[-1], 1), (1, -1))

    def _interior(self, padded: View) -> View:
        for dim, margin in enumerate(self.padding, 2):
            padded = padded.strided(dim, margin, self.x[dim])
        return padded

    def _padded(self, x: View) -> View:
        if not any(self.padding):
            return x
        target = _channels_last(self._padded_shape, x)
        zeros = self.graph.constant(0, x.dtype, target.shape)
        return fill(target, Piece(target, zeros), Piece(self._interior(target), x))


class ByTorch(Convolution):
    """The same three, each as a call to torch's own operator from within the compiled code."""

    def outputs(self, x: View, w: View) -> View:
        return self._called("y", self.y, x, w)

    def weight_gradient(self, x: View, y: View) -> View:
        return self._called("w", self.w, x, y)

    def input_gradient(self, y: View, w: View) -> View:
        return self._called("x", self.x, y, w)

    def _called(self, part: str, shape: Shape, a: View, b: View) -> View:
        result, *laid = (_channels_last(each, a) for each in (shape, a.shape, b.shape))
        a, b = (fill(to, Piece(to, view)) for to, view in zip(laid, (a, b), strict=True))
        settings = part, (self.stride, self.padding, self.dilation), self.groups
        contract(result, a, b, settings, 2 * math.prod(self._grid), kind="torch")
        return result


def _channels_last(shape: Shape, like: View) -> View:
    rank = len(shape)
    target = blank((shape[0], *shape[2:], shape[1]), like.dtype)
    return target.permute([0, rank - 1, *range(1, rank - 1)])


def _described(op: Op, x: Shape, w: Shape, y: Shape, settings: Sequence[Any]) -> Convolution:
    """`settings` are the schema's, from `stride` on. One number serves every spatial axis."""
    stride, padding, dilation = (tuple(each) * ((len(w) - 2) // len(each)) for each in settings[:3])
    groups = settings[GROUPS]
    thin = groups > 1 and min(w[0] // groups, w[1]) < FEWEST_CHANNELS
    by_torch = op.dtype == torch.float32 and (thin or math.prod(w) > MOST_WEIGHTS)
    if 0 in (*x, *w, *y):
        raise Unsupported("an empty convolution")
    kind = ByTorch if by_torch else Convolution
    return kind(op.graph, x, w, y, stride, padding, dilation, groups)


@lowers("convolution")
def _convolution(op: Op, x: View, w: View, bias: View | None, *settings: Any) -> View:
    """A transposed convolution is the input gradient of the one that it undoes."""
    if settings[TRANSPOSED]:
        y = _described(op, op.shape, w.shape, x.shape, settings).input_gradient(x, w)
    else:
        y = _described(op, x.shape, w.shape, op.shape, settings).outputs(x, w)
    return y if bias is None else op.map("{0} + {1}", y, bias.spread(y.shape, [1]))


@lowers("convolution_backward")
def _gradients(op: Op, grad: View, x: View, w: View, _bias_sizes: Any, *settings: Any) -> Any:
    """Those of `x`, `w` and the bias. Whichever is not wanted is never computed."""
    of_bias = op.graph.reduce("Sum", grad, [0, *range(2, len(x.shape))]).permute([1])
    if settings[TRANSPOSED]:
        undone = _described(op, grad.shape, w.shape, x.shape, settings)
        return undone.outputs(grad, w), undone.weight_gradient(grad, x), of_bias
    forward = _described(op, x.shape, w.shape, grad.shape, settings)
    return forward.input_gradient(grad, w), forward.weight_gradient(x, grad), of_bias
