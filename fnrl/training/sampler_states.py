"""Samplers' states for a shard. Their tables take memory and disk only as far as they are used."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fnrl.core.tree import from_named, named_leaves, tree_map


def for_members(first: Any, members: int, device: torch.device) -> Any:
    """One member's `first` states, stacked."""

    def stacked(x: Tensor) -> Tensor:
        if device.type == "cpu" and not x.any():  # NumPy's zeros touch no page
            return torch.from_numpy(np.zeros((members, *x.shape), x.numpy().dtype))
        return torch.stack([x.to(device)] * members)

    return tree_map(stacked, first)


def trimmed(states: Any, first: Any) -> Any:
    """Each table up to the last entry that some member has changed from `first`."""

    def used(table: Tensor, initial: Tensor) -> Tensor:
        if not initial.ndim or not initial.numel():
            return table
        initial, changed = initial.to(table.device), torch.zeros_like(table[0], dtype=torch.bool)
        for member in table:
            changed |= member != initial
        return table[:, : int(changed.nonzero()[-1, 0]) + 1 if changed.any() else 1].contiguous()

    return tree_map(used, states, first)


def filled(fresh: Any, stored: Mapping[str, Tensor]) -> Any:
    """Writes `trimmed` states into `fresh` ones, whose tables may be longer than theirs were."""
    used = named_leaves(from_named(fresh, stored))
    for path, table in named_leaves(fresh).items():
        table[tuple(map(slice, used[path].shape))] = used[path]
    return fresh
