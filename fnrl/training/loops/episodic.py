"""The replay loop for a `train_freq` that counts episodes.

Members step in lockstep, but their episodes end at different times. So each keeps a debt of
updates, and all debts are paid before the next step, in rounds that move only the debtors.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnrl.algorithms.base import OffPolicy
from fnrl.core.call import Call
from fnrl.data.transition import Transition
from fnrl.training.loop_state import LoopState
from fnrl.training.loops.base import Learned, Stage
from fnrl.training.loops.replay import ReplayLoop
from fnrl.training.loops.sampled import SampledLoop


class Debt(NamedTuple):
    """The episodes and steps since a member last fell due, and the updates that it owes."""

    episodes: Tensor
    steps: Tensor
    updates: Tensor


def pay_one(debt: Debt) -> tuple[Debt, Tensor]:
    owing = debt.updates > 0
    return debt._replace(updates=debt.updates - owing.long()), owing


@dataclass(frozen=True)
class EpisodicLoop(ReplayLoop[OffPolicy]):
    @property
    def rollout_steps(self) -> int:
        return 1

    def start(self, loop: LoopState) -> LoopState:
        debt = Debt(*(torch.zeros_like(loop.sampling) for _ in Debt._fields))
        return super().start(loop)._replace(debt=debt)

    def stage(self, steps: int) -> Stage:
        return Stage(self.learn, further=lambda loop: int(loop.debt.updates.max()))

    def learn(self, call: Call, loop: LoopState, rollout: Transition) -> Learned:
        loop, observed = self.remember(call, loop, rollout)
        debt, _ = call.step(self.incur, loop.debt, loop.state, rollout, where=loop.alive)
        return loop._replace(debt=debt), observed

    def incur(self, debt: Debt, state: Any, rollout: Transition) -> tuple[Debt, tuple[()]]:
        """Count one step of every environment."""
        algo = self.algo
        episodes = debt.episodes + (rollout.terminated | rollout.truncated).sum()
        steps = debt.steps + algo.num_envs
        rounds = episodes // algo.train_freq  # above 1 if several environments end together
        added = steps * (rounds > 0) if algo.gradient_steps < 0 else rounds * algo.gradient_steps
        updates = debt.updates + added * (state.experience.steps > algo.learning_starts)
        return Debt(episodes % algo.train_freq, steps * (rounds == 0), updates), ()

    def further_update(self, call: Call, loop: LoopState) -> Learned:
        debt, owing = call.step(pay_one, loop.debt, where=loop.alive)
        return self.update_from_replay(call, loop._replace(debt=debt), owing)


@dataclass(frozen=True)
class SampledEpisodicLoop(EpisodicLoop, SampledLoop):
    """Its batches are drawn by samplers."""
