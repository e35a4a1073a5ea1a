"""Philosophers: a queue of spare critics that imitate the critic, and take its place in turn."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnrl.core.tree import select, stack, take, tree_map
from fnrl.kernels.losses import mse
from fnrl.nets.net import Net
from fnrl.optim.learner import Learner, gradient


def newcomer(critic: Net, key: Tensor) -> Net:
    """An untrained MLP like `critic`. It starts uniform, since orthogonal weights need a QR."""
    head: Any = critic.architecture
    return replace(critic, weights=replace(head.body, output_gain=None).init(key))


class Philosophers(NamedTuple):
    """`queue` holds them along a leading axis, oldest first. `updates` counts finished updates."""

    queue: Learner
    updates: Tensor

    @classmethod
    def of(cls, nets: list[Net]) -> "Philosophers":
        return cls(stack([Learner.of(net) for net in nets]), torch.tensor(0))

    def imitate(
        self, obs: Tensor, value: Tensor, lr: Tensor, max_grad_norm: Tensor | None
    ) -> tuple["Philosophers", Tensor]:
        """One Adam step each on `mse(P(obs), value)`, and the sum of those losses."""

        def step(learner: Learner) -> tuple[Learner, Tensor]:
            grads, loss, _ = gradient(lambda net: (mse(net(obs), value), ()), learner.params)
            return learner.step(grads, lr, max_grad_norm)[0], loss

        queue, losses = torch.func.vmap(step)(self.queue)
        return self._replace(queue=queue), losses.sum()

    def rotate(
        self, critic: Learner, fresh: Net, every: int
    ) -> tuple["Philosophers", Learner, Tensor]:
        """End an update. Gives the philosophers, the critic, and whether it was replaced.

        After each `every`-th, the oldest becomes the critic, with its Adam state, and `fresh`
        joins the back.
        """
        updates = self.updates + 1
        due = updates % every == 0
        shifted = tree_map(
            lambda rows, new: torch.cat([rows[1:], new[None]]), self.queue, Learner.of(fresh)
        )
        philosophers = Philosophers(select(due, shifted, self.queue), updates)
        return philosophers, select(due, take(self.queue, 0), critic), due
