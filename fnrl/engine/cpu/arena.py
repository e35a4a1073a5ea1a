"""Scratch memory for compiled phases, and the way from them back to one of torch's operators.

Generated code finds two words just before the arena: the address of `_call_torch`, and a count of
the calls that began and did not end. No exception can pass through C, so one waits for `check`.
"""

import ctypes
import json
import threading
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fnrl.engine.cpu.layout import CACHE_LINE

aten = torch.ops.aten


class _Arena(threading.local):
    """Shared by the phases that one thread runs."""

    size = -1
    error: BaseException | None = None

    def address(self, size: int) -> int:
        if size > self.size:
            self._memory = torch.zeros(size + 2 * CACHE_LINE, dtype=torch.uint8, device="cpu")
            self._address = (self._memory.data_ptr() // CACHE_LINE + 2) * CACHE_LINE
            self.words = (ctypes.c_int64 * 2).from_address(self._address - 16)
            self.words[0] = ctypes.cast(_call_torch, ctypes.c_void_p).value or 0
            self.size = size
        return self._address

    def check(self) -> None:
        """Raise what a call to torch raised. Only an interrupt can come before it is caught."""
        if self.words[1]:
            error, self.error, self.words[1] = self.error, None, 0
            raise error or KeyboardInterrupt


arena = _Arena()
_parsed = cache(json.loads)


@ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.POINTER(ctypes.c_void_p))
def _call_torch(description: bytes, pointers: Any) -> None:
    try:
        (part, *settings), dtype, forms = _parsed(description)
        result, a, b = (_tensor(pointers[i], dtype, *form) for i, form in enumerate(forms))
        result.copy_(_convolve(part, result, _channels_last(a), _channels_last(b), *settings))
        arena.words[1] -= 1
    except BaseException as error:
        arena.error = error


def _tensor(address: int, name: str, shape: list[int], steps: list[int]) -> Tensor:
    dtype = getattr(torch, name)
    count = 1 + sum((size - 1) * step for size, step in zip(shape, steps, strict=True))
    memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).as_strided(shape, steps)


def _channels_last(x: Tensor) -> Tensor:
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def _convolve(part: str, like: Tensor, a: Tensor, b: Tensor, spatial: Any, groups: int) -> Tensor:
    """`part` names the array of a convolution that is wanted, and `a` and `b` are the others."""
    settings = *spatial, False, [0] * (a.ndim - 2), groups
    if part == "y":
        return aten.convolution(a, b, None, *settings)
    y, x, w = (a, like, b) if part == "x" else (b, a, like)
    wanted = [part == "x", part == "w", False]
    return aten.convolution_backward(y, x, w, None, *settings, wanted)[wanted.index(True)]
