"""Checks, on a machine without a GPU, that phases would run on one."""

import traceback
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fnrl import engine
from fnrl.core.errors import FnrlError
from fnrl.core.torch_private import DispatchMode
from fnrl.core.tree import leaves
from fnrl.engine.compiled import CompiledCall
from fnrl.engine.inductor import Stepwise, fake_trace, in_place_step, matmul_flops, with_mask
from fnrl.engine.phase import Compilation, Phase

ELSEWHERE = torch.device("meta")


def rehearsal(device: torch.device | str = "cpu") -> CompiledCall:
    """A `Call` that traces each phase as for a GPU, on fake tensors of another device.

    It refuses a phase that reads a value, or that makes or uses a CPU tensor. Then it runs the
    phase uncompiled on `device`: `"cpu"` gives real results, and `"meta"` also makes any read of
    a value between the phases fail.
    """
    return CompiledCall(_rehearse, torch.device(device))


def _rehearse(phase: Phase, examples: Sequence[Tensor], masked: bool) -> Stepwise:
    step = in_place_step(phase, masked)

    def watched(*tensors: Tensor) -> Sequence[Tensor]:
        with _OneDevice(phase.name):
            return step(*tensors)

    graph = fake_trace(watched, with_mask(examples, masked), ELSEWHERE)
    flops = matmul_flops(graph) // len(examples[0])
    return Stepwise(phase, step, Compilation(phase.name, "rehearsal", 0, 0, False, flops))


class _OneDevice(DispatchMode):
    """A CPU tensor with axes either fails on a GPU or is copied there, which a graph cannot do."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(isinstance(x, Tensor) and x.is_cpu and x.ndim for x in leaves((args, kwargs))):
            ours = (__file__, *torch.__path__, *engine.__path__)
            *_, frame = (f for f in traceback.extract_stack() if not f.filename.startswith(ours))
            raise FnrlError(
                f"{frame.filename}:{frame.lineno}: {self._name} uses a CPU tensor; "
                "make it with device=x.device"
            )
        return func(*args, **(kwargs or {}))
