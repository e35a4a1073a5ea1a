"""The actions of each environment's current episode, kept so that it can be played again."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

MAX_LOGGED_STEPS = 100_000  # a longer episode is not kept, so an endless one cannot fill memory


class ActionLog:
    """Raw actions for a grid of `[members, envs]` environments.

    Attributes:
        length: `[M, E]`, the steps in each current episode. Zero an entry to start a new one.
    """

    def __init__(self, space: spaces.Space, members: int, envs: int) -> None:
        self.length = np.zeros((members, envs), np.int64)
        self._is_dict = isinstance(space, spaces.Dict)
        parts: Any = space if self._is_dict else {"": space}
        self._parts = {
            name: np.zeros((members, envs, 1, *part.shape), part.dtype)
            for name, part in parts.items()
        }
        self._grid = tuple(np.indices((members, envs)))
        self._room = 0  # steps that are sure to fit

    def append(self, action: Any, active: np.ndarray | None) -> None:
        """Record `[M, E, ...]` actions for the members in `active`, or for all."""
        if self._room <= 0:
            self._grow()
        self._room -= 1
        place = (*self._grid, np.minimum(self.length, MAX_LOGGED_STEPS))
        for name, array in self._parts.items():
            array[place] = action[name] if self._is_dict else action
        self.length += 1 if active is None else active[:, None]

    def kept(self) -> np.ndarray:
        """`[M, E]`: how many actions can be replayed. That is all of an episode's, or none."""
        return np.where(self.length <= MAX_LOGGED_STEPS, self.length, 0)

    def at(self, member: int, envs: np.ndarray, steps: np.ndarray) -> Any:
        """One member's actions: row `i` is that of environment `envs[i]` at step `steps[i]`."""
        parts = {name: array[member, envs, steps] for name, array in self._parts.items()}
        return parts if self._is_dict else parts[""]

    def dump(self) -> dict[str, np.ndarray]:
        """The lengths, and the episodes' actions laid end to end."""
        used = self._used()
        actions = {f"actions{i}": array[used] for i, array in enumerate(self._parts.values())}
        return {"length": self.length, **actions}

    def load(self, arrays: Mapping[str, np.ndarray]) -> None:
        """The inverse of `dump`."""
        self.length = arrays["length"].copy()
        self._grow()
        used = self._used()
        for i, array in enumerate(self._parts.values()):
            array[used] = arrays[f"actions{i}"]

    def _capacity(self) -> int:
        return next(iter(self._parts.values())).shape[2]

    def _used(self) -> np.ndarray:
        return np.arange(self._capacity()) < self.kept()[..., None]

    def _grow(self) -> None:
        longest, capacity = int(self.length.max()), self._capacity()
        self._room = 64 + longest // 2
        wanted = min(longest + self._room, MAX_LOGGED_STEPS + 1)
        if wanted > capacity:
            for name, array in self._parts.items():
                padding = [(0, wanted - capacity if axis == 2 else 0) for axis in range(array.ndim)]
                self._parts[name] = np.pad(array, padding)
