"""The environments of an evaluation, which has a cell for each member and episode, `[M, width]`.

On the bridge a few instances can play all the cells in turn. An episode's seed, and the shapes that
the policy sees, do not depend on how many there are. So neither do the results.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fnrl.core.errors import FnrlError, blamed, slot_of
from fnrl.core.tree import tree_map
from fnrl.envs.batch import EnvBatch, episode_seed
from fnrl.envs.gymnasium.maker import NotMade
from fnrl.envs.source import EnvSource

MAKING_SECONDS = 1.0  # to spend on more instances than one for each member


class Table:
    """Open environments at some of the cells.

    Attributes:
        cells: `[M, width]` bool: which.
    """

    def __init__(self, envs: EnvBatch, places: np.ndarray, cells: np.ndarray) -> None:
        """`places`, in the shape of `envs`, has each one's flat cell. Spare ones come last."""
        self._envs, self._places, self.cells = envs, places, cells
        self._index = torch.from_numpy(places).to(envs.observe().device)
        self._cells, self._first = np.unique(places, return_index=True)
        self._is_used = np.isin(np.arange(places.size), self._first).reshape(places.shape)
        rows = np.zeros(cells.size, np.int64)  # an empty cell looks over another's shoulder
        rows[self._cells] = self._first
        self._rows = rows.reshape(cells.shape)
        self._seen = torch.from_numpy(self._rows).to(self._index.device)

    def observe(self) -> Tensor:
        return self._envs.observe().flatten(0, 1)[self._seen]

    def step(self, action: Any, playing: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """By cell: the reward, whether the episode ended, and if so its logged info."""
        active = (playing.ravel()[self._places] & self._is_used).any(1)
        actions = tree_map(lambda x: x.flatten(0, 1)[self._index], action)
        with _blaming_members(self._places // self.cells.shape[1]):
            outcome = self._envs.step(actions, torch.from_numpy(active))
        reward, terminated, truncated, logged = (
            x.flatten(0, 1).numpy(force=True)[self._rows]
            for x in (*outcome[1:], self._envs.logged())
        )
        return reward, terminated | truncated, logged


class EvaluationEnvs:
    """Attributes: `most` caps the live instances on the bridge."""

    def __init__(self, source: EnvSource, processes: int) -> None:
        self._source, self._processes = source, processes
        self._open: Any = None
        self.most: int | None = None

    def tables(self, keys: Tensor, width: int, wanted: np.ndarray) -> Iterator[Table]:
        """With new episodes, in all the cells of the `wanted` members `[M]`."""
        source, grid = self._source, np.arange(len(keys) * width).reshape(-1, width)
        if not wanted.any():
            return
        if source.stepping != "gymnasium":
            with closing(source.open(keys, width, self._processes)) as envs:
                yield Table(envs, grid, wanted[:, None].repeat(width, 1))
            return
        size, streams = source.vector_size or 1, keys.tolist()
        units = grid[wanted].reshape(-1, size)
        if self._open is None:
            affordable = max(len(keys), int(MAKING_SECONDS / max(source.make_seconds, 1e-9)))
            count = min(len(units), affordable, max(1, (self.most or grid.size) // size))
            # If each new instance plays the same episodes, only one instance gives distinct ones.
            self._open = self._opened(1 if source.findings.repeats else count, size, keys)
        count = len(self._open.observe())
        carries_state = source.findings.seed.harm == "resume"  # it would tie a score to the last
        for first in range(0, len(units), count):
            places = np.resize(units[first : first + count], (count, size))
            seeds = [episode_seed(streams[cell // width], cell % width, 0) for cell in places.flat]
            with _blaming_members(places // width):
                self._open.restart(np.reshape(seeds, places.shape), carries_state)
            yield Table(self._open, places, np.isin(grid, places))

    def _opened(self, count: int, size: int, beside: Tensor) -> EnvBatch:
        """Fewer, if the factory cannot make that many."""
        try:
            return self._source.open(torch.arange(count).to(beside), size, self._processes)
        except NotMade:
            if count == 1:
                raise
        return self._opened(count // 2, size, beside)

    def close(self) -> None:
        if self._open is not None:
            self._open.close()
        self._open = None


@contextmanager
def _blaming_members(members: np.ndarray) -> Iterator[None]:
    """`members` has the member whom each row of the batch plays for."""
    try:
        yield
    except FnrlError as error:
        if (slot := slot_of(error)) is not None:
            blamed(error, int(members[slot, 0]))
        raise
