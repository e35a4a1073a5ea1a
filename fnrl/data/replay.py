"""Replay: a ring of rows for each member."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnrl.core import random
from fnrl.core.call import Scattering
from fnrl.core.tree import leaves, take, tree_map

Put = Callable[..., Tensor]


class Ring(NamedTuple):
    """One member's replay. For an ensemble, each tensor has a member axis first.

    Attributes:
        rows: a tree of `[capacity + 1, ...]`. Row `i` of all that were ever added is at
            `i % capacity`. The spare last row takes masked writes and is never read.
        added: how many rows were ever added.
    """

    rows: Any
    added: Tensor

    @property
    def capacity(self) -> int:
        return leaves(self.rows)[0].shape[self.added.ndim] - 1

    @property
    def size(self) -> Tensor:
        return self.added.clamp(max=self.capacity)

    def including(self, rows: Any, put: Put, where: Tensor | None = None) -> "Ring":
        """With `[N, ...]` more rows, or only those with `where` `[N]` set."""
        count = len(leaves(rows)[0])
        if where is None:
            number = self.added + torch.arange(count, device=self.added.device)
            added = self.added + count
        else:
            number, added = self.added + where.cumsum(0) - 1, self.added + where.sum()
        place = number % self.capacity
        if where is not None or count > self.capacity:
            kept = number >= added - self.capacity
            place = torch.where(kept if where is None else kept & where, place, self.capacity)
        return Ring(tree_map(lambda old, new: put(old, (place,), new), self.rows, rows), added)

    def sample(self, key: Tensor, batch_size: int) -> Any:
        """Rows `[batch_size, ...]`, drawn uniformly with replacement."""
        return take(self.rows, random.randint(key, (batch_size,), self.size))


def empty_rings(example: Any, members: int, capacity: int, device: torch.device) -> Ring:
    """`example` has the shapes and dtypes of one row. Memory is touched only as rows arrive."""
    rows = tree_map(
        lambda x: torch.empty((members, capacity + 1, *x.shape), dtype=x.dtype, device=device),
        example,
    )
    for column in leaves(rows):
        column[:, 0] = 0  # what sampling an empty ring gives
    return Ring(rows, torch.zeros(members, dtype=torch.int64, device=device))


@Scattering
def append(put: Put, ring: Ring, rows: Any, where: Tensor | None = None) -> tuple[Ring, tuple[()]]:
    """The phase that adds rows."""
    return ring.including(rows, put, where), ()
