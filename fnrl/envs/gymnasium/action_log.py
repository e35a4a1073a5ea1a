"""The actions of each environment's current episode, kept so that it can be played again."""

from collections import deque
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

import numpy as np
from gymnasium import spaces

from fnrl.core.spaces import nested, space_leaves
from fnrl.envs.codecs import part_at

MAX_LOGGED_STEPS = 100_000  # a longer episode is not kept, so an endless one cannot fill memory


def kept_steps(lengths: np.ndarray) -> np.ndarray:
    return np.where(lengths <= MAX_LOGGED_STEPS, lengths, 0)


class ActionLog:
    """Each member's latest raw actions, back to the start of its longest current episode."""

    def __init__(self, space: spaces.Space, members: int, envs: int) -> None:
        self._space, (self._paths, parts) = space, zip(*space_leaves(space), strict=True)
        self._is_array = self._paths == ((),)
        self._fields = [f"actions{index}" for index in range(len(parts))]
        # One step is one record, stored as bytes: that is small, and the quickest way to copy.
        formats = [np.dtype((part.dtype, (envs, *part.shape))) for part in parts]
        self._record = np.dtype(list(zip(self._fields, formats, strict=True)))
        self._steps: list[deque[bytes]] = [deque(maxlen=MAX_LOGGED_STEPS) for _ in range(members)]
        self._clock = [0] * members
        self._began = np.zeros((members, envs), np.int64)
        self.mark()

    def mark(self) -> None:
        """The episodes that are current now are kept until the next mark."""
        self._marked = self._clock.copy(), self._began.copy()

    def roll_back(self) -> None:
        (clock, self._began), now = self._marked, self._clock
        self._clock = clock
        for member, steps in enumerate(self._steps):
            for _ in range(min(len(steps), now[member] - clock[member])):
                steps.pop()
            # An episode whose first actions have been pushed out counts as too long to keep.
            is_cut = clock[member] - self._began[member] > len(steps)
            self._began[member, is_cut] -= MAX_LOGGED_STEPS

    def append(self, member: int, action: Any) -> None:
        """Record one step of a member: raw actions `[E, ...]`, nested as the space is."""
        self._clock[member] += 1
        if self._is_array:
            self._steps[member].append(action.tobytes())
        else:
            self._steps[member].append(b"".join(part_at(action, p).tobytes() for p in self._paths))

    def begin(self, member: int, envs: Iterable[int]) -> None:
        """Note that some of a member's environments start a new episode."""
        began, steps = self._began[member], self._steps[member]
        for index in envs:
            began[index] = self._clock[member]
        oldest = min(self._marked[1][member].tolist())
        for _ in range(len(steps) - (self._clock[member] - oldest)):
            steps.popleft()

    def lengths(self) -> np.ndarray:
        """`[M, E]`, the steps so far in each current episode."""
        return np.array(self._clock)[:, None] - self._began

    def kept(self) -> np.ndarray:
        """`[M, E]`: how many actions can be played again. That is all of an episode's, or none."""
        return kept_steps(self.lengths())

    def latest(self, member: int, count: int) -> list[Any]:
        """A member's last `count` steps, oldest first, as `append` took them."""
        records = self._records(self._tail(member, count))
        parts = [records[field].copy() for field in self._fields]
        steps = (dict(zip(self._paths, step, strict=True)) for step in zip(*parts, strict=True))
        return [nested(self._space, step) for step in steps]

    def dump(self) -> dict[str, np.ndarray]:
        """The episodes' lengths, and the members' steps `[steps, E, ...]` laid end to end."""
        counts = self.kept().max(1).tolist()
        records = self._records(s for m, count in enumerate(counts) for s in self._tail(m, count))
        actions = {field: records[field].copy() for field in self._fields}
        return {"length": self.lengths(), **actions}

    def load(self, arrays: Mapping[str, np.ndarray]) -> None:
        """The inverse of `dump`."""
        self._clock, self._began = [0] * len(self._clock), -arrays["length"]
        fields = [arrays[field] for field in self._fields]
        stored = (b"".join(part.tobytes() for part in step) for step in zip(*fields, strict=True))
        for steps, count in zip(self._steps, self.kept().max(1).tolist(), strict=True):
            steps.clear()
            steps.extend(islice(stored, count))
        self.mark()

    def _tail(self, member: int, count: int) -> Iterable[bytes]:
        return islice(self._steps[member], len(self._steps[member]) - count, None)

    def _records(self, steps: Iterable[bytes]) -> np.ndarray:
        return np.frombuffer(b"".join(steps), self._record)
