"""Gives each stored node a home: an argument, an output, or a place in the scratch arena."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fnrl.engine.cpu.graph import Node, Piece, View
from fnrl.engine.cpu.layout import CACHE_LINE, Layout, item_size
from fnrl.engine.cpu.schedule import Loop


class Home(NamedTuple):
    """`slot` names a tensor of the call. Without one, `offset` is in the arena, in bytes."""

    slot: int | None
    offset: int = 0


class Memory:
    """`slots` has the slot of each result, which for a carried one is that of its old value.

    A node without a home is used only by the loop that computes it. `late` lists the results
    that wait in the arena until the step's end, since their old values are still being read.
    """

    def __init__(self, loops: Sequence[Loop], layout: Layout, slots: Mapping[Node, int]) -> None:
        self._layout = layout
        self.homes = {n: Home(n.op) for n in layout.nodes if n.kind in ("input", "table")}
        self.late: list[tuple[Node, int]] = []
        self.arena_bytes = 0
        reads: dict[Node, list[tuple[int, View]]] = defaultdict(list)
        first_writes: dict[Node, tuple[int, Piece]] = {}
        last_use: dict[Node, float] = {}
        for time, loop in enumerate(loops):
            for write in loop.writes:
                first_writes.setdefault(write.place.node, (time, write))
            for view in loop.reads:
                reads[view.node].append((time, view))
                every_step = loop.head in layout.varying and view.node not in layout.varying
                last_use[view.node] = math.inf if every_step else time
        old_values = {home.slot: node for node, home in self.homes.items()}
        for node, slot in slots.items():
            old_reads = reads[old_values[slot]] if slot in old_values else []
            if node not in first_writes or self._safe(old_reads, *first_writes[node]):
                self.homes[node] = Home(slot)
            else:
                self.late.append((node, slot))
                last_use[node] = math.inf
        self._allocate({n: time for n, (time, _) in first_writes.items()}, last_use)

    def _safe(self, old_reads: list[tuple[int, View]], time: int, write: Piece) -> bool:
        """Whether every element of an old value has been read by the time it is overwritten."""
        target = write.place.shape, self._layout.address(write.place)
        elementwise = write.place.node.kind != "reduce" and not write.indices
        return all(
            when < time
            or (when == time and elementwise and (view.shape, self._layout.address(view)) == target)
            for when, view in old_reads
        )

    def _allocate(self, born: Mapping[Node, int], last_use: Mapping[Node, float]) -> None:
        """First fit, so that a step keeps to the few addresses that are already in the cache."""
        live: list[tuple[int, int, float]] = []
        for node, time in born.items():
            if node in self.homes or node not in last_use:
                continue
            size = math.ceil(self._layout.span(node) * item_size(node) / CACHE_LINE) * CACHE_LINE
            live = sorted(block for block in live if block[2] >= time)
            offset = 0
            for start, end, _ in live:
                if offset + size <= start:
                    break
                offset = end
            live.append((offset, offset + size, last_use[node]))
            self.homes[node] = Home(None, offset)
            # A product may load a whole vector at the end of a row.
            self.arena_bytes = max(self.arena_bytes, offset + size + CACHE_LINE)
