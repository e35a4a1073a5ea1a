"""Writes the loops that are calls of a kernel in `include/`: products, transposes and routines."""

import math
from collections.abc import Sequence

import torch

from fnrl.engine.cpu.body import Access, Body
from fnrl.engine.cpu.graph import Node
from fnrl.engine.cpu.layout import Layout, lanes_for
from fnrl.engine.cpu.nests import Axis, Nest, listed, loop_head, offset, plain_axes
from fnrl.engine.cpu.pointwise import C_TYPES
from fnrl.engine.cpu.schedule import Loop
from fnrl.engine.cpu.sharing import counting, in_parts

LONG_AXIS = 16
AMPLE_IMAGE = 24  # places, from which a contraction takes one image of its batch at a time


def _starts(axes: Sequence[Axis], *accesses: Access) -> str:
    return ", ".join(f"{access.pointer} + {offset(access.steps, axes)}" for access in accesses)


def emit_transpose(loop: Loop, body: Body) -> list[str]:
    """A plain copy that swaps the contiguous axis goes by square blocks."""
    (target, value, reducer), source = body.stores[0], body.stores[0][1].access
    plain = len(body.stores) == len(body.values) == 1 and target.halved is None
    plain &= value.dtype in (torch.float32, torch.int32)
    if reducer or not (plain and source and 1 in source.steps and 1 in target.steps):
        return []
    rows, columns = source.steps.index(1), target.steps.index(1)
    if rows == columns or loop.shape[rows] < 4 or loop.shape[columns] < 8:
        return []
    axes = plain_axes(loop.shape, [d for d in range(len(loop.shape)) if d not in (rows, columns)])
    sizes = loop.shape[rows], loop.shape[columns], source.steps[columns], target.steps[rows]
    starts = ", ".join(f"(f32*){_starts(axes, each)}" for each in (source, target))
    return _each_of(axes, body, f"transpose<{listed(*sizes)}>({starts}, PART);")


def _each_of(axes: Sequence[Axis], body: Body, call: str) -> list[str]:
    """A kernel's call for each index. Threads share a long first axis, or else each call.

    `PART` in it stands for the kernel's `Part`.
    """
    heads, by_axis = [*map(loop_head, axes)], body.parts > 1 and axes and axes[0].size >= LONG_AXIS
    if by_axis:
        heads[0] = counting(f"i{axes[0].dim}", axes[0].size)
    call = call.replace("PART", "Part{}" if by_axis else "part", 1)
    return in_parts(body, [*heads, call, "}" * len(axes)])


def emit_rows(loop: Loop, body: Body) -> list[str]:
    node = loop.head
    axes = plain_axes(loop.shape, range(len(loop.shape) - 1))
    accesses = [body.access(view) for view in (*node.args, node.whole)]
    pitches = [each.steps[-2] for each in accesses if len(each.steps) > len(loop.shape)]
    call = f"{node.op}({_starts(axes, *accesses)}, {listed(loop.shape[-1], *pitches)});"
    return [*map(loop_head, axes), call, "}" * len(axes)]


def emit_product(loop: Loop, body: Body, layout: Layout) -> list[str]:
    """A call of a product's kernel, with the loop's elementwise work as its epilogue."""
    node, depth, ctype = loop.head, len(loop.shape), C_TYPES[loop.head.args[0].dtype]
    rows, columns, dots, skips_zeros = layout.products[node]
    a, b = (body.access(arg) for arg in node.args)
    for write in loop.writes:
        body.store(write)
    height, row_step = (1, 0) if rows is None else (loop.shape[rows], a.steps[rows])
    width, deep = loop.shape[columns], node.args[0].shape[depth]
    steps = a.steps[depth], b.steps[depth]
    lanes, sizes = lanes_for(width, layout.lanes(node)), (height, width, deep, row_step)
    if dots:
        lanes, kernel = 4, f"Dots<{ctype}, {listed(layout.lanes(node), *sizes, b.steps[columns])}>"
    elif node.is_paired and layout.target.halves == "tiles":
        kernel = f"Tiles<{width}, {_axes([(height, row_step, 0)])}, {_axes([(deep, *steps)])}>"
    else:
        kind = "DenseOrSparse" if skips_zeros else "Matmul"
        padded = body.in_arena(node.args[1].node)
        kernel = f"{kind}<{ctype}, L, {listed(*sizes, *steps, int(padded))}>"
    axes = plain_axes(loop.shape, range(depth))
    batch = [axis for axis in axes if axis.dim not in (rows, columns)]
    nest = Nest(body, axes, axes[columns], lanes)
    row = "i64" if rows is None else f"i64 i{rows}"
    call = [
        f"{kernel}::run(PART, {_starts(batch, a, b)},",
        f"[=]({row}, i64 i{columns}, Vec<{C_TYPES[node.dtype]}, L> product, auto n) LAMBDA {{",
        *map(nest.declaration, body.values.values()),
        *nest.stores(),
        "});",
    ]
    return [f"constexpr int L = {lanes};", *_each_of(batch, body, "\n".join(call))]


def _axes(axes: Sequence[tuple[int, int, int]]) -> str:
    return f"Axes<{', '.join(f'Axis<{listed(*each)}>' for each in axes)}>"


def emit_contraction(node: Node, body: Body, layout: Layout) -> list[str]:
    """Calls of a convolution's kernel. Depth is what the target ignores, and rows what `b` does."""
    place, ctype = node.place, C_TYPES[node.args[0].dtype]
    a, b, to = (body.access(view) for view in (*node.args, place))
    *shape, columns = place.shape
    moving = [d for d, size in enumerate(shape) if size > 1]
    depth = [d for d in moving if not to.steps[d]]
    rows = [d for d in moving if to.steps[d] and not b.steps[d]]
    for dims in (rows, depth):
        if dims[:1] == [0] and math.prod(shape[d] for d in dims[1:]) >= AMPLE_IMAGE:
            del dims[0]
    outer = plain_axes(place.shape, [d for d in moving if d not in rows + depth])

    def is_written_once(summed: list[int]) -> bool:
        written = [1 if d in summed else size for d, size in enumerate(place.shape)]
        return place.spread(written, range(len(written))).covers_once()

    def nested(dims: list[int], other: Access) -> str:
        merged: list[tuple[int, int, int]] = []
        for d in sorted(dims, key=lambda d: -abs(a.steps[d])):
            size, steps = shape[d], (a.steps[d], other.steps[d])
            if merged and merged[-1][1:] == (size * steps[0], size * steps[1]):
                size *= merged.pop()[0]
            merged.append((size, *steps))
        return _axes(merged)

    adds = not is_written_once(depth)
    form = f"{columns}, {nested(rows, to)}, {nested(depth, b)}, {int(adds)}"
    if node.is_paired and layout.target.halves == "tiles":
        kernel = f"TiledContraction<{form}>"
    else:
        kernel = f"Contraction<{ctype}, {lanes_for(columns, layout.lanes(node))}, {form}>"
    # Threads share the images, or else the rows. No two may add to one place.
    heads, part = [*map(loop_head, outer)], "part"
    if body.parts > 1 and outer and outer[0].dim == 0 and to.steps[0]:
        heads[0], part = counting("i0", shape[0]), "Part{}"
    elif not is_written_once([d for d in moving if not to.steps[d]]):
        body.parts = 1
    call = f"{kernel}::run({part}, {_starts(outer, a, b, to)});"
    zeroing = f"__builtin_memset({to.pointer}, 0, {layout.span(node) * node.dtype.itemsize});"
    return [*[zeroing] * adds, *in_parts(body, [*heads, call, "}" * len(outer)])]
