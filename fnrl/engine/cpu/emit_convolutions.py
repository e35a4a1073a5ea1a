"""Writes the C++ of the loops that compute a part of a convolution."""

import json
import math

from fnrl.engine.cpu.body import Access, Body
from fnrl.engine.cpu.graph import Node
from fnrl.engine.cpu.layout import Layout, lanes_for
from fnrl.engine.cpu.pointwise import C_TYPES

AMPLE_IMAGE = 24  # places, from which a contraction takes one image of its batch at a time


def contraction(node: Node, body: Body, layout: Layout) -> list[str]:
    """Calls into `contraction.h`. Depth is what the target ignores, and rows what `b` does."""
    place, ctype = node.place, C_TYPES[node.dtype]
    a, b, to = (body.access(view) for view in (*node.args, place))
    *shape, columns = place.shape
    moving = [d for d, size in enumerate(shape) if size > 1]
    depth = [d for d in moving if not to.steps[d]]
    rows = [d for d in moving if to.steps[d] and not b.steps[d]]
    for dims in (rows, depth):
        if dims[:1] == [0] and math.prod(shape[d] for d in dims[1:]) >= AMPLE_IMAGE:
            del dims[0]
    outer = [d for d in moving if d not in rows + depth]
    written = [1 if d in depth else size for d, size in enumerate(place.shape)]
    adds = not place.spread(written, range(len(written))).covers_once()

    def nested(dims: list[int], other: Access) -> str:
        merged: list[tuple[int, int, int]] = []
        for d in sorted(dims, key=lambda d: -abs(a.steps[d])):
            size, steps = shape[d], (a.steps[d], other.steps[d])
            if merged and merged[-1][1:] == (size * steps[0], size * steps[1]):
                size *= merged.pop()[0]
            merged.append((size, *steps))
        return f"Axes<{', '.join('Axis<{}, {}, {}>'.format(*each) for each in merged)}>"

    lanes = lanes_for(columns, layout.lanes(node))
    sizes = f"{lanes}, {columns}, {nested(rows, to)}, {nested(depth, b)}"
    starts = (" + ".join([x.pointer, *(f"i{d} * {x.steps[d]}" for d in outer)]) for x in (a, b, to))
    return [
        *[f"__builtin_memset({to.pointer}, 0, {layout.span(node)} * sizeof({ctype}));"] * adds,
        *(f"for (i64 i{d} = 0; i{d} < {shape[d]}; ++i{d})" for d in outer),
        f"Contraction<{ctype}, {sizes}, {int(adds)}>::run({', '.join(starts)});",
    ]


def call_to_torch(node: Node, body: Body) -> list[str]:
    """As `arena.py` takes it."""
    views = node.place, *node.args
    accesses = [body.access(view) for view in views]
    forms = [(view.shape, access.steps) for view, access in zip(views, accesses, strict=True)]
    description = json.dumps([node.op[2], str(node.dtype).removeprefix("torch."), forms])
    words = body.pointer("i64", "(i64*)arena - 2")
    return [
        f"void* pointers[] = {{{', '.join(access.pointer for access in accesses)}}};",
        f"++{words}[1];",
        f"((void (*)(const char*, void**)){words}[0])({json.dumps(description)}, pointers);",
    ]
