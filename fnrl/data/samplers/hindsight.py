"""Hindsight experience replay with the "future" strategy (Andrychowicz et al. 2017)."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fnrl.core import random
from fnrl.data.samplers.base import NUMBER, Replay, Sampler
from fnrl.data.samplers.n_step import discounted_sum, until_first, window
from fnrl.data.transition import Transition

Span = tuple[int, int]
Verdict = tuple[Tensor, Tensor]  # the reward, and whether the episode terminates


class Goals(Protocol):
    """Where an environment's goals lie in the flat observation, and what it pays for them."""

    @property
    def achieved(self) -> Span: ...

    @property
    def desired(self) -> Span: ...

    def judge(self, achieved: Tensor, desired: Tensor, asked: Tensor) -> Verdict:
        """For flat goals `[..., size]`. Only the results where `asked` `[...]` is set count."""


class Ages(NamedTuple):
    """The steps that an episode had taken before each row, and before each environment's next."""

    rows: Tensor
    coming: Tensor


class Relabelled(NamedTuple):
    """A batch with its new goals, which still has the old rewards.

    Attributes:
        achieved, desired, asked: `[2, n, B, ...]`, for `Goals.judge`. Each step of a row's window
            is judged against its new goal, and if it terminated, against its real one.
    """

    batch: Transition
    achieved: Tensor
    desired: Tensor
    asked: Tensor


@dataclass(frozen=True)
class Hindsight(Sampler):
    """A row takes, with chance `ratio / (ratio + 1)`, a goal that its episode went on to achieve.

    Attributes:
        steps: of the n-step return.
        longest: no episode has more rows in replay than this.
    """

    ratio: int
    goals: Goals
    num_envs: int
    steps: int
    longest: int

    def init(self, capacity: int) -> Ages:
        return Ages(*(torch.zeros(size, dtype=torch.int32) for size in (capacity, self.num_envs)))

    def add(self, state: Ages, replay: Replay, number: Tensor) -> Ages:
        rows = replay._stored(number.view(-1, self.num_envs))
        time = torch.arange(len(rows.reward) + 1, device=number.device, dtype=torch.int32)[:, None]
        restarts = torch.where(rows.terminated | rows.truncated, time[1:], -state.coming)
        ages = time - torch.cat([-state.coming[None], restarts]).cummax(0).values
        return Ages(replay._put(state.rows, (replay.place(number),), ages[:-1].flatten()), ages[-1])

    def sample(self, state: Ages, replay: Replay, key: Tensor, batch: Transition) -> Transition:
        relabelled = self.relabel(state, replay, key, batch)
        return rewarded(relabelled, self.goals.judge(*relabelled[1:]), replay.settings["gamma"])

    def relabel(self, state: Ages, replay: Replay, key: Tensor, batch: Transition) -> Relabelled:
        number, achieved, desired = batch.extras[NUMBER], self.goals.achieved, self.goals.desired
        ahead = random.randint(key, number.shape, self._steps_left(state, replay, number) + 1)
        goal = replay.read(number + self.num_envs * ahead).next_obs[:, slice(*achieved)]
        chosen = random.randint(random.fold_in(key, "which"), number.shape, self.ratio + 1) > 0

        def aimed(obs: Tensor) -> Tensor:
            own = torch.where(chosen[:, None], goal, obs[:, slice(*desired)])
            return torch.cat([obs[:, : desired[0]], own, obs[:, desired[1] :]], -1)

        rows, inside = window(replay, number, self.steps)
        after = replay.read(rows.extras[NUMBER]).next_obs
        real, asked = after[..., slice(*desired)], inside & chosen
        return Relabelled(
            batch._replace(obs=aimed(batch.obs), next_obs=aimed(batch.next_obs)),
            torch.stack([after[..., slice(*achieved)]] * 2),
            torch.stack([goal.expand_as(real), real]),
            torch.stack([asked, asked & rows.terminated]),
        )

    def _steps_left(self, state: Ages, replay: Replay, number: Tensor) -> Tensor:
        """`[B]`, by bisection: the row k steps on is in the same episode if its age is >= k."""
        left = torch.zeros_like(number)
        for bit in reversed(range((self.longest - 1).bit_length())):
            further = left + 2**bit
            later = number + self.num_envs * further
            same = (later <= replay.newest) & (state.rows[replay.place(later)] >= further)
            left = torch.where(same, further, left)
        return left


def rewarded(relabelled: Relabelled, verdict: Verdict, gamma: Tensor) -> Transition:
    """A termination stays unless the real goal explains it, and the new goal may add one."""
    batch, (inside, ended), (rewards, reached) = relabelled.batch, relabelled.asked, verdict
    ends = inside & reached[0] | ended & ~reached[1]
    reward, _ = discounted_sum(rewards[0], inside & until_first(ends), gamma)
    terminated = torch.where(inside[0], ends.any(0), batch.terminated)
    return batch._replace(
        reward=torch.where(inside[0], reward, batch.reward),
        terminated=terminated,
        truncated=batch.truncated | batch.terminated & ~terminated,
    )
