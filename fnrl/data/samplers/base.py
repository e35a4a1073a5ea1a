"""`Sampler`: how a batch is drawn from replay. `Replay` is what one sees of it."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from fnrl.core.tree import take
from fnrl.data.frames import Frames, with_flat_observations
from fnrl.data.replay import Put, Ring
from fnrl.data.transition import Transition

# What samplers keep in a batch's `extras`, each `[B]`.
NUMBER, DISCOUNT, WEIGHT = "number", "discount", "weight"


@dataclass(frozen=True, eq=False)
class Replay:
    """One member's replay. Rows are numbered from 0, in the order in which they were added.

    Attributes:
        num_envs: the step that follows row `i` in its environment is row `i + num_envs`.
        settings: the member's swept settings.
        remaining: `[]`, the share of `schedule_steps` still to come.
    """

    num_envs: int
    settings: dict[str, Tensor]
    remaining: Tensor
    _ring: Ring
    _frames: Frames | tuple[()] = ()
    _put: Put = Tensor.index_put
    _reward_limit: Tensor | float = math.inf  # at which `normalize_reward` clamps a step's

    @property
    def oldest(self) -> Tensor:
        """`[]`: the number of the oldest row that is still held."""
        return self._ring.added - self._ring.size

    @property
    def newest(self) -> Tensor:
        return self._ring.added - 1

    def place(self, number: Tensor) -> Tensor:
        """Where a row lies, from 0 to `capacity - 1`. Use it to index a table of your own."""
        capacity = self._ring.capacity
        offset = self._held(number) - self.oldest // capacity * capacity
        return torch.where(offset < capacity, offset, offset - capacity)  # `%` does not vectorise

    def read(self, number: Tensor) -> Transition:
        """The rows `[...]`, with `extras["number"]`. One that is not held gives the nearest."""
        return with_flat_observations(self._stored(number), self._frames)

    def _stored(self, number: Tensor) -> Transition:
        """The same, with images left as the numbers of their frames."""
        rows = take(self._ring.rows, self.place(number))
        return rows._replace(extras=rows.extras | {NUMBER: self._held(number)})

    def _held(self, number: Tensor) -> Tensor:
        return number.minimum(self.newest).maximum(self.oldest)

    def _number_at(self, place: Tensor) -> Tensor:
        number = place + self.oldest // self._ring.capacity * self._ring.capacity
        return torch.where(number < self.oldest, number + self._ring.capacity, number)


class Sampler:
    """Pure functions of one member's replay, and of a state that checkpoints hold.

    Override those that you need. They follow the rules of a phase.
    """

    # If so, `feedback` needs no mask, which would cost a pass over its state on a GPU.
    _ignores_nan: ClassVar[bool] = False

    def init(self, capacity: int) -> Any:
        """The first state, a tree of tensors, for a replay of `capacity` rows."""
        return ()

    def add(self, state: Any, replay: Replay, number: Tensor) -> Any:
        """The state after the rows `number` `[steps * num_envs]` have entered replay."""
        return state

    def sample(self, state: Any, replay: Replay, key: Tensor, batch: Transition) -> Transition:
        """`batch` `[B]`, changed or replaced by other rows. The first sampler gets uniform ones.

        `extras["weight"]` multiplies a row's gradient, and `extras["discount"]` replaces gamma.
        """
        return batch

    def feedback(self, state: Any, replay: Replay, number: Tensor, td_error: Tensor) -> Any:
        """The state after an update found `|q - target|` `[B]` for the rows `number` `[B]`."""
        return state


def overrides(sampler: Sampler, method: str) -> bool:
    return getattr(type(sampler), method) is not getattr(Sampler, method)
