"""The model-based loop: store real steps, refit the model now and then, and update on a mix."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fnrl.algorithms.mbpo import MBPO, imagine, mixed_batch, rollout_length_at, sample_action
from fnrl.algorithms.tom import TOM, Occupancy
from fnrl.core import random
from fnrl.core.tree import Static
from fnrl.data.replay import Ring
from fnrl.data.transition import Termination, Transition
from fnrl.envs.source import EnvSource
from fnrl.envs.termination import termination_for
from fnrl.training.model_fitting import fit_model
from fnrl.training.replay import ReplayTrainer, as_rows, updates_per_round
from fnrl.training.replay_rows import Lottery, present_rows
from fnrl.training.row_weights import weigh_rows
from fnrl.training.trainer import Buffer, Sources, crosses

STARTS_KEPT = 10_000  # the newest first observations of episodes
ROLLOUTS_AT_ONCE = 1_024


def termination_rule(algo: MBPO, env: EnvSource) -> Termination | None:
    """The user's rule, or the task's known one. None means that the model must learn it."""
    return algo.termination or (None if env.kwargs else termination_for(env.id))


class ModelBasedTrainer(ReplayTrainer[MBPO]):
    """Buffers: `replay` of real rows, `model` of imagined ones, and for TOM episodes' `starts`."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        assert isinstance(self.env, EnvSource)
        self.rule = termination_rule(self.algo, self.env)
        self.occupancy = Occupancy(self.algo) if isinstance(self.algo, TOM) else None
        # Fits have a stream of their own, so TOM's extra draws shift nothing that MBPO draws.
        self.fitting = random.fold_in(self.sampling, "model")
        self.fresh = self.alive.new_ones(len(self.alive), 1, self.algo.num_envs)

    @classmethod
    def buffer_layout(cls, algo: MBPO, state: Any, env: Sources) -> dict[str, Buffer]:
        layout = super().buffer_layout(algo, state, env)
        row = layout["replay"].row
        layout["model"] = Buffer(row, algo.model_buffer_size, turns_over=True)
        if isinstance(algo, TOM):
            layout["starts"] = Buffer(row.obs, min(STARTS_KEPT, algo.buffer_size))
        return layout

    def kept(self) -> tuple[str, ...]:
        return *super().kept(), "fitting", "fresh"

    def learn(self, rollout: Transition) -> None:
        algo, collected = self.algo, self.algo.train_freq * self.algo.num_envs
        self.store(as_rows(rollout))
        if "starts" in self.buffers:
            self._store_starts(rollout)
        self.observe(rollout)
        since_first = self.steps - algo.learning_starts - 1
        if since_first < 0:
            return
        if crosses(since_first - collected, since_first, algo.model_interval):
            self.refresh_model()
        self.practise(updates_per_round(algo))

    def draw_batch(self, key: Tensor, *rings: Ring) -> Transition:
        return mixed_batch(self.algo, rings[0], rings[1], key)

    def refresh_model(self) -> None:
        """Weigh the replay, go on training the model, and add its rollouts to their buffer."""
        keys = random.fold_in(self.fitting, self.iterations)
        weights = self.weigh(keys)
        self.fit(weights, keys)
        self.roll_out(weights, keys)

    def weigh(self, keys: Tensor) -> Tensor:
        """`[members, size]`: the weight of each row in replay."""
        state, replay = self.state, self.buffers["replay"]
        if self.occupancy is None:
            return torch.ones(len(keys), len(present_rows(replay)), device=self.device)
        # The dual Q is donated as it trains, so the policy must not hold on to it.
        policy = partial(self.call, sample_action, state._replace(dual=()))
        starts = self.buffers["starts"]
        dual, weights, metrics = weigh_rows(
            self.occupancy, self.call, state.dual, replay, starts, policy, state.settings, keys
        )
        self.state = state._replace(dual=dual)
        self.logbook.add_metrics(metrics)
        return weights

    def fit(self, weights: Tensor, keys: Tensor) -> None:
        state, replay, learn_ending = self.state, self.buffers["replay"], self.rule is None
        model, metrics = fit_model(
            self.algo, self.call, state.model, replay, weights, state.settings, keys, learn_ending
        )
        self.state = state._replace(model=model)
        self.logbook.add_metrics(metrics)

    def roll_out(self, weights: Tensor, keys: Tensor) -> None:
        """Follow the policy in the model, from real observations drawn in proportion to weight."""
        algo, replay = self.algo, self.buffers["replay"]
        lottery = Lottery(present_rows(replay), weights)
        width = min(algo.model_rollouts, ROLLOUTS_AT_ONCE)
        members = torch.arange(len(keys), device=self.device)[:, None]
        for first in range(0, algo.model_rollouts, width):
            group = random.fold_in(random.fold_in(keys, "rollouts"), first)
            obs = replay.rows.obs[members, lottery.draw(random.fold_in(group, "starts"), width)]
            wanted = torch.arange(first, first + width, device=self.device) < algo.model_rollouts
            going = self.alive[:, None] & wanted
            for step in range(rollout_length_at(algo, self.steps)):
                key = random.fold_in(group, step)
                rows, finite = self.call(imagine, self.state, obs, key, Static(self.rule))
                self.buffers["model"].add(rows, where=going & finite)
                obs, going = rows.next_obs, going & finite & ~rows.terminated

    def _store_starts(self, rollout: Transition) -> None:
        fresh = torch.cat([self.fresh, rollout.terminated | rollout.truncated], 1)
        self.buffers["starts"].add(rollout.obs.flatten(1, 2), where=fresh[:, :-1].flatten(1))
        self.fresh = fresh[:, -1:].clone()
