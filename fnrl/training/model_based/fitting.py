"""Fits every member's dynamics model to the weighted rows of its replay."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from fnrl.algorithms.common.dynamics import (
    Dynamics,
    choose_elites,
    model_step,
    score_rows,
    set_moments,
    set_nets,
    targets_of,
)
from fnrl.algorithms.mbpo import MBPO
from fnrl.algorithms.state import Settings
from fnrl.core.call import Call
from fnrl.core.losses import Metrics
from fnrl.core.tree import Static, select, tree_map
from fnrl.data.normalizers import Moments
from fnrl.data.replay import Ring
from fnrl.engine.eager import vmapped
from fnrl.training.model_based.replay_rows import (
    Lottery,
    for_each_row,
    holdout_split,
    key_table,
    shares,
)

LEAST_PROGRESS = 0.01  # of the holdout loss, for an epoch to count as an improvement
MOMENT_ROWS = 16_384  # rows copied at a time for the moments


@dataclass(frozen=True)
class Patience:
    """Early stopping.

    Attributes:
        best: `[members, N]`, the best so far of each of the holdout losses that are watched.
        stale: `[members]`, the epochs since any of those improved.
    """

    best: Tensor
    stale: Tensor

    def after(self, losses: Tensor, fitting: Tensor) -> tuple["Patience", Tensor]:
        """Also gives which of the `losses` improved."""
        improved = fitting[:, None] & (losses < self.best - LEAST_PROGRESS * self.best.abs())
        stale = torch.where(improved.any(1), 0, self.stale + 1)
        return Patience(losses.where(improved, self.best), stale), improved


def fit_model(
    algo: MBPO,
    call: Call,
    model: Dynamics,
    replay: Ring,
    weights: Tensor,
    settings: Settings,
    keys: Tensor,
    learn_ending: bool,
) -> tuple[Dynamics, Metrics]:
    """Go on training `model` by weighted likelihood, each member until it stops improving.

    `weights` `[members, size]` are clipped at the setting `max_weight`, if there is one.
    """
    ending = Static(learn_ending)
    if "max_weight" in settings:
        weights = weights.minimum(settings["max_weight"][:, None])
    training, held = holdout_split(replay)
    lottery, held_shares = Lottery(training, weights[:, training]), shares(weights[:, held])
    inputs = _input_moments(model.inputs, replay, training)
    targets = _target_moments(model.targets, replay, training, weights[:, training])
    model, _ = call.step(set_moments, model, inputs, targets)

    def holdout_score(model: Dynamics) -> Tensor:
        rows = for_each_row(
            lambda index: call(score_rows, model, index, replay, ending), held, len(keys)
        )
        return (held_shares[..., None, None] * rows).sum(1).to(rows.dtype)

    epochs, fitting = torch.zeros_like(keys), torch.ones_like(keys, dtype=torch.bool)
    patience = Patience(torch.full_like(weights[:, :1], torch.finfo(weights.dtype).max), epochs)
    best = tree_map(torch.clone, model.nets.params) if algo.model_keep_best else None
    for epoch_keys in key_table(keys, "epochs", algo.model_epochs).unbind(1):
        index = lottery.draw(epoch_keys, algo.model_batches, algo.model_nets, algo.model_batch_size)
        model, _ = call.scan(model_step, model, index, replay, settings, ending, where=fitting)
        score = holdout_score(model)
        watched = score[:, 0].sum(1, keepdim=True) if best is None else score[:, 1]
        patience, improved = patience.after(watched, fitting)
        if best is not None:
            best = select(improved, model.nets.params, best)
        epochs, fitting = epochs + fitting, patience.stale < algo.model_patience
        if not call.any(fitting):
            break
    if best is not None:
        model, _ = call.step(set_nets, model, best)
        score = holdout_score(model)
    return call.step(choose_elites, model, score, epochs)


def _input_moments(like: Moments, replay: Ring, places: Tensor) -> Moments:
    moments = tree_map(torch.zeros_like, like)
    for part in places.split(MOMENT_ROWS):
        inputs = torch.cat([replay.rows.obs[:, part], replay.rows.action[:, part]], -1)
        moments = vmapped(Moments.including, moments, inputs)
    return moments


def _target_moments(like: Moments, replay: Ring, places: Tensor, weights: Tensor) -> Moments:
    """Rows count by their `weights` `[members, len(places)]`, as they do in the loss."""
    parts = [*zip(places.split(MOMENT_ROWS), shares(weights).split(MOMENT_ROWS, 1), strict=True)]

    def average(function: Callable[[Tensor], Tensor]) -> Tensor:
        total = torch.zeros_like(like.mean, dtype=torch.float64)
        for part, share in parts:
            rows = tree_map(partial(torch.index_select, dim=1, index=part), replay.rows)
            total += (share[..., None] * function(targets_of(rows))).sum(1)
        return total.to(like.mean.dtype)

    mean = average(lambda x: x)
    variance = average(lambda x: (x - mean[:, None]).square())
    return Moments(torch.full_like(like.rows, len(places)), mean, variance)
