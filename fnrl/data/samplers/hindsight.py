"""Hindsight experience replay with the "future" strategy (Andrychowicz et al. 2017)."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from fnrl.core import random
from fnrl.data.samplers.base import NUMBER, Replay, Sampler
from fnrl.data.samplers.n_step import discounted_sum, until_first, window
from fnrl.data.transition import Transition

Span = tuple[int, int]
Verdict = tuple[Tensor, Tensor]  # the reward, and whether the episode terminates


@dataclass(frozen=True, eq=False)
class Goals(ABC):
    """Where an environment's goals lie in the flat observation, and what it pays for them."""

    achieved: Span
    desired: Span
    knows_endings: bool = field(default=False, kw_only=True)  # it has `compute_terminated`

    @abstractmethod
    def judge(self, achieved: Tensor, desired: Tensor, asked: Tensor) -> Verdict:
        """For flat goals `[..., size]`. Only the results where `asked` `[...]` is set count."""


class Pairs(NamedTuple):
    """The arguments of `Goals.judge`."""

    achieved: Tensor
    desired: Tensor
    asked: Tensor


class Endings(NamedTuple):
    """The least and the most that real goals paid in steps that went on, and the most in any."""

    least: Tensor
    most: Tensor
    best: Tensor

    @classmethod
    def start(cls) -> "Endings":
        return cls(*(torch.tensor(sign * torch.finfo().max) for sign in (1, -1, -1)))

    def including(self, reward: Tensor, terminated: Tensor) -> "Endings":
        return Endings(
            self.least.minimum(torch.where(terminated, self.least, reward).amin()),
            self.most.maximum(torch.where(terminated, self.most, reward).amax()),
            self.best.maximum(reward.amax()),
        )

    def reached(self, reward: Tensor) -> Tensor:
        """Whether a goal that pays `reward` ends the episode.

        It does if no step that paid as much went on, provided that the best step terminated, or
        that the reward is sparse: all the steps that went on paid the same.
        """
        return (reward > self.most) & ((self.best > self.most) | (self.least == self.most))


class Episodes(NamedTuple):
    """What hindsight knows of them.

    Attributes:
        rows, coming: the steps that an episode had taken before each row, and before each
            environment's next.
        endings: they stand in for a `compute_terminated` that the environment lacks.
    """

    rows: Tensor
    coming: Tensor
    endings: Endings


class Relabelled(NamedTuple):
    """A batch with its new goals, which still has the old rewards and endings.

    Attributes:
        pairs: `[3, n, B, ...]`: each step of a row's window with its new goal, then `real_pairs`.
        paid, terminated: `[n, B]`, as those steps had them.
    """

    batch: Transition
    pairs: Pairs
    paid: Tensor
    terminated: Tensor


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

    def init(self, capacity: int) -> Episodes:
        rows, coming = (torch.zeros(size, dtype=torch.int32) for size in (capacity, self.num_envs))
        return Episodes(rows, coming, Endings.start())

    def add(self, state: Episodes, replay: Replay, number: Tensor) -> Episodes:
        rows = replay._stored(number.view(-1, self.num_envs))
        time = torch.arange(len(rows.reward) + 1, device=number.device, dtype=torch.int32)[:, None]
        restarts = torch.where(rows.terminated | rows.truncated, time[1:], -state.coming)
        ages = time - torch.cat([-state.coming[None], restarts]).cummax(0).values
        table = replay._put(state.rows, (replay.place(number),), ages[:-1].flatten())
        return state._replace(rows=table, coming=ages[-1])

    def sample(self, state: Episodes, replay: Replay, key: Tensor, batch: Transition) -> Transition:
        relabelled = self.relabel(state, replay, key, batch)
        return self.reward(state, replay, relabelled, self.goals.judge(*relabelled.pairs))

    def relabel(
        self, state: Episodes, replay: Replay, key: Tensor, batch: Transition
    ) -> Relabelled:
        number, achieved, desired = batch.extras[NUMBER], self.goals.achieved, self.goals.desired
        ahead = random.randint(key, number.shape, self._steps_left(state, replay, number) + 1)
        goal = replay.read(number + self.num_envs * ahead).next_obs[:, slice(*achieved)]
        chosen = random.randint(random.fold_in(key, "which"), number.shape, self.ratio + 1) > 0

        def aimed(obs: Tensor) -> Tensor:
            aim = torch.where(chosen[:, None], goal, obs[:, slice(*desired)])
            return torch.cat([obs[:, : desired[0]], aim, obs[:, desired[1] :]], -1)

        rows, inside = window(replay, number, self.steps)
        real = real_pairs(self.goals, replay.read(rows.extras[NUMBER]), inside & chosen)
        new = real.achieved[:1], goal.expand_as(real.desired[:1]), real.asked[:1]
        return Relabelled(
            batch._replace(obs=aimed(batch.obs), next_obs=aimed(batch.next_obs)),
            Pairs(*map(torch.cat, zip(new, real, strict=True))),
            rows.reward,
            rows.terminated,
        )

    def reward(
        self, state: Episodes, replay: Replay, relabelled: Relabelled, verdict: Verdict
    ) -> Transition:
        """What the new goal pays, plus what the step paid beside its real goal.

        A termination stays unless the real goal explains it, and the new goal may add one.
        """
        (batch, (_, _, asked), paid, ended), (rewards, reached) = relabelled, verdict
        inside, is_reached = asked[0], reached[0]
        if not self.goals.knows_endings:
            is_reached = state.endings.reached(rewards[0])
        ends = inside & (is_reached | ended & ~reached[1])
        earned = rewards[0] + (paid - real_reward(paid, rewards[1:], asked[1:]))
        reward, _ = discounted_sum(replay, earned, inside & until_first(ends))
        terminated = torch.where(inside[0], ends.any(0), batch.terminated)
        return batch._replace(
            reward=torch.where(inside[0], reward, batch.reward),
            terminated=terminated,
            truncated=batch.truncated | batch.terminated & ~terminated,
        )

    def _steps_left(self, state: Episodes, replay: Replay, number: Tensor) -> Tensor:
        """`[B]`, by bisection: the row k steps on is in the same episode if its age is >= k."""
        left = torch.zeros_like(number)
        for bit in reversed(range((self.longest - 1).bit_length())):
            further = left + 2**bit
            later = number + self.num_envs * further
            same = (later <= replay.newest) & (state.rows[replay.place(later)] >= further)
            left = torch.where(same, further, left)
        return left


def real_pairs(goals: Goals, rows: Transition, asked: Tensor) -> Pairs:
    """`[2, ...]`: what `rows` achieved with the goal after each, and with any other before it."""
    achieved = rows.next_obs[..., slice(*goals.achieved)]
    after, before = (obs[..., slice(*goals.desired)] for obs in (rows.next_obs, rows.obs))
    return Pairs(
        torch.stack([achieved] * 2),
        torch.stack([after, before]),
        torch.stack([asked, asked & (after != before).any(-1)]),
    )


def real_reward(paid: Tensor, rewards: Tensor, asked: Tensor) -> Tensor:
    """The real goal's part of `paid`, given the `rewards` of `real_pairs` and their `asked`.

    A step in which the goal moved may have paid for either, so the nearer one is taken.
    """
    after, before = rewards
    return torch.where(asked[1] & ((paid - before).abs() < (paid - after).abs()), before, after)
