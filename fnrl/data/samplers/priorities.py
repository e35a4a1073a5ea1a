"""Proportional prioritised replay (Schaul et al. 2016).

p[i] = (|td_error[i]| + FLOOR)^alpha,    P(i) = p[i] / sum(p),    weight[i] = (N P(i))^-beta
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from fnrl.core import random
from fnrl.data.samplers import sum_tree
from fnrl.data.samplers.base import WEIGHT, Replay, Sampler
from fnrl.data.transition import Transition

FLOOR = 1e-6


class Priorities(NamedTuple):
    tree: sum_tree.Tree
    highest: Tensor  # of all so far; a new row gets it


@dataclass(frozen=True)
class Prioritized(Sampler):
    """Beta rises linearly to 1 over `schedule_steps`."""

    _ignores_nan: ClassVar[bool] = True

    buffer_size: int

    def init(self, capacity: int) -> Priorities:
        return Priorities(sum_tree.empty_tree(capacity, self.buffer_size), torch.tensor(1.0))

    def add(self, state: Priorities, replay: Replay, number: Tensor) -> Priorities:
        place, every = replay.place(number), torch.ones_like(number, dtype=torch.bool)
        tree = sum_tree.with_values(state.tree, place, state.highest, every, replay._put)
        return state._replace(tree=tree)

    def sample(
        self, state: Priorities, replay: Replay, key: Tensor, batch: Transition
    ) -> Transition:
        size = replay.newest - replay.oldest + 1
        place, priority = sum_tree.draw(state.tree, key, len(batch.reward), size)
        rows = replay.read(replay._number_at(place))
        beta = 1 - (1 - replay.settings["priority_beta"]) * replay.remaining
        weight = _power(priority * (size / sum_tree.total(state.tree)), -beta)
        return rows._replace(extras=rows.extras | {WEIGHT: weight})

    def feedback(
        self, state: Priorities, replay: Replay, number: Tensor, td_error: Tensor
    ) -> Priorities:
        """A row keeps its priority if its error is not finite."""
        priority = _power(td_error.abs() + FLOOR, replay.settings["priority_alpha"])
        # A row that was drawn twice is written once, or a GPU would keep either value.
        order = (number * random.GOLDEN).argsort(stable=True)  # spread keys sort in linear time
        place = replay.place(number[order])
        is_last = torch.cat([place[:-1] != place[1:], torch.ones_like(place[:1], dtype=torch.bool)])
        priority, written = priority[order], is_last & td_error[order].isfinite()
        tree = sum_tree.with_values(state.tree, place, priority, written, replay._put)
        return Priorities(tree, state.highest.maximum(torch.where(written, priority, 0.0).amax()))


def _power(base: Tensor, exponent: Tensor | float) -> Tensor:
    """`exp` and `log` are vectorised, and `pow` is not."""
    return (exponent * base.log()).exp()
