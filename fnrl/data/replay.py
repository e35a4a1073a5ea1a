"""Replay: one ring of rows for each member of a shard, written in place."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnrl.core import random
from fnrl.core.tree import leaves, take, tree_map


class Ring(NamedTuple):
    """One member's replay, as a phase reads it.

    Attributes:
        rows: a tree of `[capacity + 1, ...]`. Row `i` of all that were ever added is at
            `i % capacity`. The spare last row takes masked writes and is never read.
        added: how many rows were ever added.
    """

    rows: Any
    added: Tensor

    @property
    def capacity(self) -> int:
        return len(leaves(self.rows)[0]) - 1

    @property
    def size(self) -> Tensor:
        return self.added.clamp(max=self.capacity)

    def including(self, rows: Any) -> "Ring":
        """With `[N, ...]` more rows, up to the capacity. Compiled as a carry, it copies nothing."""
        count = len(leaves(rows)[0])
        place = (self.added + torch.arange(count, device=self.added.device)) % self.capacity
        written = tree_map(lambda column, new: column.index_put((place,), new), self.rows, rows)
        return Ring(written, self.added + count)

    def sample(self, key: Tensor, batch_size: int) -> Any:
        """Rows `[batch_size, ...]`, drawn uniformly with replacement."""
        return take(self.rows, random.randint(key, (batch_size,), self.size))


class Replay:
    """The rings of `members` members. Memory is touched only as rows arrive."""

    def __init__(self, example: Any, members: int, capacity: int, device: torch.device) -> None:
        """`example` is a tree with the shapes and dtypes of one row."""
        self.capacity = capacity
        self.rows = tree_map(
            lambda x: torch.empty((members, capacity + 1, *x.shape), dtype=x.dtype, device=device),
            example,
        )
        self.added = torch.zeros(members, dtype=torch.int64, device=device)
        self._columns = leaves(self.rows)
        self._members = torch.arange(members, device=device)[:, None]
        self._cursor: int | None = 0  # the value of `added`, while it is the same for all members
        for column in self._columns:
            column[:, 0] = 0  # what sampling an empty ring gives

    @property
    def rings(self) -> Ring:
        """The argument for a phase."""
        return Ring(self.rows, self.added)

    @rings.setter
    def rings(self, rings: Ring) -> None:
        """Take back rings that a phase has written to."""
        if rings.rows is not self.rows:
            self.rows, self._columns = rings.rows, leaves(rings.rows)
        self.added, self._cursor = rings.added, None

    def add(self, rows: Any, where: Tensor | None = None) -> None:
        """Append `[members, N, ...]` rows, or only those with `where` `[members, N]` set."""
        new = leaves(rows)
        count = new[0].shape[1]
        if where is None and self._cursor is not None:
            start = self._cursor % self.capacity
            if start + count <= self.capacity:
                for column, values in zip(self._columns, new, strict=True):
                    column.narrow(1, start, count).copy_(values)
                self.added += count
                self._cursor += count
                return
        self._cursor = self._cursor + count if where is None and self._cursor is not None else None
        self._scatter(new, new[0].new_ones(new[0].shape[:2]).bool() if where is None else where)

    def set_added(self, added: Tensor) -> None:
        """Take up stored counts `[members]`, after `rows` has been filled from a checkpoint."""
        self.added.copy_(added)
        self._cursor = int(added[0]) if bool((added == added[0]).all()) else None

    def _scatter(self, new: list[Tensor], where: Tensor) -> None:
        number = self.added[:, None] + where.cumsum(1) - 1
        self.added += where.sum(1)
        kept = where & (number >= self.added[:, None] - self.capacity)
        place = torch.where(kept, number % self.capacity, self.capacity)
        for column, values in zip(self._columns, new, strict=True):
            column[self._members, place] = values
