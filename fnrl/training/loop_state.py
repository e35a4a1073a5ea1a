"""The one tree that holds everything that moves in a shard, and its form in a checkpoint."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnrl.core import random
from fnrl.core.torch_private import copy_each
from fnrl.core.tree import from_named, leaves, named_leaves, tree_map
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

    @property
    def stored_frames(self) -> tuple[Ring, ...]:
        """The rings of frames that outlast an iteration."""
        return self.frames.rings if self.frames and self.buffers else ()

    def with_buffer(self, name: str, ring: Ring) -> "LoopState":
        return self._replace(buffers=self.buffers | {name: ring})

    def snapshot(self) -> dict[str, Tensor]:
        """All but replay, its frames and its samplers, of which a checkpoint writes only parts."""
        return named_leaves(self._stored())

    def restored(self, stored: Mapping[str, Tensor]) -> "LoopState":
        loop = from_named(self._stored(), stored)
        alive = loop.diverged_at == NEVER
        return loop._replace(alive=alive, buffers=self.buffers, frames=self.frames)

    def _stored(self) -> "LoopState":
        return self._replace(alive=(), buffers={}, frames=(), samplers=())  # type: ignore[arg-type]


class Backup:
    """Copies what a rollout changes, to go back to if an environment fails."""

    _loop: LoopState | None = None  # a recording keeps one, so walking its tree once is enough
    _leaves: tuple[list[Tensor], list[Tensor]]

    def of(self, loop: LoopState) -> Any:
        """Its collectors, and its counts of stored frames. The next call may overwrite them."""
        if loop is self._loop:
            copy_each(*self._leaves)
        else:
            part = loop.collectors, [ring.added for ring in loop.stored_frames]
            self._loop, self._copy = loop, tree_map(torch.clone, part)
            self._leaves = leaves(self._copy), leaves(part)
        return self._copy


def next_key(stream: Tensor) -> tuple[Tensor, Tensor]:
    """The stream's next position, and a key to use now."""
    return stream + 1, random.fold_in(stream, 0)


def is_finite(state: Any) -> Tensor:
    finite = [leaf.flatten().isfinite().all() for leaf in leaves(state) if leaf.is_floating_point()]
    return torch.stack(finite).all()


def freeze(
    health: tuple[Tensor, Tensor], state: Any, steps: Tensor
) -> tuple[tuple[Tensor, Tensor], tuple[()]]:
    """The phase that moves `alive` and `diverged_at`, once a member's state is not finite."""
    alive, diverged_at = health[0] & is_finite(state), health[1]
    return (alive, torch.where(~alive & (diverged_at == NEVER), steps, diverged_at)), ()
