"""`call_native(handle, records)`: an operator that gives one member's tensors to a C function.

`handle` is an int64, the address of a struct that starts with the function's own address. The
function takes `(handle, pointers)` and overwrites copies of `records`, which are the results. It
must be pure. If it gives 1, then `arena.error` is raised.
"""

import ctypes
from typing import Any

import torch
from torch import Tensor

from fnrl.engine.cpu.arena import arena

_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)


def _copies(_handle: Tensor, records: list[Tensor]) -> list[Tensor]:
    return [x.clone(memory_format=torch.contiguous_format) for x in records]


def _call_each(handle: Tensor, records: list[Tensor]) -> list[Tensor]:
    """Any axes that `handle` has lead every record too."""
    results = _copies(handle, records)
    arena.address(0)
    for member, address in enumerate(handle.flatten().tolist()):
        starts = [x.data_ptr() + member * x.nbytes // handle.numel() for x in results]
        function = _FUNCTION(ctypes.c_int64.from_address(address).value)
        arena.unfinished.value += function(address, (ctypes.c_void_p * len(starts))(*starts))
        arena.check()
    return results


def _vmapped(info: Any, dims: Any, handle: Tensor, records: list[Tensor]) -> Any:
    def stacked(x: Tensor, dim: int | None) -> Tensor:
        return x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0)

    results = call_native(stacked(handle, dims[0]), [*map(stacked, records, dims[1])])
    return results, [0] * len(results)


_library = torch.library.Library("fnrl", "FRAGMENT")
_library.define("call_native(Tensor handle, Tensor[] records) -> Tensor[]")
_library.impl("call_native", _call_each, "CPU")
_library.impl("call_native", _copies, "Meta")
torch.library.register_vmap("fnrl::call_native", _vmapped, lib=_library)
call_native = torch.ops.fnrl.call_native.default
