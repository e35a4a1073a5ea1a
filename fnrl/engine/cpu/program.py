"""Compiles a trace to the C++ source of a whole phase."""

from dataclasses import dataclass

from fnrl.engine.cpu.emit import emit
from fnrl.engine.cpu.layout import Layout
from fnrl.engine.cpu.memory import Memory
from fnrl.engine.cpu.schedule import schedule
from fnrl.engine.cpu.trace import Trace
from fnrl.engine.phase import Phase


@dataclass(frozen=True)
class Program:
    source: str
    arena_bytes: int
    written: list[int]
    """The slots of the carried leaves that change."""
    flops: int


def generate(phase: Phase, trace: Trace, vector_bytes: int) -> Program:
    carried, first_output = phase.carried, len(trace.inputs) + len(trace.tables)
    written = [
        slot
        for slot in range(carried)
        if trace.outputs[slot] != trace.inputs[slot] and trace.inputs[slot].node.size
    ]
    outputs = {slot: trace.outputs[slot] for slot in written}
    outputs |= dict(enumerate(trace.outputs[carried:], first_output))
    looping = phase.mode in ("scan", "repeat")
    varying = [*written, *phase.scanned] if looping else range(len(trace.inputs))
    layout = Layout(list(outputs.values()), {trace.inputs[i].node for i in varying}, vector_bytes)
    loops = sorted(schedule(layout), key=lambda loop: loop.head in layout.varying)
    memory = Memory(loops, layout, dict(zip(layout.results, outputs, strict=True)))

    names: dict[str, str] = {}
    once: list[str] = []
    each_step: list[str] = []
    for loop in loops:
        function = emit(loop, layout, memory)
        name = names.setdefault(function.text, f"{loop.head.kind}{len(names)}")
        calls = each_step if loop.head in layout.varying else once
        calls.append(f"{name}({function.arguments});")
    for node, slot in memory.late:
        size = node.size * node.dtype.itemsize
        each_step.append(
            f"__builtin_memcpy(slots[{slot}], arena + {memory.homes[node].offset}, {size});"
        )
    source = [
        '#include "driver.h"',
        *(f"LOOP {name}{text}" for text, name in names.items()),
        *["static void prepare(char* const* slots, char* arena) {", *once, "}"],
        *["static void step(char* const* slots, char* arena) {", *each_step, "}"],
    ]
    flops = sum(node.flops for node in layout.nodes)
    return Program("\n".join(source) + "\n", memory.arena_bytes, written, flops)
