"""The tanh-Gaussian actor of the soft actor-critics: its settings, acting and gradient step.

A `state` here has an `actor` and `critics`.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fnrl.algorithms.base import OffPolicy
from fnrl.algorithms.common import critic_ensemble, encoders
from fnrl.algorithms.common.add_ons import AddOnSettings
from fnrl.core import random
from fnrl.core.losses import Loss, Metrics, call_loss
from fnrl.core.settings import count, loss, number, swept
from fnrl.core.spaces import Actions
from fnrl.kernels.losses import mse, soft_policy_loss
from fnrl.kernels.targets import soft_value
from fnrl.nets.heads import Stochastic
from fnrl.nets.net import Net
from fnrl.optim.learner import Learner, gradient


@dataclass(frozen=True, kw_only=True)
class SoftSettings(AddOnSettings, OffPolicy):
    actor_lr: float | None = swept(None)  # None: `lr`
    critic_lr: float | None = swept(None)
    tau: float = swept(0.005, high=1.0)
    target_interval: int = count(1)  # updates between moves of the targets
    log_std_min: float = number(-20.0)
    log_std_max: float = number(2.0)
    critic_loss: Loss = loss(mse)  # of (q, target)
    actor_loss: Loss = loss(soft_policy_loss, inputs=1)  # of Q - alpha log pi


def new_actor(algo: SoftSettings, key: Tensor, features: int, actions: Actions) -> Learner:
    body = algo.body(algo.actor_network, features, 2 * actions.size)
    actor = Stochastic(body, actions, None, (algo.log_std_min, algo.log_std_max))
    return Learner.of(Net.init(actor, random.fold_in(key, "actor")))


def act_noise(algo: SoftSettings, state: Any, key: Tensor) -> tuple[Tensor, Tensor]:
    """`[E, size]` each: standard normal draws, and the uniform action of the warm-up."""
    normal = policy_noise(state, key, algo.num_envs)
    return normal, random.uniform(random.fold_in(key, "warm-up"), normal.shape, -1, 1)


def act(
    algo: SoftSettings, state: Any, carry: Any, obs: Tensor, noise: tuple[Tensor, Tensor]
) -> tuple[Tensor, Any, Metrics]:
    normal, uniform = noise
    action = squashed_sample(state, obs, normal)
    return torch.where(algo.warming_up(state), uniform, action), carry, {}


def greedy(algo: SoftSettings, state: Any, obs: Tensor) -> Tensor:
    return state.actor(encoders.perceived(state, obs)).mode().tanh()


def improve_actor(
    algo: SoftSettings, state: Any, obs: Tensor, noise: Tensor, alpha: Tensor
) -> tuple[Learner, Tensor, Metrics]:
    """Step the actor up `Q - alpha log pi`. Also gives that value `[B]`, from before."""

    def objective(actor: Net) -> tuple[Tensor, tuple[Tensor, Metrics]]:
        action, log_prob = actor(obs).tanh_sample(noise)
        q = critic_ensemble.actor_q(algo, state, obs, action, usual="min")
        soft = soft_value(q, log_prob, alpha)
        value, metrics = call_loss(algo.actor_loss, state.settings, soft)
        return value, (soft, metrics | {"actor_loss": value, "entropy": -log_prob.mean()})

    grads, _, extras = gradient(objective, state.actor.params, state.actor.key)
    soft, metrics = extras
    actor, norm = state.actor.step(
        grads, algo.rate(state, "actor_lr"), state.settings.get("max_grad_norm")
    )
    return actor, soft, metrics | {"actor_grad_norm": norm}


def policy_noise(state: Any, key: Tensor, rows: int) -> Tensor:
    """`[rows, action size]`: standard normal draws."""
    return random.normal(key, (rows, state.actor.params.architecture.actions.size))


def squashed_sample(state: Any, obs: Tensor, normal: Tensor) -> Tensor:
    """`tanh(mean + std normal)`, for `obs` `[B, features]` that is not yet normalised."""
    return state.actor(encoders.perceived(state, obs)).sample(normal).tanh()
