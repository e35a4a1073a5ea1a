"""The settings of torch on which a result's bits depend."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def reproducible(dtype: str) -> Iterator[None]:
    """One thread, since sums differ with the number of threads, and the run's precision."""
    before = torch.get_num_threads(), torch.get_default_dtype()
    torch.set_num_threads(1)
    torch.set_default_dtype(getattr(torch, dtype))
    try:
        yield
    finally:
        torch.set_num_threads(before[0])
        torch.set_default_dtype(before[1])
