"""This machine's GPUs, and their memory."""

import gc
import os

import torch

from fnrl.core.errors import causes
from fnrl.engine.cuda.graphs import destroy_unused_graphs

_OUT_OF_MEMORY = ("out of memory", "STATUS_ALLOC_FAILED", "can't allocate memory")


def visible_gpus() -> list[str]:
    """The value of `CUDA_VISIBLE_DEVICES` that gives a new process each one of this one's GPUs."""
    count, named = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in (named.split(",") if named else map(str, range(count)))][
        :count
    ]


def release_memory() -> None:
    """Give back what earlier trainers held. Torch keeps freed blocks, which then count as used."""
    gc.collect()  # a trainer and its compiled phases refer to each other
    destroy_unused_graphs()
    torch.cuda.empty_cache()


def free_memory(device: torch.device | str = "cuda") -> int:
    release_memory()
    return torch.cuda.mem_get_info(device)[0]


def is_out_of_memory(error: Exception) -> bool:
    """Torch's allocators, CUDA and cuBLAS each say so their own way, and Dynamo wraps it."""
    return any(
        isinstance(cause, RuntimeError) and any(words in str(cause) for words in _OUT_OF_MEMORY)
        for cause in causes(error)
    )
