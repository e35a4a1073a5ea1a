"""Which kernels the generated code may use on this CPU.

The choice rests on the kind of CPU and never on a timing, so that a resume gives the same bits.
"""

import ctypes
import sys
from typing import Literal, NamedTuple

from fnrl.engine.toolchain import Compiler

Halves = Literal["tiles", "dots"]
ARCH_PRCTL, REQUEST_STATE, TILE_DATA = 158, 0x1023, 18  # of Linux on x86-64


class Target(NamedTuple):
    """Attributes: `halves` multiplies bfloat16: AMX's tiles, or AVX-512's dot products."""

    vector_bytes: int
    skips_zeros: bool = False
    halves: Halves | None = None


def target_of(compiler: Compiler) -> Target:
    width = compiler.vector_bytes
    return Target(width, width >= 32, _halves(compiler.macros) if width == 64 else None)


def _halves(macros: str) -> Halves | None:
    """Intel's dot products are slower than its float32. Only AMD has SSE4a."""
    if "__AMX_BF16__" in macros and sys.platform == "linux":
        return "tiles"
    return "dots" if "__AVX512BF16__" in macros and "__SSE4A__" in macros else None


def tiles_are_granted() -> bool:
    """Linux lets a process use them once it has asked. A virtual machine may refuse."""
    return (
        ctypes.CDLL(None).syscall(*map(ctypes.c_long, (ARCH_PRCTL, REQUEST_STATE, TILE_DATA))) == 0
    )
