"""Gives every row of each member's replay its TOM weight."""

from collections.abc import Callable

from torch import Tensor

from fnrl.algorithms.state import Settings
from fnrl.algorithms.tom import Occupancy, dual_residual
from fnrl.core import random
from fnrl.core.call import Call
from fnrl.core.losses import Metrics
from fnrl.core.tree import stack
from fnrl.data.replay import Ring
from fnrl.nets.net import Net
from fnrl.optim.learner import Learner
from fnrl.training.model_based.replay_rows import for_each_row, key_table, present_rows, shares

Policy = Callable[[Tensor, Tensor], Tensor]  # actions for obs [members, B, n] and keys [members]


def weigh_rows(
    occupancy: Occupancy,
    call: Call,
    dual: Learner,
    replay: Ring,
    starts: Ring,
    policy: Policy,
    settings: Settings,
    keys: Tensor,
) -> tuple[Learner, Tensor, Metrics]:
    """Train a fresh discriminator, go on training `dual`, and weigh every row by its residual.

    Gives the trained dual Q, and the weight of each row present in replay, `[members, size]`.
    """
    places = present_rows(replay)
    discriminator, metrics = _train_discriminator(occupancy, call, replay, settings, keys)
    losses = []
    for step in key_table(keys, "dual", occupancy.algo.dual_steps, 3).permute(1, 2, 0).contiguous():
        rows, first = call(occupancy.dual_batch, replay, starts, discriminator, step[0])
        next_action, start = policy(rows.next_obs, step[1]), (first, policy(first, step[2]))
        dual, loss = call.step(occupancy.dual_step, dual, rows, next_action, start, settings)
        losses.append(loss)
    chunk_keys = random.fold_in(keys, "residual")

    def residuals(index: Tensor) -> Tensor:
        rows = call(occupancy.rewarded_rows, replay, index, discriminator)
        next_action = policy(rows.next_obs, random.fold_in(chunk_keys, index[:, 0]))
        return call(dual_residual, dual.params, rows, next_action, settings)

    residual = for_each_row(residuals, places, len(keys))
    weights = occupancy.weights(residual, settings["uniform_share"])
    effective = 1 / (shares(weights).square().sum(1) * len(places))
    return dual, weights, metrics | stack(losses, 1) | {"effective_share": effective}


def _train_discriminator(
    occupancy: Occupancy, call: Call, replay: Ring, settings: Settings, keys: Tensor
) -> tuple[Net | None, Metrics]:
    if occupancy.algo.occupancy_reward == "recent":
        return None, {}
    fresh = call(occupancy.new_discriminator, replay, random.fold_in(keys, "discriminator"))
    steps = key_table(keys, "discriminator batches", occupancy.algo.discriminator_steps)
    trained, metrics = call.scan(occupancy.discriminator_step, fresh, steps, replay, settings)
    return trained.params, metrics
