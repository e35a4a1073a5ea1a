"""Work over all the rows that a replay holds, at a cost that ignores its capacity.

Compiled shapes are fixed, so phases see chunks of one size, and the number of chunks follows the
rows present. Sums and searches along whole columns are plain batched torch calls.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fnrl.core import random
from fnrl.data.replay import Ring
from fnrl.engine.eager import vmapped

CHUNK_ROWS = 512
HOLDOUT_BLOCK = 10  # one row in this many is held out
MOST_HELD_OUT = 5_000
RESOLUTION = 2**27  # of a weighted draw


def present_rows(replay: Ring) -> Tensor:
    """`[size]`: the places that hold a row, in a replay whose members all got equally many."""
    return torch.arange(min(int(replay.added[0]), replay.capacity), device=replay.added.device)


def holdout_split(replay: Ring) -> tuple[Tensor, Tensor]:
    """The places of the training rows, and of the held-out ones.

    One row of each ten that arrive is held out, until `MOST_HELD_OUT` newer ones take over. The
    model trains on from fit to fit, so the choice depends only on a row's number: a row that has
    been trained on is never held out later.
    """
    added, places = int(replay.added[0]), present_rows(replay)
    blocks = -(-added // HOLDOUT_BLOCK)
    block = torch.arange(max(0, blocks - MOST_HELD_OUT), blocks, device=places.device)
    number = HOLDOUT_BLOCK * block + random.fold_in(block, "holdout") % HOLDOUT_BLOCK
    held = number[(number >= added - len(places)) & (number < added)] % replay.capacity
    return places[torch.ones_like(places, dtype=torch.bool).index_fill(0, held, False)], held


def for_each_row(work: Callable[[Tensor], Tensor], places: Tensor, members: int) -> Tensor:
    """`[members, N, ...]` for `places` `[N]`, from `work` on `[members, CHUNK_ROWS]` at a time."""
    padded = torch.cat([places, places[:1].expand(-len(places) % CHUNK_ROWS)])
    chunks = [work(chunk.repeat(members, 1)) for chunk in padded.split(CHUNK_ROWS)]
    return torch.cat(chunks, 1)[:, : len(places)]


def shares(weights: Tensor) -> Tensor:
    """`[members, N]` in float64, each row summing to 1. Zero or non-finite totals give 1 / N."""
    total = weights.double().sum(1, keepdim=True)
    return torch.where((total > 0) & total.isfinite(), weights / total, 1 / weights.shape[1])


class Lottery:
    """Draws from `places` `[N]` with replacement, in proportion to `weights` `[members, N]`."""

    def __init__(self, places: Tensor, weights: Tensor) -> None:
        self._places = places
        self._cumulative = shares(weights).cumsum(1)

    def draw(self, keys: Tensor, *shape: int) -> Tensor:
        """`[members, *shape]`."""
        tickets = vmapped(lambda key: random.randint(key, shape, RESOLUTION).flatten(), keys)
        points = (tickets.double() + 0.5) / RESOLUTION * self._cumulative[:, -1:]
        return self._places[torch.searchsorted(self._cumulative, points)].unflatten(1, shape)


def key_table(keys: Tensor, label: str, *shape: int) -> Tensor:
    """`[members, *shape]` independent keys."""
    return vmapped(lambda key: random.bits(key, shape), random.fold_in(keys, label))
