"""Chooses each node's strides, and the way to compute each matrix product.

Activations are kept with the batch innermost. Elementwise work and sums over features then
vectorise however thin a layer is, and weights are read in place, forwards and backwards.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fnrl.engine.cpu.graph import Affine, Node, Shape, View, combine, copy, dense_strides, ordered
from fnrl.engine.cpu.pairs import in_pairs, is_rounding, packed, paired_axis
from fnrl.engine.cpu.target import Target

CACHE_LINE = 64
PACKING_ROWS = 12  # from this many uses of each element, transposing an operand pays
SPARSE_TERMS = 2**22  # from this size, a product looks whether it could skip zeros
LARGE_WEIGHT = 2**16  # beyond this size, a batch of one vector is better than transposing it


class Product(NamedTuple):
    """A register-blocked product, in which only `args[1]` varies along the axis `columns`.

    It is contiguous along that axis, or with `dots`, both are along the axis that they share.
    """

    rows: int | None
    columns: int
    dots: bool
    skips_zeros: bool = False


def item_size(node: Node) -> int:
    """Bytes an element in the scratch arena, where a boolean is a 32-bit mask."""
    return 4 if node.dtype == torch.bool else node.dtype.itemsize


def lanes_for(size: int, widest: int) -> int:
    """The width of the vectors that walk `size` elements."""
    return min(widest, 1 << max(size - 1, 0).bit_length())


def _is_whole_product(arg: View, reader: Node) -> bool:
    return arg.node.kind == "reduce" and arg.node.size == reader.size


class Layout:
    """`nodes` in an order of computation, with `strides`; `results` has one node an output."""

    def __init__(self, outputs: Sequence[View], varying: set[Node], target: Target) -> None:
        self.strides: dict[Node, Shape] = {}
        self.products: dict[Node, Product] = {}
        self.nodes: list[Node] = []
        self.varying = set(varying)
        """The nodes that differ between the steps of a scan."""
        self.target = target
        self.kernels: set[str] = set()
        self.pinned: set[Node] = set()
        """Elementwise nodes that are stored, so that a plain copy can transpose them."""
        self._images: set[Node] = set()
        self._packs: dict[View, View] = {}
        self._pairs: dict[tuple[Node, int], Node] = {}
        self.results = [self._result(view) for view in outputs]
        self.varying.update(self.results)
        needed = ordered(self.results)
        for node in (node for node in needed if node.kind == "rows"):
            for each in (node, *(arg.node for arg in node.args)):
                self._place(each, len(each.shape) - 1)
        for node in (node for node in needed if node.kind == "loop"):
            self.strides |= {arg.node: dense_strides(arg.node.shape) for arg in node.args}
        self._put_channels_last(needed)
        for node in reversed(needed):
            if node in self.strides or not is_rounding(node):
                self._choose_strides(node)
        for node in needed:
            if is_rounding(node):  # it lies as its source does
                steps = self.address(node.args[0])[:-1]
                self._place(node, steps.index(1) if 1 in steps else len(steps) - 1)
            if any(view.node in self.varying for view in node.operands):
                self.varying.add(node)
            if node.is_product:
                self._plan_product(node)
            elif node.kind == "contraction":
                self._plan_contraction(node)
            elif node in self._images and node.kind == "map":
                node.args = tuple(self._beside(node, arg) for arg in node.args)
            self.nodes.append(node)

    def address(self, view: View) -> Affine:
        """The position of each element of `view` in its node's memory."""
        return combine(self.strides[view.node], view.index, len(view.shape))

    def span(self, node: Node) -> int:
        """The elements that it takes in the arena, gaps included."""
        return max((n * s for n, s in zip(node.shape, self.strides[node], strict=True)), default=1)

    def inner(self, node: Node) -> int | None:
        strides = self.strides[node]
        return strides.index(1) if 1 in strides else None

    def lanes(self, node: Node) -> int:
        return self.target.vector_bytes // item_size(node)

    def _result(self, view: View) -> Node:
        """A node that lies in memory as the row-major output `view`."""
        node, dense = view.node, dense_strides(view.shape)
        rank = len(view.shape)
        strides = tuple(dense[row.index(1)] if 1 in row[:-1] else 0 for row in view.index)
        wanted = (*(s * (n > 1) for s, n in zip(dense, view.shape, strict=True)), 0)
        whole = node.size == math.prod(view.shape) and combine(strides, view.index, rank) == wanted
        free = node.kind in ("map", "gather", "reduce", "assemble") and node not in self.strides
        if not (free and whole):
            node = copy(view).node
            strides = dense_strides(node.shape)
        self.strides[node] = strides
        return node

    def _put_channels_last(self, needed: Sequence[Node]) -> None:
        """For contractions, their operands, and the elementwise work that follows them."""
        for node in needed:
            if node.kind == "contraction":
                last = len(node.place.shape) - 1
                a, b = node.args
                for view, dim in ((node.place, last), (a, last - 1), (b, last)):
                    moving = [number for number, row in enumerate(view.index) if row[dim]]
                    self._place(view.node, moving[0] if moving else len(view.index) - 1)
                self._images.add(node)
            elif node.kind == "torch":
                for each in (node, *(arg.node for arg in node.args)):
                    self._place(each, len(each.shape) - 1)
                self._images.add(node)
            elif (outputs := self._outputs_of_tall_product(node)) is not None:
                self._place(node, outputs)
                self._images.add(node)
            for arg in (arg for arg in node.operands if arg.node in self._images):
                steps = self.address(arg)[:-1]
                if node.kind == "map" and 1 in steps:
                    self._place(node, steps.index(1))
                    self._images.add(node)
                    for other in (x.node for x in node.args if _is_whole_product(x, node)):
                        self._place(other, len(other.shape) - 1)  # so each image transposes alone
                elif node.kind == "assemble" and len(node.pieces) == 1:
                    index = node.pieces[0].place.index  # channels come last in a flattened image
                    if 1 in steps and index and index[-1][steps.index(1)] == 1:
                        self._place(node, len(node.shape) - 1)
                        self._images.add(node)
                    else:
                        self.pinned.add(arg.node)

    def _outputs_of_tall_product(self, node: Node) -> int | None:
        """Its axis of outputs, if a dense layer's weight is less to transpose than its images."""
        if not node.is_product or len(node.shape) != 2:
            return None
        weight, x = sorted(node.args, key=lambda arg: arg.node.size)
        if x.node not in self._images or self.address(x)[2] != 1:
            return None
        ample = (d for d, n in enumerate(node.shape) if n >= 2 * self.lanes(node))
        return next((d for d in ample if weight.varies(d) and not x.varies(d)), None)

    def _beside(self, node: Node, arg: View) -> View:
        """A product that a map over images reads, transposed by blocks to lie as the map does."""
        inner = self.inner(node)
        is_packed = inner is not None and _is_whole_product(arg, node)
        return self._contiguous(arg, inner or 0) if is_packed else arg

    def _choose_strides(self, node: Node) -> None:
        if node not in self.strides:
            lanes, shape = self.lanes(node), node.shape
            is_large = node.is_product and any(arg.node.size > LARGE_WEIGHT for arg in node.args)
            fewest = 1 if is_large else 2
            ample = (d for d, n in enumerate(shape) if n >= (8 if n % lanes else fewest) * lanes)
            self._place(node, next(ample, shape.index(max(shape)) if shape else 0))
            return
        # A consumer fixed this layout. Pass it on, so that a gradient lies as its parameter does.
        sources = [(node.whole, arg) for arg in node.args if node.kind == "map"]
        sources += [(piece.place, piece.value) for piece in node.pieces if not piece.indices]
        for place, value in sources:
            steps, dims = self.address(place), value.permutation()
            for number, dim in enumerate(dims or ()):
                if steps[dim] == 1 and value.shape[dim] >= self.lanes(node):
                    self._place(value.node, number)

    def _place(self, node: Node, inner: int) -> None:
        """Make `inner` contiguous, unless the node has a layout already."""
        if node in self.strides:
            return
        if len(node.shape) < 2:
            self.strides[node] = dense_strides(node.shape)
            return
        pitch, lanes, size = node.shape[inner], self.lanes(node), item_size(node)
        if pitch > lanes:
            pitch = math.ceil(pitch / lanes) * lanes
        if pitch * size % (4 * CACHE_LINE) == 0:
            pitch += CACHE_LINE // size  # or a column would fall in a few sets of the cache
        outer = dense_strides((*node.shape[:inner], *node.shape[inner + 1 :], pitch))
        self.strides[node] = (*outer[:inner], 1, *outer[inner:-1])

    def _plan_product(self, node: Node) -> None:
        """Register-block it where that pays. Otherwise it stays a sum along the shared axis."""
        a, b = node.args
        depth, columns, lanes = len(node.shape), self.inner(node), self.lanes(node)
        stored = not {a.node.kind, b.node.kind} & {"constant", "iota"}
        matrices = columns is not None and a.varies(columns) != b.varies(columns)
        if columns is None or not (stored and matrices and node.dtype.is_floating_point):
            return
        a, b = (b, a) if a.varies(columns) else (a, b)
        rows = next((d for d in range(depth) if not b.varies(d)), None)
        width, reuse = node.shape[columns], 1 if rows is None else node.shape[rows]
        deep = a.shape[depth] >= lanes and a.varies(depth) and b.varies(depth)
        in_place = self.address(b)[columns] == 1 and width >= 4
        is_packed_once = b.node not in self.varying and b.node.size < LARGE_WEIGHT
        worth_packing = reuse >= PACKING_ROWS or is_packed_once or not deep
        if in_place or (width >= lanes and worth_packing):
            a, b = self._paired(a, b, [depth], width)
            is_paired = a.dtype != node.dtype
            if is_paired and self.target.halves == "tiles":
                a = self._contiguous(a, depth)
            node.args = a, self._contiguous(b, columns)
            is_large = reuse * width * a.shape[depth] >= SPARSE_TERMS and width >= lanes
            skips = self.target.skips_zeros and is_large and a.dtype == torch.float32
            self.products[node] = Product(rows, columns, dots=False, skips_zeros=skips)
            if skips and self.target.vector_bytes == 64:
                self.kernels.add("zeros")
        elif deep:
            node.args = self._contiguous(a, depth), self._contiguous(b, depth)
            self.products[node] = Product(rows, columns, dots=True)

    def _plan_contraction(self, node: Node) -> None:
        place = node.place
        depths = [d for d, n in enumerate(place.shape) if n > 1 and not place.varies(d)]
        a, b = self._paired(node.args[0], node.args[1], depths[::-1], place.shape[-1])
        node.args, node.op = (a, self._contiguous(b, len(b.shape) - 1)), (a.shape, place.index)

    def _paired(self, a: View, b: View, depths: Sequence[int], width: int) -> tuple[View, View]:
        """In pairs along the first of `depths` that allows it, if the CPU multiplies such."""
        for dim in depths if self.target.halves and width >= 16 else ():
            of_a, of_b = paired_axis(a, dim), paired_axis(b, dim)
            if of_a is not None and of_b is not None:
                self.kernels.add(str(self.target.halves))
                return self._in_pairs(a, dim, of_a), self._in_pairs(b, dim, of_b)
        return a, b

    def _in_pairs(self, view: View, dim: int, along: int) -> View:
        source = view.node
        if (source, along) not in self._pairs:
            pairs = self._pairs[source, along] = packed(source, along)
            self._add(pairs, self.inner(source) or 0, source)
        return in_pairs(view, dim, self._pairs[source, along], along)

    def _add(self, node: Node, inner: int, source: Node) -> None:
        self._place(node, inner)
        self.nodes.append(node)
        if source in self.varying:
            self.varying.add(node)

    def _contiguous(self, view: View, dim: int) -> View:
        """`view`, packed if need be to be contiguous along `dim`, even if it repeats there."""
        if self.address(view)[dim] == 1 or view.shape[dim] == 1:
            return view
        kept = [d for d in range(len(view.shape)) if view.varies(d) and d != dim] + [dim]
        source = view.permute(kept)
        if source not in self._packs:
            self._packs[source] = copy(source)
            self._add(self._packs[source].node, len(kept) - 1, view.node)
        return self._packs[source].spread(view.shape, kept)
