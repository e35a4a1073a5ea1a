"""The model-based loop: store real steps, refit the model now and then, and update on a mix."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from fnrl.algorithms.mbpo import (
    MBPO,
    imagine,
    mixed_batch,
    rollout_count,
    rollout_length_at,
    sample_action,
)
from fnrl.algorithms.tom import TOM, Occupancy
from fnrl.core import random
from fnrl.core.call import Call, Masked, Scattering
from fnrl.core.tree import Static
from fnrl.data.replay import Put, Ring, append
from fnrl.data.transition import Termination, Transition
from fnrl.envs.source import EnvSource
from fnrl.envs.termination import RULES
from fnrl.training.loop_state import LoopState
from fnrl.training.loops.base import Buffer, Learned, Stage
from fnrl.training.loops.replay import ReplayLoop
from fnrl.training.model_based.fitting import fit_model
from fnrl.training.model_based.replay_rows import Lottery, present_rows
from fnrl.training.model_based.row_weights import weigh_rows
from fnrl.training.sources import Sources

STARTS_KEPT = 10_000  # the newest first observations of episodes
ROLLOUTS_AT_ONCE = 1_024


@Scattering
def store_starts(
    put: Put, carry: tuple[Ring, Tensor], rollout: Transition
) -> tuple[tuple[Ring, Tensor], tuple[()]]:
    """The carry's `[1, E]` flags mark the episodes that start with this rollout."""
    fresh = torch.cat([carry[1], rollout.terminated | rollout.truncated])
    ring = carry[0].including(rollout.obs.flatten(0, 1), put, fresh[:-1].flatten())
    return (ring, fresh[-1:]), ()


@dataclass(frozen=True)
class ModelBasedLoop(ReplayLoop[MBPO]):
    """Buffers: `replay` of real rows, `model` of imagined ones, and for TOM episodes' `starts`.

    Attributes:
        rule: the user's rule for termination, or the task's known one. With none it is learned.
        occupancy: TOM's phases.
    """

    rule: Termination | None = None
    occupancy: Occupancy | None = None

    @classmethod
    def of(cls, algo: MBPO, env: Sources) -> Self:
        assert isinstance(env, EnvSource)
        rule = algo.termination or (None if env.kwargs else RULES.get(env.id))
        return cls(algo, rule, Occupancy(algo) if isinstance(algo, TOM) else None)

    def buffers(self, state: Any, env: Sources) -> dict[str, Buffer]:
        buffers = super().buffers(state, env)
        row = buffers["replay"].row
        buffers["model"] = Buffer(row, self.algo.model_buffer_size, turns_over=True)
        if self.occupancy:
            buffers["starts"] = Buffer(row.obs, min(STARTS_KEPT, self.algo.buffer_size))
        return buffers

    def start(self, loop: LoopState) -> LoopState:
        # Fits have a stream of their own, so TOM's extra draws shift nothing that MBPO draws.
        fresh = loop.alive.new_ones(len(loop.alive), 1, self.algo.num_envs)
        return loop._replace(fitting=random.fold_in(loop.sampling, "model"), fresh=fresh)

    def stage(self, steps: int) -> Stage:
        """A fit follows the first step beyond `learning_starts`, and each `model_interval` on."""
        stage, length, first = super().stage(steps), self.iteration_steps, self.algo.learning_starts
        due = max(first, steps + (first - steps) % self.algo.model_interval)
        fitting_starts = due // length * length
        if steps < fitting_starts:
            return stage._replace(until=min(stage.until, fitting_starts))
        return stage._replace(learn=partial(self.refresh, steps + length), until=steps + length)

    def store(self, call: Call, loop: LoopState, rollout: Transition) -> LoopState:
        loop = super().store(call, loop, rollout)
        if not self.occupancy:
            return loop
        (ring, fresh), _ = call.step(store_starts, (loop.buffers["starts"], loop.fresh), rollout)
        return loop.with_buffer("starts", ring)._replace(fresh=fresh)

    def draw_batch(self, key: Tensor, rings: dict[str, Ring]) -> Transition:
        return mixed_batch(self.algo, rings["replay"], rings["model"], key)

    def refresh(self, steps: int, call: Call, loop: LoopState, rollout: Transition) -> Learned:
        """The iteration that ends at `steps`: weigh replay, fit the model, and roll it out."""
        loop, observed = self.remember(call, loop, rollout)
        keys = random.fold_in(loop.fitting, steps // self.iteration_steps)
        loop, weights, weighed = self.weigh(call, loop, keys)
        loop, fitted = self.fit(call, loop, weights, keys)
        loop = self.roll_out(call, loop, weights, keys, rollout_length_at(self.algo, steps))
        loop, updated = self.further_update(call, loop) if self.updates_per_round else (loop, [])
        return loop, observed + weighed + fitted + updated

    def weigh(
        self, call: Call, loop: LoopState, keys: Tensor
    ) -> tuple[LoopState, Tensor, list[Any]]:
        """Also gives `[members, size]`, the weight of each row in replay, and the metrics."""
        state, replay, call = loop.state, loop.buffers["replay"], Masked(call, loop.alive)
        if self.occupancy is None:
            return loop, torch.ones(len(keys), len(present_rows(replay)), device=keys.device), []
        # The dual Q is donated as it trains, so the policy must not hold on to it.
        policy = partial(call, sample_action, state._replace(dual=()))
        starts = loop.buffers["starts"]
        dual, weights, metrics = weigh_rows(
            self.occupancy, call, state.dual, replay, starts, policy, state.settings, keys
        )
        return loop._replace(state=state._replace(dual=dual)), weights, [metrics]

    def fit(self, call: Call, loop: LoopState, weights: Tensor, keys: Tensor) -> Learned:
        state, replay, call = loop.state, loop.buffers["replay"], Masked(call, loop.alive)
        model, metrics = fit_model(
            self.algo, call, state.model, replay, weights, state.settings, keys, self.rule is None
        )
        return loop._replace(state=state._replace(model=model)), [metrics]

    def roll_out(
        self, call: Call, loop: LoopState, weights: Tensor, keys: Tensor, length: int
    ) -> LoopState:
        """Follow the policy in the model, from real observations drawn in proportion to weight."""
        count = rollout_count(self.algo, length)
        replay, ring = loop.buffers["replay"], loop.buffers["model"]
        lottery = Lottery(present_rows(replay), weights)
        width = min(self.algo.model_rollouts, ROLLOUTS_AT_ONCE)
        members = torch.arange(len(keys), device=keys.device)[:, None]
        for first in range(0, count, width):
            group = random.fold_in(random.fold_in(keys, "rollouts"), first)
            obs = replay.rows.obs[members, lottery.draw(random.fold_in(group, "starts"), width)]
            wanted = torch.arange(first, first + width, device=keys.device) < count
            going = loop.alive[:, None] & wanted
            for step in range(length):
                key = random.fold_in(group, step)
                rows, finite = call(imagine, loop.state, obs, key, Static(self.rule))
                ring, _ = call.step(append, ring, rows, going & finite)
                obs, going = rows.next_obs, going & finite & ~rows.terminated
        return loop.with_buffer("model", ring)
