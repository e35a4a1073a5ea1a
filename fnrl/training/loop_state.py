"""The one tree that holds everything that moves in a shard, and its form in a checkpoint."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnrl.core import random
from fnrl.core.tree import from_named, named_leaves
from fnrl.data.frames import Frames
from fnrl.data.replay import Ring

NEVER = torch.iinfo(torch.int64).max


class LoopState(NamedTuple):
    """Every tensor leads with the member axis. The fields' names are those of the stored format.

    Attributes:
        state: the agents.
        collectors: for each task, its acting, its running episodes and any tensor environments.
        sampling: the place in the stream of the updates' randomness.
        alive: false once a member is frozen.
        diverged_at: the step at which it was frozen, or `NEVER`.
        buffers: replay by name.
        frames: the images that rollouts and replay point to.
        debt: the episodic loop's own.
        fitting, fresh: the model-based loop's own.
        samplers: their states, by name.
    """

    state: Any
    collectors: tuple[Any, ...]
    sampling: Tensor
    alive: Tensor
    diverged_at: Tensor
    buffers: dict[str, Ring]
    frames: Frames | tuple[()] = ()
    debt: Any = ()
    fitting: Any = ()
    fresh: Any = ()
    samplers: Any = ()

    def with_buffer(self, name: str, ring: Ring) -> "LoopState":
        return self._replace(buffers=self.buffers | {name: ring})

    def snapshot(self) -> dict[str, Tensor]:
        """All but replay, its frames and its samplers, of which a checkpoint writes only parts."""
        return named_leaves(self._stored())

    def restored(self, stored: Mapping[str, Tensor]) -> "LoopState":
        loop = from_named(self._stored(), stored)
        return loop._replace(
            alive=loop.diverged_at == NEVER,
            buffers=self.buffers,
            frames=self.frames,
            samplers=self.samplers,
        )

    def _stored(self) -> "LoopState":
        return self._replace(alive=(), buffers={}, frames=(), samplers=())  # type: ignore[arg-type]


def next_key(stream: Tensor) -> tuple[Tensor, Tensor]:
    """The stream's next position, and a key to use now."""
    return stream + 1, random.fold_in(stream, 0)
