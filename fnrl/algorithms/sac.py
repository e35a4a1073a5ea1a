"""Soft actor-critic with a learned temperature (Haarnoja et al. 2018)."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from gymnasium import Space
from torch import Tensor

from fnrl.algorithms.base import Settings, continuous_actions
from fnrl.algorithms.common import add_ons, critic_ensemble, encoders, extra_loss, soft_actor
from fnrl.algorithms.common.critic_ensemble import EnsembleSettings
from fnrl.algorithms.common.critics import (
    Critics,
    Regression,
    bootstrapped,
    fit_critics,
    networks,
    new_critics,
)
from fnrl.algorithms.common.encoders import EncoderSettings
from fnrl.algorithms.common.extra_loss import ExtraLossSettings
from fnrl.algorithms.common.sampled_rows import ReplaySettings, check_replay_settings
from fnrl.core import random
from fnrl.core.call import Call
from fnrl.core.losses import Metrics
from fnrl.core.settings import added, added_value, choice, count, positive, refuse_unused, swept
from fnrl.core.tree import tree_map
from fnrl.data.normalizers import Experience
from fnrl.data.transition import Transition
from fnrl.kernels.targets import soft_value
from fnrl.nets.heads import check_log_std_range
from fnrl.nets.net import Net
from fnrl.optim.learner import Learner
from fnrl.optim.polyak import periodic, polyak


@dataclass(frozen=True, kw_only=True)
class SACSettings(soft_actor.SoftSettings):
    alpha: float = positive(1.0)  # the first temperature
    alpha_lr: float | None = swept(None)  # None: `lr`; 0 keeps the temperature fixed
    alpha_form: str = choice("log", "raw")  # Adam steps log alpha, or alpha
    alpha_min: float = swept(1e-4)  # the floor of the raw form
    target_entropy: float | None = swept(None, low=-math.inf)  # None: minus the action size


class SACState(NamedTuple):
    actor: Learner
    critics: Critics
    targets: tuple[Net, ...]
    temperature: Learner  # of log alpha, or of alpha itself in the raw form
    settings: Settings
    experience: Experience
    updates: Tensor


class SACNoise(NamedTuple):
    """Standard normal draws `[B, action size]`: for the critics' target, and for the actor."""

    next_action: Tensor
    action: Tensor


# MBPO and TOM learn by SAC too, so its methods are functions that all three take.


def check_settings(algo: SACSettings) -> None:
    check_log_std_range(algo.log_std_min, algo.log_std_max)
    if algo.alpha_form == "log":
        refuse_unused(algo, "unless alpha_form is 'raw'", "alpha_min")
    add_ons.check_settings(algo)
    critic_ensemble.check_settings(algo, usual=2)
    check_replay_settings(algo)


def init(algo: SACSettings, key: Tensor, observation_space: Space, action_space: Space) -> SACState:
    actions = continuous_actions(algo, action_space)
    encoder, features = encoders.new_shared(algo, key, observation_space)
    critics = new_critics(algo, key, features + actions.size, critic_ensemble.number(algo, 2))
    temperature = math.log(algo.alpha) if algo.alpha_form == "log" else algo.alpha
    state = SACState(
        actor=soft_actor.new_actor(algo, key, features, actions),
        critics=critics,
        targets=tree_map(torch.clone, networks(critics)),
        temperature=Learner.of(torch.tensor(temperature)),
        settings={"target_entropy": torch.tensor(-1.0 * actions.size)} | algo.setting_tensors(),
        experience=encoders.new_experience(algo, observation_space),
        updates=torch.tensor(0),
    )
    critic_ensemble.check_state(algo, state)
    state = encoders.with_shared(state, encoder)
    state = extra_loss.with_network(algo, state, key, features, actions.size)
    return add_ons.started(algo, state, key)


def update_noise(algo: SACSettings, state: Any, key: Tensor) -> SACNoise:
    keys = (random.fold_in(key, i) for i in range(2))
    return SACNoise(*(soft_actor.policy_noise(state, each, algo.batch_size) for each in keys))


def run_update(
    algo: Any, call: Call, state: Any, batch: Transition, noise: SACNoise
) -> tuple[Any, Metrics]:
    state, extra_metrics = extra_loss.before_update(algo, call, state, batch)
    if (added_value(algo, "policy_delay") or 1) == 1:
        state, metrics = call.step(algo._gradient_step, state, batch, noise)
        return state, extra_metrics | metrics
    state, (obs, due, metrics) = call.step(algo._critic_step, state, batch, noise.next_action)
    state, actor_metrics = call.step(algo._actor_step, state, obs, noise.action, where=due)
    return state, extra_metrics | metrics | actor_metrics


def gradient_step(
    algo: SACSettings, state: SACState, batch: Transition, noise: SACNoise
) -> tuple[SACState, Metrics]:
    state, (obs, _, metrics) = critic_step(algo, state, batch, noise.next_action)
    state, actor_metrics = actor_step(algo, state, obs, noise.action)
    return state, metrics | actor_metrics


def critic_step(
    algo: SACSettings, state: SACState, batch: Transition, noise: Tensor
) -> tuple[SACState, tuple[Tensor, Tensor, Metrics]]:
    """Step the critics and their targets. Also gives the actor's `obs`, and whether it is due."""
    batch, alpha = state.experience.normalize(batch), _alpha(algo, state.temperature)
    tau = periodic(state.settings["tau"], state.updates, algo.target_interval)
    due = state.updates % (added_value(algo, "policy_delay") or 1) == 0

    next_obs = encoders.encoded(state, batch.next_obs)
    next_action, next_log_prob = state.actor(next_obs).tanh_sample(noise)
    next_q = critic_ensemble.target_q(algo, state, next_obs, next_action)
    target = bootstrapped(algo, state, batch, soft_value(next_q, next_log_prob, alpha))
    regression = Regression.of(algo, state, batch, target)
    state, batch, encoder_metrics = encoders.learn_from_critics(state, batch, regression)
    critics, metrics = fit_critics(state.critics, batch, regression)
    targets = polyak(state.targets, networks(critics), tau)
    state = state._replace(critics=critics, targets=targets, updates=state.updates + 1)
    return state, (batch.obs, due, metrics | encoder_metrics)


def actor_step(
    algo: SACSettings, state: SACState, obs: Tensor, noise: Tensor
) -> tuple[SACState, Metrics]:
    """Step the actor and then the temperature, at normalised and encoded `obs` `[B, features]`."""
    alpha = _alpha(algo, state.temperature)
    actor, _, metrics = soft_actor.improve_actor(algo, state, obs, noise, alpha)
    temperature, alpha_metrics = _tune_temperature(algo, state, metrics["entropy"])
    return state._replace(actor=actor, temperature=temperature), metrics | alpha_metrics


def _alpha(algo: SACSettings, temperature: Learner) -> Tensor:
    return temperature.params.exp() if algo.alpha_form == "log" else temperature.params


def _tune_temperature(
    algo: SACSettings, state: SACState, entropy: Tensor
) -> tuple[Learner, Metrics]:
    """Step `z` on `z (entropy - target_entropy)`, whose gradient is that difference."""
    surplus = entropy - state.settings["target_entropy"]
    tuned, _ = state.temperature.step(surplus, algo.rate(state, "alpha_lr"))
    if algo.alpha_form == "raw":
        tuned = tuned._replace(params=tuned.params.maximum(state.settings["alpha_min"]))
    return tuned, {"alpha_loss": state.temperature.params * surplus, "alpha": _alpha(algo, tuned)}


@dataclass(frozen=True, kw_only=True)
class SAC(EncoderSettings, ExtraLossSettings, EnsembleSettings, ReplaySettings, SACSettings):
    """Maximum-entropy learning with twin critics, for continuous actions."""

    policy_delay: int | None = added(count(None))  # critic steps for each actor step; None: 1

    check_settings = check_settings
    init = init
    act_noise = soft_actor.act_noise
    act = soft_actor.act
    greedy = soft_actor.greedy
    update_noise = update_noise
    run_update = run_update
    _extra_step = extra_loss.extra_step
    _gradient_step = gradient_step
    _critic_step = critic_step
    _actor_step = actor_step
