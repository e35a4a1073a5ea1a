"""The replay loop for a `train_freq` that counts episodes.

Members step in lockstep, but their episodes end at different times. So each keeps a debt of
updates, and all debts are paid before the next step, in rounds that move only the debtors.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnrl.algorithms.base import OffPolicy
from fnrl.core.call import Masked
from fnrl.data.transition import Transition
from fnrl.training.replay import ReplayTrainer, as_rows


class Debt(NamedTuple):
    """The episodes and steps since a member last fell due, and the updates that it owes."""

    episodes: Tensor
    steps: Tensor
    updates: Tensor


def _pay_one(debt: Debt) -> tuple[Debt, Tensor]:
    owing = debt.updates > 0
    return debt._replace(updates=debt.updates - owing.long()), owing


class EpisodicTrainer(ReplayTrainer[OffPolicy]):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.debt = Debt(*(torch.zeros_like(self.sampling) for _ in Debt._fields))

    @staticmethod
    def rollout_steps(algo: OffPolicy) -> int:
        return 1

    def learn(self, rollout: Transition) -> None:
        self.store(as_rows(rollout))
        self.observe(rollout)
        self.debt, owed = self.call.step(self.incur, self.debt, self.state, rollout)
        for _ in range(int(owed.max())):
            self.debt, owing = self.call.step(_pay_one, self.debt)
            self.update_from_replay(Masked(self.call, owing))

    def incur(self, debt: Debt, state: Any, rollout: Transition) -> tuple[Debt, Tensor]:
        """Count one step of every environment. Gives the updates that are then owed."""
        algo = self.algo
        episodes = debt.episodes + (rollout.terminated | rollout.truncated).sum()
        steps = debt.steps + algo.num_envs
        rounds = episodes // algo.train_freq  # above 1 if several environments end together
        added = steps * (rounds > 0) if algo.gradient_steps < 0 else rounds * algo.gradient_steps
        updates = debt.updates + added * (state.experience.steps > algo.learning_starts)
        return Debt(episodes % algo.train_freq, steps * (rounds == 0), updates), updates

    def kept(self) -> tuple[str, ...]:
        return (*super().kept(), "debt")
