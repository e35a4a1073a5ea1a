"""Fits every member's dynamics model to its replay: first the rows' weights, then the nets."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fnrl.algorithms.base import Settings
from fnrl.algorithms.dynamics import Dynamics, choose_elites, model_step, score_rows, set_inputs
from fnrl.algorithms.mbpo import MBPO
from fnrl.algorithms.tom import TOM, dual_residual
from fnrl.core import random
from fnrl.core.call import Call
from fnrl.core.losses import Metrics
from fnrl.core.tree import Static, stack, tree_map
from fnrl.data.normalizers import Moments
from fnrl.data.replay import Replay
from fnrl.engine.eager import vmapped
from fnrl.nets.net import Net
from fnrl.optim.learner import Learner
from fnrl.training.replay_rows import Lottery, for_each_row, holdout_split, present_rows, shares

Policy = Callable[[Tensor, Tensor], Tensor]  # actions for obs [members, B, n] and keys [members]

LEAST_PROGRESS = 0.01  # of the holdout loss, for an epoch to count as an improvement
MOMENT_ROWS = 16_384  # rows copied at a time for the input statistics


class Weighed(NamedTuple):
    """The trained dual Q, and the weight of each row present in replay, `[members, size]`."""

    dual: Learner
    weights: Tensor
    metrics: Metrics


def weigh_rows(
    algo: TOM,
    call: Call,
    dual: Learner,
    replay: Replay,
    starts: Replay,
    policy: Policy,
    settings: Settings,
    keys: Tensor,
) -> Weighed:
    """Train a fresh discriminator, go on training `dual`, and weigh every row by its residual."""
    ring, places = replay.rings, present_rows(replay)
    discriminator, metrics = _train_discriminator(algo, call, replay, settings, keys)
    losses = []
    for step in _key_table(keys, "dual", algo.dual_steps, 3).permute(1, 2, 0).contiguous():
        rows, first = call(algo.dual_batch, ring, starts.rings, discriminator, step[0])
        next_action, start = policy(rows.next_obs, step[1]), (first, policy(first, step[2]))
        dual, loss = call.step(algo.dual_step, dual, rows, next_action, start, settings)
        losses.append(loss)
    chunk_keys = random.fold_in(keys, "residual")

    def residuals(index: Tensor) -> Tensor:
        rows = call(algo.rewarded_rows, ring, index, discriminator)
        next_action = policy(rows.next_obs, random.fold_in(chunk_keys, index[:, 0]))
        return call(dual_residual, dual.params, rows, next_action, settings)

    weights = algo.weights(for_each_row(residuals, places, len(keys)), settings["uniform_share"])
    effective = 1 / (shares(weights).square().sum(1) * len(places))
    return Weighed(dual, weights, metrics | stack(losses, 1) | {"effective_share": effective})


def _train_discriminator(
    algo: TOM, call: Call, replay: Replay, settings: Settings, keys: Tensor
) -> tuple[Net | None, Metrics]:
    if algo.occupancy_reward == "recent":
        return None, {}
    fresh = call(algo.new_discriminator, replay.rings, random.fold_in(keys, "discriminator"))
    steps = _key_table(keys, "discriminator batches", algo.discriminator_steps)
    trained, metrics = call.scan(algo.discriminator_step, fresh, steps, replay.rings, settings)
    return trained.params, metrics


def _key_table(keys: Tensor, label: str, *shape: int) -> Tensor:
    """`[members, *shape]` independent keys."""
    return vmapped(lambda key: random.bits(key, shape), random.fold_in(keys, label))


@dataclass(frozen=True)
class Progress:
    """Early stopping. For each member: its best holdout loss, and the epochs since then."""

    best: Tensor
    stale: Tensor

    def after(self, loss: Tensor, fitting: Tensor) -> "Progress":
        improved = fitting & (loss < self.best - LEAST_PROGRESS * self.best.abs())
        return Progress(loss.where(improved, self.best), torch.where(improved, 0, self.stale + 1))


def fit_model(
    algo: MBPO,
    call: Call,
    model: Dynamics,
    replay: Replay,
    weights: Tensor,
    settings: Settings,
    keys: Tensor,
    learn_ending: bool,
) -> tuple[Dynamics, Metrics]:
    """Go on training `model` by weighted likelihood, each member until it stops improving.

    `weights` `[members, size]` are clipped at the setting `max_weight`, if there is one.
    """
    ring, ending = replay.rings, Static(learn_ending)
    if "max_weight" in settings:
        weights = weights.minimum(settings["max_weight"][:, None])
    training, held = holdout_split(replay)
    lottery, held_shares = Lottery(training, weights[:, training]), shares(weights[:, held])
    model, _ = call.step(set_inputs, model, _input_moments(model.inputs, replay, training))

    def holdout_score(model: Dynamics) -> Tensor:
        rows = for_each_row(
            lambda index: call(score_rows, model, index, ring, ending), held, len(keys)
        )
        return (held_shares[..., None, None] * rows).sum(1).to(rows.dtype)

    epochs, fitting = torch.zeros_like(keys), torch.ones_like(keys, dtype=torch.bool)
    progress = Progress(torch.full_like(weights[:, 0], torch.finfo(weights.dtype).max), epochs)
    for epoch_keys in _key_table(keys, "epochs", algo.model_epochs).unbind(1):
        index = lottery.draw(epoch_keys, algo.model_batches, algo.model_nets, algo.model_batch_size)
        model, _ = call.scan(model_step, model, index, ring, settings, ending, where=fitting)
        score = holdout_score(model)
        epochs, progress = epochs + fitting, progress.after(score[:, 0].sum(1), fitting)
        fitting = progress.stale < algo.model_patience
        if not call.any(fitting):
            break
    return call.step(choose_elites, model, score, epochs)


def _input_moments(like: Moments, replay: Replay, places: Tensor) -> Moments:
    moments = tree_map(torch.zeros_like, like)
    for part in places.split(MOMENT_ROWS):
        inputs = torch.cat([replay.rows.obs[:, part], replay.rows.action[:, part]], -1)
        moments = vmapped(Moments.including, moments, inputs)
    return moments
