"""Writes the C++ function of one loop."""

import json
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fnrl.engine.cpu.arena import WORDS, call_to_torch
from fnrl.engine.cpu.body import Access, Body, Value
from fnrl.engine.cpu.graph import Node, Shape
from fnrl.engine.cpu.layout import Layout, lanes_for
from fnrl.engine.cpu.memory import Memory
from fnrl.engine.cpu.pointwise import C_TYPES
from fnrl.engine.cpu.scans import emit_loop, emit_part
from fnrl.engine.cpu.schedule import Loop, arguments
from fnrl.engine.cpu.sharing import counting, in_parts

SHORT_BODY = 8  # statements; a longer body hides the cost of its loop without unrolling
LONG_AXIS = 16
AMPLE_IMAGE = 24  # places, from which a contraction takes one image of its batch at a time


class Axis(NamedTuple):
    """A loop variable. It steps as `dim` does, and `dims` are all the axes merged into it."""

    dim: int
    size: int
    dims: frozenset[int]


def emit(loop: Loop, layout: Layout, memory: Memory, parts: int) -> tuple[str, str]:
    """`(parameters) { statements }`, which equal loops share, and the arguments of this call."""
    body = Body(loop, layout, memory, parts)
    if loop.head in layout.products:
        lines = _product(loop, body, layout)
    elif loop.head.kind == "reduce":
        lines = _reduction(loop, body, layout)
    elif loop.head.kind == "contraction":
        lines = _contraction(loop.head, body, layout)
    elif loop.head.kind == "torch":
        lines = _call_to_torch(loop.head, body)
    elif loop.head.kind == "loop":
        lines = emit_loop(loop.head, body)
    elif loop.head.kind == "part":
        lines = emit_part(loop.head, body)
    elif loop.head.kind == "rows":
        lines = _rows(loop, body)
    else:
        for write in loop.writes:
            body.store(write)
        lines = _transpose(loop, body) or _elementwise(loop, body, layout)
    parameters = ", ".join(f"{ctype}* {name}" for (ctype, _), name in body.pointers.items())
    text = "\n".join([f"({parameters}) {{", *lines, "}"])
    return text, ", ".join(address for _, address in body.pointers)


def _offset(steps: Sequence[int], axes: Sequence[Axis]) -> str:
    return " + ".join(f"i{a.dim} * {steps[a.dim]}" for a in axes if steps[a.dim]) or "0"


def _for(axis: Axis) -> str:
    return f"for (i64 i{axis.dim} = 0; i{axis.dim} < {axis.size}; ++i{axis.dim}) {{"


def _starts(axes: Sequence[Axis], *accesses: Access) -> str:
    return ", ".join(f"{access.pointer} + {_offset(access.steps, axes)}" for access in accesses)


def _listed(*numbers: int) -> str:
    return ", ".join(map(str, numbers))


def _plain_axes(shape: Shape, dims: Sequence[int]) -> list[Axis]:
    return [Axis(d, shape[d], frozenset([d])) for d in dims]


class _Nest:
    """Nested loops over `axes`, `lanes` elements at a time along `vector`."""

    def __init__(self, body: Body, axes: list[Axis], vector: Axis | None, lanes: int) -> None:
        self.body, self.axes, self.vector, self.lanes = body, axes, vector, lanes
        self._shared: Axis | None = None

    def whole(self, stop: int, inside: list[str]) -> list[str]:
        """The loops `axes[:stop]`. Threads may share the outermost, if their stores cannot meet."""
        stores, first = self.body.stores, self.axes[0] if stop else None
        apart = first and all(to.steps[first.dim] and not to.lookups for to, _, _ in stores)
        self._shared = first if apart and self.body.parts > 1 else None
        lines = [f"constexpr int L = {self.lanes}; const Count<L> n;", *self.declarations(0)]
        lines += self.around(0, stop, inside)
        return in_parts(self.body, lines) if self._shared else lines

    def around(self, start: int, stop: int, inside: list[str]) -> list[str]:
        """The loops `axes[start:stop]`, with each value in the outermost one that can hold it."""
        for depth in reversed(range(start, stop)):
            inside = self._loop(self.axes[depth], self.declarations(depth + 1) + inside)
        return inside

    def declarations(self, depth: int) -> list[str]:
        def level(value: Value) -> int:
            return max((k + 1 for k, a in enumerate(self.axes) if a.dims & value.axes), default=0)

        return [self.declaration(v) for v in self.body.values.values() if level(v) == depth]

    def declaration(self, value: Value) -> str:
        ctype, text = C_TYPES[value.dtype], value.expression
        if value.position:
            start = f"{_offset(value.position, self.axes)} + {value.position[-1]}"
            text = f"ramp<{ctype}, L>({start}, {self._step(value.position)})"
        elif access := value.access:
            if self.vector is None or not self.vector.dims & value.axes:
                text = f"splat<L>({access.pointer}[{self._address(access, '0')}])"
            elif any(self.vector.dims & index.axes for index, _, _ in access.lookups):
                element = f"{self._address(access, 'l')} + l * {self._step(access.steps)}"
                text = f"gather<L>({access.pointer}, n, [&](int l) {{ return {element}; }})"
            else:
                start = f"{access.pointer} + {self._address(access, '0')}"
                text = f"load<L, {self._step(access.steps)}>({start}, n)"
            text = f"-cast<i32>({text})" if access.bytes_as_mask else text
        return f"const Vec<{ctype}, L> {value.name} = {text};"

    def store(
        self, access: Access, value: str, reducer: str | None = None, count: str = "n"
    ) -> str:
        if (dim := access.halved) is not None:
            others = [0 if d == dim else step for d, step in enumerate(access.steps)]
            along = self.vector is not None and self.vector.dim == dim
            form = _listed(int(along), access.steps[dim], self._step(others))
            start = f"{access.pointer} + {_offset(others, self.axes)}"
            return f"store_halves<{form}>({start}, i{dim}, {value}, {count});"
        start = f"{access.pointer} + {self._address(access, '0')}"
        if reducer:
            old = f"splat<L>(*({start}))"
            old = f"-cast<i32>({old})" if access.bytes_as_mask else old
            value = f"{reducer}::of({old}, {value})"
        value = f"cast<u8>(-{value})" if access.bytes_as_mask else value
        return f"store<{self._step(access.steps)}>({start}, {value}, {count});"

    def stores(self) -> list[str]:
        return [self.store(access, value.name, how) for access, value, how in self.body.stores]

    def _step(self, steps: Sequence[int]) -> int:
        return steps[self.vector.dim] if self.vector and self.vector.dim < len(steps) else 0

    def _address(self, access: Access, lane: str) -> str:
        axes = [axis for axis in self.axes if axis.dim < len(access.steps)]
        chosen = [f"bound({i.name}[{lane}], {n}) * {stride}" for i, n, stride in access.lookups]
        return " + ".join([_offset(access.steps, axes), *chosen])

    def _loop(self, axis: Axis, inside: list[str]) -> list[str]:
        short = axis is self.axes[-1] and len(inside) <= SHORT_BODY and axis.size >= 32
        lines = ["UNROLL(4)"] if short else []
        name, is_shared = f"i{axis.dim}", axis is self._shared
        if axis is not self.vector:
            return [*lines, counting(name, axis.size) if is_shared else _for(axis), *inside, "}"]
        vectors, tail = divmod(axis.size, self.lanes)
        if whole := axis.size - tail:
            alone = f"for (i64 {name} = 0; {name} < {whole}; {name} += L) {{"
            lines += [counting(name, vectors, "L") if is_shared else alone, *inside, "}"]
        if tail:
            start = f"{{ const i64 {name} = {whole}; const Count<{tail}> n;"
            lines += ["if (!part.index) " * is_shared + start, *inside, "}"]
        return lines


def _nest(body: Body, shape: Shape, parallel: int, layout: Layout) -> _Nest:
    """Merge the axes that every access walks as one, and vectorise the cheapest.

    Axes from `parallel` on are reduced. A scatter's vectors lie along an axis that its indices
    ignore, so no two lanes meet. If there is none, or it combines, it goes one element at a time.
    """
    target, _, reducer = body.stores[0]
    accesses = body.accesses
    walks = [access.steps for access in accesses]
    walks += [value.position for value in body.values.values() if value.position]
    weight = [sum(abs(access.steps[d]) for access in accesses) for d in range(len(shape))]
    outer = sorted(range(parallel), key=lambda d: -abs(target.steps[d]))
    inner = sorted(range(parallel, len(shape)), key=lambda d: -weight[d])
    halved = {access.halved for access in accesses}
    axes: list[Axis] = []
    for d in (d for d in outer + inner if shape[d] != 1):
        last = axes[-1] if axes and (axes[-1].dim < parallel) == (d < parallel) else None
        last = None if last and halved & {last.dim, d} else last
        if last and all(steps[last.dim] == steps[d] * shape[d] for steps in walks):
            axes[-1] = Axis(d, last.size * shape[d], last.dims | {d})
        else:
            axes.append(Axis(d, shape[d], frozenset([d])))
    free = [a for a in axes if not any(a.dims & index.axes for index, _, _ in target.lookups)]
    if not free or reducer:
        return _Nest(body, axes, None, 1)

    def lanes(axis: Axis) -> int:
        """A row's number is no reason to copy the row in narrow vectors."""
        counted = [v for v in body.values.values() if parallel < len(shape) or v.axes & axis.dims]
        widest = layout.target.vector_bytes // max(
            [4, *(value.dtype.itemsize for value in counted)]
        )
        return lanes_for(axis.size, widest)

    def cost(axis: Axis) -> float:
        size = max(axis.size, 1)
        scattered = sum(
            access.steps[axis.dim] not in (0, 1)
            or any(axis.dims & index.axes for index, _, _ in access.lookups)
            for access in accesses
        )
        return math.ceil(size / lanes(axis)) * (len(body.values) + 1) / size + 2 * scattered

    vector = min(reversed(free), key=cost)
    axes.sort(key=lambda axis: (axis.dim >= parallel, axis is vector))
    return _Nest(body, axes, vector, lanes(vector))


def _elementwise(loop: Loop, body: Body, layout: Layout) -> list[str]:
    if all(v.access and _same(v.access, to) and not how for to, v, how in body.stores):
        return []  # a carried value that stays where it is
    nest = _nest(body, loop.shape, len(loop.shape), layout)
    return nest.whole(len(nest.axes), nest.stores())


def _same(a: Access, b: Access) -> bool:
    return (a.pointer, a.steps) == (b.pointer, b.steps) and not a.lookups + b.lookups


def _reduction(loop: Loop, body: Body, layout: Layout) -> list[str]:
    node, parallel = loop.head, len(loop.shape)
    terms = [body.value(arg) for arg in arguments(node.whole)]
    shape = node.args[0].shape
    target = body.access(node.whole.spread(shape, range(parallel)))
    body.stores.append((target, terms[0], None))
    nest = _nest(body, shape, parallel, layout)
    split = sum(axis.dim < parallel for axis in nest.axes)
    across = nest.vector is not None and nest.vector.dim >= parallel
    count = math.prod(shape[parallel:]) // (nest.lanes if across else 1)
    term = " * ".join(value.name for value in terms)
    add = [f"total.add({term}, n);" if across else f"total.add({term}, Count<L>());"]
    result, stored = ("across", "Count<1>()") if across else ("each", "n")
    inside = [
        f"Total<{node.op}, {C_TYPES[node.dtype]}, L, {4 if count >= 16 else 1}> total;",
        *nest.around(split, len(nest.axes), add),
        nest.store(target, f"total.{result}()", count=stored),
    ]
    return nest.whole(split, inside)


def _transpose(loop: Loop, body: Body) -> list[str]:
    """A plain copy that swaps the contiguous axis goes by square blocks."""
    (target, value, reducer), source = body.stores[0], body.stores[0][1].access
    plain = len(body.stores) == len(body.values) == 1 and target.halved is None
    plain &= value.dtype in (torch.float32, torch.int32)
    if reducer or not (plain and source and 1 in source.steps and 1 in target.steps):
        return []
    rows, columns = source.steps.index(1), target.steps.index(1)
    if rows == columns or loop.shape[rows] < 4 or loop.shape[columns] < 8:
        return []
    axes = _plain_axes(loop.shape, [d for d in range(len(loop.shape)) if d not in (rows, columns)])
    sizes = loop.shape[rows], loop.shape[columns], source.steps[columns], target.steps[rows]
    starts = ", ".join(f"(f32*){_starts(axes, each)}" for each in (source, target))
    return _each_of(axes, body, f"transpose<{_listed(*sizes)}>({starts}, PART);")


def _each_of(axes: Sequence[Axis], body: Body, call: str) -> list[str]:
    """A kernel's call for each index. Threads share a long first axis, or else each call."""
    heads, by_axis = [*map(_for, axes)], body.parts > 1 and axes and axes[0].size >= LONG_AXIS
    if by_axis:
        heads[0] = counting(f"i{axes[0].dim}", axes[0].size)
    call = call.replace("PART", "Part{}" if by_axis else "part", 1)
    return in_parts(body, [*heads, call, "}" * len(axes)])


def _rows(loop: Loop, body: Body) -> list[str]:
    node = loop.head
    axes = _plain_axes(loop.shape, range(len(loop.shape) - 1))
    accesses = [body.access(view) for view in (*node.args, node.whole)]
    pitches = [each.steps[-2] for each in accesses if len(each.steps) > len(loop.shape)]
    call = f"{node.op}({_starts(axes, *accesses)}, {_listed(loop.shape[-1], *pitches)});"
    return [*map(_for, axes), call, "}" * len(axes)]


def _product(loop: Loop, body: Body, layout: Layout) -> list[str]:
    """A call of a product's kernel, with the loop's elementwise work as its epilogue."""
    node, depth, ctype = loop.head, len(loop.shape), C_TYPES[loop.head.args[0].dtype]
    rows, columns, dots, skips_zeros = layout.products[node]
    a, b = (body.access(arg) for arg in node.args)
    for write in loop.writes:
        body.store(write)
    height, row_step = (1, 0) if rows is None else (loop.shape[rows], a.steps[rows])
    width, deep, steps = (
        loop.shape[columns],
        node.args[0].shape[depth],
        (a.steps[depth], b.steps[depth]),
    )
    lanes, sizes = lanes_for(width, layout.lanes(node)), (height, width, deep, row_step)
    if dots:
        lanes, kernel = 4, f"Dots<{ctype}, {_listed(layout.lanes(node), *sizes, b.steps[columns])}>"
    elif node.is_paired and layout.target.halves == "tiles":
        kernel = f"Tiles<{width}, {_axes([(height, row_step, 0)])}, {_axes([(deep, *steps)])}>"
    else:
        kind, padded = (
            "DenseOrSparse" if skips_zeros else "Matmul",
            body.in_arena(node.args[1].node),
        )
        kernel = f"{kind}<{ctype}, L, {_listed(*sizes, *steps, int(padded))}>"
    axes = _plain_axes(loop.shape, range(depth))
    batch = [axis for axis in axes if axis.dim not in (rows, columns)]
    nest = _Nest(body, axes, axes[columns], lanes)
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
    return f"Axes<{', '.join(f'Axis<{_listed(*each)}>' for each in axes)}>"


def _contraction(node: Node, body: Body, layout: Layout) -> list[str]:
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
    outer = _plain_axes(place.shape, [d for d in moving if d not in rows + depth])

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
    heads, part = [*map(_for, outer)], "part"
    if body.parts > 1 and outer and outer[0].dim == 0 and to.steps[0]:
        heads[0], part = counting("i0", shape[0]), "Part{}"
    elif not is_written_once([d for d in moving if not to.steps[d]]):
        body.parts = 1
    call = f"{kernel}::run({part}, {_starts(outer, a, b, to)});"
    zeroing = f"__builtin_memset({to.pointer}, 0, {layout.span(node) * node.dtype.itemsize});"
    return [*[zeroing] * adds, *in_parts(body, [*heads, call, "}" * len(outer)])]


def _call_to_torch(node: Node, body: Body) -> list[str]:
    """As `arena.py` takes it."""
    views = node.place, *node.args
    accesses = [body.access(view) for view in views]
    forms = [(view.shape, access.steps) for view, access in zip(views, accesses, strict=True)]
    description = json.dumps([node.op[2], str(node.dtype).removeprefix("torch."), forms])
    words = body.pointer("i64", WORDS)
    return [
        f"void* pointers[] = {{{', '.join(access.pointer for access in accesses)}}};",
        *call_to_torch(words, description, "pointers"),
    ]
