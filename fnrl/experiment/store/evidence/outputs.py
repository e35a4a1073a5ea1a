"""A few numbers that stand for tensors, and whether two sets differ by more than rounding."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fnrl.core.tree import leaves

Row = list[float]  # for each tensor, a weighted mean and the mean of its magnitudes
RELATIVE, ABSOLUTE = 1e-4, 1e-6


def pattern(*shape: int, phase: float = 0.0) -> Tensor:
    """Fixed values from -1 to 1, which need no generator."""
    places = torch.arange(math.prod(shape), dtype=torch.float64, device="cpu")
    return torch.sin(2.4 * places + 1 + phase).to(torch.get_default_dtype()).reshape(shape)


def row_of(values: Iterable[Any]) -> Row:
    """One pair for each tree of tensors."""
    row = []
    for tree in values:
        parts = [x.detach().cpu().double().numpy().ravel() for x in leaves(tree)]
        flat = np.nan_to_num(np.concatenate([[], *parts]), posinf=0, neginf=0)
        sums = (flat * np.sin(2.4 * np.arange(len(flat)) + 1)).sum(), np.abs(flat).sum()
        row += [float(f"{np.nan_to_num(total) / max(len(flat), 1):.6g}") for total in sums]
    return row


def are_close(a: Sequence[float], b: Sequence[float]) -> bool:
    if len(a) != len(b):
        return False
    ours, theirs = np.reshape(a, (-1, 2)), np.reshape(b, (-1, 2))
    return bool((np.abs(ours - theirs) <= RELATIVE * ours[:, 1:] + ABSOLUTE).all())
