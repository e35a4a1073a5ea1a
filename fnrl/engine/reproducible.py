"""The settings of torch on which a result's bits depend."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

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
            matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
            # The older switches set the newer ones too, and Inductor reads both.
            for switches, name, before, value in [
                (matmul, "allow_tf32", tf32_is_asked_for(), tf32),
                (cudnn, "allow_tf32", cudnn.conv.fp32_precision == "tf32", tf32),  # type: ignore[attr-defined]
                (cudnn, "benchmark", cudnn.benchmark, False),
                (cudnn, "deterministic", cudnn.deterministic, True),
            ]:
                undo.callback(setattr, switches, name, before)
                setattr(switches, name, value)
        yield
