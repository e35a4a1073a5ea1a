"""Chooses the `Call` for an ensemble."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fnrl.core.errors import FnrlError
from fnrl.engine.compiled import CompiledCall
from fnrl.engine.cpu.build import find_compiler
from fnrl.engine.cpu.graph import Unsupported
from fnrl.engine.cpu.kernel import Kernel
from fnrl.engine.eager import Eager
from fnrl.engine.inductor import compile_with_inductor
from fnrl.engine.phase import Compiled, Phase


def checked_device(name: Any, here: bool) -> torch.device:
    """The device that `name` means. If it is to be used `here`, it must also exist."""
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise FnrlError(f"device must be 'cpu', 'cuda' or 'cuda:N'; got {name!r}")
    if here and device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise FnrlError(
            f"device is {name!r}, but torch sees {torch.cuda.device_count()} CUDA devices; "
            "use device='cpu', or install a CUDA build of torch"
        )
    return device


def check_compile(compile: object, device: torch.device | str = "cpu") -> None:
    """Refuse a `compile` that means nothing, or that this machine has no compiler for."""
    if compile is not True and compile is not False and compile != "inductor":
        raise FnrlError(f"compile must be True, False or 'inductor'; got {compile!r}")
    if compile and torch.device(device).type == "cpu":
        find_compiler()


def make_call(
    compile: bool | str,
    device: torch.device | str = "cpu",
    on_compile: Callable[[str], object] | None = None,
) -> Eager | CompiledCall:
    """The `Call` that runs phases for stacked members. Its `compilations` list what it built.

    Args:
        compile: False for plain `vmap`; `"inductor"` for `torch.compile`; True for the fastest
            that the device has, which on a CPU is the member-loop kernel.
        on_compile: called with a phase's name as its compilation starts.
    """
    check_compile(compile, device)
    if not compile:
        return Eager()
    device = torch.device(device)
    backend = (
        _kernel_or_inductor if compile is True and device.type == "cpu" else compile_with_inductor
    )
    return CompiledCall(backend, device, on_compile)


def _kernel_or_inductor(phase: Phase, examples: Sequence[Tensor], masked: bool) -> Compiled:
    try:
        return Kernel(phase, examples)
    except Unsupported as missing:
        reason = str(missing)
    compiled = compile_with_inductor(phase, examples, masked)
    compiled.record = replace(compiled.record, fallback=reason)
    return compiled
