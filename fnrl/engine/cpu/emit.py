"""Writes the C++ function of one loop."""

import json

from fnrl.engine.cpu.arena import WORDS, call_to_torch
from fnrl.engine.cpu.body import Body
from fnrl.engine.cpu.graph import Node
from fnrl.engine.cpu.kernel_calls import emit_contraction, emit_product, emit_rows, emit_transpose
from fnrl.engine.cpu.layout import Layout
from fnrl.engine.cpu.memory import Memory
from fnrl.engine.cpu.nests import emit_elementwise, emit_reduction
from fnrl.engine.cpu.scans import emit_loop, emit_part
from fnrl.engine.cpu.schedule import Loop


def emit(loop: Loop, layout: Layout, memory: Memory, parts: int) -> tuple[str, str]:
    """`(parameters) { statements }`, which equal loops share, and the arguments of this call."""
    body = Body(loop, layout, memory, parts)
    if loop.head in layout.products:
        lines = emit_product(loop, body, layout)
    elif loop.head.kind == "reduce":
        lines = emit_reduction(loop, body, layout)
    elif loop.head.kind == "contraction":
        lines = emit_contraction(loop.head, body, layout)
    elif loop.head.kind == "torch":
        lines = _call_to_torch(loop.head, body)
    elif loop.head.kind == "loop":
        lines = emit_loop(loop.head, body)
    elif loop.head.kind == "part":
        lines = emit_part(loop.head, body)
    elif loop.head.kind == "rows":
        lines = emit_rows(loop, body)
    else:
        for write in loop.writes:
            body.store(write)
        lines = emit_transpose(loop, body) or emit_elementwise(loop, body, layout)
    parameters = ", ".join(f"{ctype}* {name}" for (ctype, _), name in body.pointers.items())
    text = "\n".join([f"({parameters}) {{", *lines, "}"])
    return text, ", ".join(address for _, address in body.pointers)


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
