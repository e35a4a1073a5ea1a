"""What each real tensor of a trace stands for.

A value is bound to a storage, and a tensor is read through its own strides. So every view
operator of torch, and every write through a view, needs no translation of its own.
"""

import math

from torch import Tensor

from fnrl.core.errors import FnrlError
from fnrl.core.torch_private import storage_id
from fnrl.engine.cpu.graph import (
    Affine,
    Graph,
    Piece,
    Shape,
    Unsupported,
    View,
    axis,
    blank,
    dense_strides,
    fill,
    flat,
)
from fnrl.engine.cpu.pointwise import C_TYPES
from fnrl.nets.scan import CLOSES_OVER


class Storages:
    def __init__(self, graph: Graph, first_table_slot: int, outer: "Storages | None") -> None:
        self.tables: list[Tensor] = []
        self._graph, self._outer = graph, outer
        self._first_table_slot = first_table_slot
        self._contents: dict[int, View] = {}  # of each storage, as a row-major array
        self._alive: list[Tensor] = []  # so that no later storage takes the identity of one
        self._merges: dict[tuple[View, Shape], View] = {}

    def bind(self, tensor: Tensor, value: View) -> None:
        """Record that `tensor`, which has a new storage, holds `value`."""
        if tensor.dtype not in C_TYPES or not tensor.is_cpu:
            raise Unsupported(f"{tensor.dtype} on {tensor.device}")
        if tensor.numel() == 0:
            return
        self._alive.append(tensor)
        room = tensor.untyped_storage().nbytes() // tensor.element_size()
        if value.node.kind == "constant" and room != tensor.numel():  # it fills the gaps too
            self._contents[storage_id(tensor)] = value.node.whole.broadcast([room])
            return
        order = sorted((d for d, n in enumerate(tensor.shape) if n > 1), key=tensor.stride)[::-1]
        shape = tuple(tensor.shape[d] for d in order)
        if tensor.storage_offset() or dense_strides(shape) != tuple(map(tensor.stride, order)):
            raise Unsupported("a result with gaps in its memory")
        self._contents[storage_id(tensor)] = value.broadcast(tensor.shape).permute(order)

    def read(self, tensor: Tensor) -> View:
        if tensor.numel() == 0:
            return self._graph.constant(0, tensor.dtype, tensor.shape)
        if storage_id(tensor) not in self._contents:
            return self._captured(tensor)
        content, index = self._locate(tensor)
        return content.at(tensor.shape, index)

    def write(self, tensor: Tensor, value: View) -> None:
        """Record that `value` was written to `tensor`, which may be part of its storage."""
        if tensor.numel() == 0:
            return
        if storage_id(tensor) not in self._contents:
            raise Unsupported("a write to a tensor made outside the phase")
        content, index = self._locate(tensor)
        target = blank(content.shape, content.dtype)
        place = target.at(tensor.shape, index)
        dims = place.permutation()
        if dims is None:
            written = fill(target, Piece(target, content), Piece(place, value))
        else:
            back = [dims.index(d) if d in dims else None for d in range(tensor.ndim)]
            written = value.spread(content.shape, back)
        self._contents[storage_id(tensor)] = written

    def _captured(self, tensor: Tensor) -> View:
        """A tensor that the phase made from Python data, or took from outside its arguments."""
        if self._outer and storage_id(tensor) in self._outer._contents:
            raise FnrlError(CLOSES_OVER)
        if tensor.dtype not in C_TYPES:
            raise Unsupported(str(tensor.dtype))
        if tensor.numel() == 1:
            return self._graph.constant(tensor.item(), tensor.dtype, tensor.shape)
        self.tables.append(tensor.detach().clone().contiguous())
        slot = self._first_table_slot + len(self.tables) - 1
        return flat("table", slot, tensor.shape, tensor.dtype)

    def _locate(self, tensor: Tensor) -> tuple[View, list[Affine]]:
        """The storage's content, and `tensor`'s position in it.

        Where an axis of `tensor` runs across two of the content's, those two are merged first.
        """
        content = self._contents[storage_id(tensor)]
        if content.dtype != tensor.dtype:
            raise Unsupported("a view with another dtype")
        steps = (
            *(s if n > 1 else 0 for s, n in zip(tensor.stride(), tensor.shape, strict=True)),
            int(tensor.storage_offset()),
        )
        reach = (*(n - 1 for n in tensor.shape), 1)
        lows = [
            stride
            for stride in dense_strides(content.shape)
            if sum(n * (step % stride) for n, step in zip(reach, steps, strict=True)) < stride
        ]
        spans = list(zip([math.prod(content.shape), *lows], lows, strict=False))
        if len(lows) < len(content.shape):
            content = self._merged(content, tuple(high // low for high, low in spans))
        return content, [tuple(step % high // low for step in steps) for high, low in spans]

    def _merged(self, content: View, shape: Shape) -> View:
        """`content.reshape(shape)`, where each new axis joins neighbouring ones."""
        if (content, shape) not in self._merges:
            fine, coarse = dense_strides(content.shape), dense_strides(shape)
            split = [
                (*(s // low if low <= s < low * n else 0 for s in fine), 0)
                for low, n in zip(coarse, shape, strict=True)
            ]
            last = [axis(coarse.index(s) if s in coarse else None, len(shape)) for s in fine]
            merged = content.at(shape, last)
            if merged.at(content.shape, split) != content:
                merged = blank(shape, content.dtype)
                fill(merged, Piece(merged.at(content.shape, split), content))
            self._merges[content, shape] = merged
        return self._merges[content, shape]
