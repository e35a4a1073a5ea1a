"""The settings of torch on which a result's bits depend."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch


def tf32_is_asked_for() -> bool:
    """Whether the caller has let CUDA round the operands of float32 products to ten bits."""
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


@contextmanager
def reproducible(
    dtype: str, device: torch.device | str = "cpu", tf32: bool = False
) -> Iterator[None]:
    """The run's precision, new tensors on the CPU, and one thread, since sums differ with more.

    On a GPU, cuDNN must not choose its methods by timing them, nor use TF32 as it does by default.
    """
    with ExitStack() as undo:
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_num_threads(1)
        torch.set_default_dtype(getattr(torch, dtype))
        if torch.get_default_device().type != "cpu":
            undo.enter_context(torch.device("cpu"))
        if torch.device(device).type == "cuda":
            undo.enter_context(_cuda_switches(tf32))
        yield


@contextmanager
def _cuda_switches(tf32: bool) -> Iterator[None]:
    """Torch has older and newer switches for TF32. Inductor reads both, so they must agree.

    An older one also sets the newer ones, and cannot be read once they disagree.
    """
    backends: Any = torch.backends
    cudnn = backends.cudnn
    with ExitStack() as undo:
        for newer in (backends.cuda.matmul, backends.mkldnn.matmul, cudnn.conv, cudnn.rnn):
            undo.callback(setattr, newer, "fp32_precision", newer.fp32_precision)
        precision, allowed = "highest", True  # as torch starts
        with suppress(RuntimeError):
            precision = torch.get_float32_matmul_precision()
        with suppress(RuntimeError):
            allowed = cudnn.allow_tf32
        undo.callback(torch.set_float32_matmul_precision, precision)
        torch.set_float32_matmul_precision("high" if tf32 else "highest")
        for name, before, value in [
            ("allow_tf32", allowed, tf32),
            ("benchmark", cudnn.benchmark, False),
            ("deterministic", cudnn.deterministic, True),
        ]:
            undo.callback(setattr, cudnn, name, before)
            setattr(cudnn, name, value)
        yield
