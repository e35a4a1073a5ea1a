"""Soft actor-critic with a learned temperature (Haarnoja et al. 2018)."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from gymnasium import Space
from torch import Tensor

from fnrl.algorithms.base import Settings, continuous_actions
from fnrl.algorithms.common import encoders, soft_actor
from fnrl.algorithms.common.critics import Critics, fit_critics, lowest_q, networks, new_critics
from fnrl.algorithms.common.encoders import EncoderSettings
from fnrl.core import random
from fnrl.core.call import Call
from fnrl.core.losses import Metrics
from fnrl.core.settings import choice, positive, refuse_unused, swept
from fnrl.core.tree import tree_map
from fnrl.data.normalizers import Experience
from fnrl.data.transition import Transition
from fnrl.kernels.targets import soft_value, td_target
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


def init(algo: SACSettings, key: Tensor, observation_space: Space, action_space: Space) -> SACState:
    actions = continuous_actions(algo, action_space)
    encoder, features = encoders.new_shared(algo, key, observation_space)
    critics = new_critics(algo, key, features + actions.size, 2)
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
    return encoders.with_shared(state, encoder)


def update_noise(algo: SACSettings, state: Any, key: Tensor) -> SACNoise:
    keys = (random.fold_in(key, i) for i in range(2))
    return SACNoise(*(soft_actor.policy_noise(state, each, algo.batch_size) for each in keys))


def run_update(
    algo: Any, call: Call, state: Any, batch: Transition, noise: SACNoise
) -> tuple[Any, Metrics]:
    return call.step(algo._gradient_step, state, batch, noise)


def gradient_step(
    algo: SACSettings, state: SACState, batch: Transition, noise: SACNoise
) -> tuple[SACState, Metrics]:
    """Step the critics, the actor, the temperature and the targets, in that order."""
    batch, settings = state.experience.normalize(batch), state.settings
    alpha = _alpha(algo, state.temperature)
    tau = periodic(settings["tau"], state.updates, algo.target_interval)

    next_obs = encoders.encoded(state, batch.next_obs)
    next_action, next_log_prob = state.actor(next_obs).tanh_sample(noise.next_action)
    next_q = lowest_q(state.targets, next_obs, next_action)
    next_value = soft_value(next_q, next_log_prob, alpha)
    target = td_target(batch.reward, next_value, batch.terminated, settings["gamma"])
    fitting = target, algo.critic_loss, algo.rate(state, "critic_lr")
    state, batch, encoder_metrics = encoders.learn_from_critics(state, batch, *fitting)
    critics, metrics = fit_critics(state.critics, batch, *fitting, settings)
    state = state._replace(critics=critics, updates=state.updates + 1)

    actor, _, actor_metrics = soft_actor.improve_actor(algo, state, batch.obs, noise.action, alpha)
    temperature, alpha_metrics = _tune_temperature(algo, state, actor_metrics["entropy"])
    targets = polyak(state.targets, networks(critics), tau)
    state = state._replace(actor=actor, temperature=temperature, targets=targets)
    return state, metrics | encoder_metrics | actor_metrics | alpha_metrics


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
class SAC(EncoderSettings, SACSettings):
    """Maximum-entropy learning with twin critics, for continuous actions."""

    check_settings = check_settings
    init = init
    act_noise = soft_actor.act_noise
    act = soft_actor.act
    greedy = soft_actor.greedy
    update_noise = update_noise
    run_update = run_update
    _gradient_step = gradient_step
