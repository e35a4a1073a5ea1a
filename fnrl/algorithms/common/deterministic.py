"""What DDPG and TD3 share: their settings and state, and the steps of their actor and critics."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from gymnasium import Space
from torch import Tensor

from fnrl.algorithms.base import OffPolicy, Settings, continuous_actions
from fnrl.algorithms.common import add_ons, critic_ensemble, encoders, extra_loss
from fnrl.algorithms.common.add_ons import AddOnSettings
from fnrl.algorithms.common.critic_ensemble import EnsembleSettings
from fnrl.algorithms.common.critics import Critics, Regression, fit_critics, networks, new_critics
from fnrl.algorithms.common.encoders import EncoderSettings
from fnrl.algorithms.common.extra_loss import ExtraLossSettings
from fnrl.algorithms.common.sampled_rows import ReplaySettings, check_replay_settings
from fnrl.core import random
from fnrl.core.call import Call
from fnrl.core.losses import Loss, Metrics, call_loss
from fnrl.core.settings import choice, count, loss, positive, swept, warn_unused
from fnrl.core.tree import tree_map
from fnrl.data.normalizers import Experience
from fnrl.data.transition import Transition
from fnrl.kernels.losses import mse, soft_policy_loss
from fnrl.nets.heads import Deterministic
from fnrl.nets.net import Net
from fnrl.optim.learner import Learner, gradient
from fnrl.optim.polyak import polyak


@dataclass(frozen=True, kw_only=True)
class DeterministicSettings(OffPolicy):
    actor_lr: float | None = swept(None)  # None: `lr`
    critic_lr: float | None = swept(None)
    tau: float = swept(0.005, high=1.0)  # moves the targets after each actor step
    actor_tau: float | None = swept(None, high=1.0)  # in its place, for the actor's target
    critic_step_tau: float | None = swept(None, high=1.0)  # critic targets, after each critic step
    policy_delay: int = count(1)  # critic steps for each actor step
    train_freq_unit: str = choice("step", "episode")
    exploration: str = choice("gaussian", "ou")
    exploration_noise: float = swept(0.1)  # its scale, for actions in [-1, 1]
    ou_theta: float = swept(0.15)
    ou_dt: float = positive(0.01)
    critic_loss: Loss = loss(mse)  # of (q, target)
    actor_loss: Loss = loss(soft_policy_loss, inputs=1)  # of Q(s, mu(s))


class DeterministicState(NamedTuple):
    actor: Learner
    critics: Critics
    actor_target: Net
    targets: tuple[Net, ...]  # of the critics
    exploration: Any  # what exploration learns, if anything
    settings: Settings
    experience: Experience

    @property
    def updates(self) -> Tensor:
        """Critic steps so far. Adam counts them, since users may write their own `critic_step`."""
        return self.critics[0].adam.steps


@dataclass(frozen=True, kw_only=True)
class DeterministicAddOns(
    EncoderSettings, ExtraLossSettings, EnsembleSettings, ReplaySettings, AddOnSettings
):
    """The groups of settings that DDPG and TD3 both have."""


def check_settings(algo: DeterministicSettings, critics: int) -> None:
    add_ons.check_settings(algo)
    critic_ensemble.check_settings(algo, critics)
    check_replay_settings(algo)
    if algo.actor_lr is not None and algo.critic_lr is not None and not extra_loss.is_on(algo):
        warn_unused(algo, "when actor_lr and critic_lr are both set", "lr")


def run_update(
    algo: Any, call: Call, state: DeterministicState, batch: Transition, noise: Any
) -> tuple[DeterministicState, Metrics]:
    """A critic step, and an actor step for the members whose turn it is."""
    state, extra_metrics = extra_loss.before_update(algo, call, state, batch)
    state, (due, metrics) = call.step(algo._critic_step_and_due, state, batch, noise)
    state, actor_metrics = call.step(algo.actor_step, state, batch.obs, where=due)
    return state, extra_metrics | metrics | actor_metrics


def critic_step_and_due(
    algo: Any, state: DeterministicState, batch: Transition, noise: Any
) -> tuple[DeterministicState, tuple[Tensor, Metrics]]:
    moved, metrics = algo.critic_step(state, batch, noise)
    return moved, (state.updates % algo.policy_delay == 0, metrics)


def new_state(
    algo: DeterministicSettings,
    key: Tensor,
    observation_space: Space,
    action_space: Space,
    critics: int,
) -> DeterministicState:
    size = continuous_actions(algo, action_space).size
    encoder, features = encoders.new_shared(algo, key, observation_space)
    policy = Deterministic(algo.body(algo.actor_network, features, size), size)
    actor = Net.init(policy, random.fold_in(key, "actor"))
    learners = new_critics(algo, key, features + size, critic_ensemble.number(algo, critics))
    state = DeterministicState(
        actor=Learner.of(actor),
        critics=learners,
        actor_target=tree_map(torch.clone, actor),
        targets=tree_map(torch.clone, networks(learners)),
        exploration=(),
        settings=algo.setting_tensors(),
        experience=encoders.new_experience(algo, observation_space),
    )
    critic_ensemble.check_state(algo, state)
    return extra_loss.with_network(algo, encoders.with_shared(state, encoder), key, features, size)


def step_critics(
    algo: DeterministicSettings, state: DeterministicState, batch: Transition, target: Tensor
) -> tuple[DeterministicState, Metrics]:
    """Step the critics towards `target` `[B]`. `critic_step_tau`, if set, moves their targets."""
    settings, targets = state.settings, state.targets
    regression = Regression.of(algo, state, batch, target)
    state, batch, own = encoders.learn_from_critics(state, batch, regression)
    critics, metrics = fit_critics(state.critics, batch, regression)
    if "critic_step_tau" in settings:
        targets = polyak(targets, networks(critics), settings["critic_step_tau"])
    return state._replace(critics=critics, targets=targets), metrics | own


def climb_critic(
    algo: DeterministicSettings, state: DeterministicState, obs: Tensor
) -> tuple[DeterministicState, Metrics]:
    """Step the actor up `Q(s, mu(s))`, for normalised and encoded `obs` `[B, features]`."""

    def objective(actor: Net) -> tuple[Tensor, Metrics]:
        q = critic_ensemble.actor_q(algo, state, obs, actor(obs), usual="first")
        return call_loss(algo.actor_loss, state.settings, q)

    grads, value, metrics = gradient(objective, state.actor.params, state.actor.key)
    lr, max_norm = algo.rate(state, "actor_lr"), state.settings.get("max_grad_norm")
    actor, norm = state.actor.step(grads, lr, max_norm)
    return state._replace(actor=actor), metrics | {"actor_loss": value, "actor_grad_norm": norm}


def move_targets(state: DeterministicState) -> DeterministicState:
    """Polyak averaging of the actor's target, and of the critics'."""
    tau = state.settings["tau"]
    actor_tau = state.settings.get("actor_tau", tau)
    return state._replace(
        actor_target=polyak(state.actor_target, state.actor.params, actor_tau),
        targets=polyak(state.targets, networks(state.critics), tau),
    )
