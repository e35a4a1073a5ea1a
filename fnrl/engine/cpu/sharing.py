"""Which loops of a phase are shared among threads. `team.py` has the threads.

The code is the same for any number of them, one included.
"""

import math

from fnrl.engine.cpu.arena import WORDS
from fnrl.engine.cpu.body import Body
from fnrl.engine.cpu.schedule import Loop

FEWEST_FLOPS = 2**26  # of one step of a phase, below which all of it stays on one thread
PART_CYCLES = 8000  # the least work that is worth handing over


def most_parts(loop: Loop) -> int:
    """From a rough count of its cycles."""
    head = loop.head
    shape = head.args[0].shape if head.kind == "reduce" and not head.flops else loop.shape
    moved = math.prod(shape) * (len(loop.reads) + len(loop.writes))
    return max(1, (head.flops // 32 + moved // 4) // PART_CYCLES)


def in_parts(body: Body, lines: list[str]) -> list[str]:
    """Statements in which `part` is the thread's own."""
    if body.parts == 1:
        return ["constexpr Part part;", *lines]
    words = body.pointer("i64", WORDS)
    return [f"share({words}, {body.parts}, [=](Part part) LAMBDA {{", *lines, "});"]


def counting(name: str, units: int, step: str = "1") -> str:
    """The head of a loop over this part's share of `units`, each of `step` elements."""
    first, last = (f"part.of({units}).{end} * {step}" for end in ("first", "last"))
    return f"for (i64 {name} = {first}, end = {last}; {name} < end; {name} += {step}) {{"
