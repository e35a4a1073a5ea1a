"""The statements of one loop's body, before its axes are given an order."""

import math
from dataclasses import dataclass, replace

import torch

from fnrl.engine.cpu.graph import Affine, Node, Piece, View
from fnrl.engine.cpu.layout import Layout
from fnrl.engine.cpu.memory import Memory
from fnrl.engine.cpu.pointwise import C_TYPES
from fnrl.engine.cpu.schedule import Loop, arguments


@dataclass(eq=False)
class Access:
    """Memory at `pointer + steps . i`, plus `stride * index` for each `(index, size, stride)`.

    Along the axis `halved`, it takes one step for every two values.
    """

    pointer: str
    steps: tuple[int, ...]
    lookups: tuple[tuple["Value", int, int], ...] = ()
    bytes_as_mask: bool = False
    halved: int | None = None


@dataclass(eq=False)
class Value:
    """A vector in registers: `expression` of `args`, a load, or the position `steps . i`."""

    name: str
    dtype: torch.dtype
    axes: frozenset[int]
    expression: str = ""
    access: Access | None = None
    position: Affine | None = None


class Body:
    def __init__(self, loop: Loop, layout: Layout, memory: Memory, parts: int) -> None:
        self.parts = parts
        """The most threads that may share the loop."""
        self.values: dict[View, Value] = {}
        self.stores: list[tuple[Access, Value, str | None]] = []
        self.pointers: dict[tuple[str, str], str] = {}
        """The parameter's name for each element type and address."""
        self._loaded = set(loop.reads)
        self._layout, self._memory = layout, memory

    @property
    def accesses(self) -> list[Access]:
        loads = [value.access for value in self.values.values() if value.access]
        return loads + [access for access, _, _ in self.stores]

    def in_arena(self, node: Node) -> bool:
        return self._memory.homes[node].slot is None

    def store(self, write: Piece) -> None:
        value = self.value(write.value)
        if write.place.node in self._memory.homes:
            access = replace(self.access(write.place, write.indices), halved=write.halved)
            self.stores.append((access, value, write.reducer))

    def value(self, view: View) -> Value:
        if view in self.values:
            return self.values[view]
        node, expression, access, position = view.node, "", None, None
        inputs: list[Value] = []
        if node.kind == "constant":
            expression = f"splat<L>({C_TYPES[node.dtype]}({_literal(node)}))"
        elif node.kind == "iota":
            position = view.index[0]
        elif view in self._loaded:
            access = self.access(view)
        elif node.kind == "gather":
            source, *indices = arguments(view)
            access = self.access(source, tuple(indices))
            inputs = [index for index, _, _ in access.lookups]
        elif node.kind == "map":
            inputs = [self.value(arg) for arg in arguments(view)]
            expression = node.op.format(*(v.name for v in inputs), T=C_TYPES[node.dtype])
        else:
            expression = "product"  # the accumulator, in a product's epilogue
        steps = access.steps if access else position[:-1] if position else ()
        axes = frozenset(d for d, step in enumerate(steps) if step).union(*(v.axes for v in inputs))
        value = Value(f"v{len(self.values)}", node.dtype, axes, expression, access, position)
        return self.values.setdefault(view, value)

    def access(self, view: View, indices: tuple[View, ...] = ()) -> Access:
        *steps, offset = self._layout.address(view)
        rank = len(steps) - len(indices)
        lookups = zip(map(self.value, indices), view.shape[rank:], steps[rank:], strict=True)
        home, node = self._memory.homes[view.node], view.node
        # A late result is copied out byte for byte, so it is stored as a tensor would be.
        as_bytes = node.dtype == torch.bool and (
            home.slot is not None or node in self._layout.results
        )
        ctype = "u8" if as_bytes else C_TYPES[node.dtype]
        base = f"(arena + {home.offset})" if home.slot is None else f"slots[{home.slot}]"
        pointer = self.pointer(ctype, f"({ctype}*){base} + {offset}")
        return Access(pointer, tuple(steps[:rank]), tuple(lookups), as_bytes)

    def pointer(self, ctype: str, address: str) -> str:
        return self.pointers.setdefault((ctype, address), f"p{len(self.pointers)}")


def _literal(node: Node) -> str:
    if node.dtype == torch.bool:
        return "-1" if node.op else "0"
    if not node.dtype.is_floating_point:
        return f"{node.op % 2**64}ul"
    if math.isfinite(node.op):
        return node.op.hex()
    return '__builtin_nan("")' if math.isnan(node.op) else f"{'-' * (node.op < 0)}__builtin_inf()"
