"""Soft actor-critic with a learned temperature (Haarnoja et al. 2018)."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from gymnasium import Space
from torch import Tensor

from fnrl.algorithms.base import Settings
from fnrl.algorithms.critics import Critics, fit_critics, lowest_q, networks, new_critics
from fnrl.algorithms.soft_actor import SoftActorCritic, policy_noise
from fnrl.algorithms.unused import refuse_unused
from fnrl.core import random
from fnrl.core.call import Call
from fnrl.core.losses import Metrics
from fnrl.core.settings import choice, positive, swept
from fnrl.core.spaces import observation_size
from fnrl.core.tree import tree_map
from fnrl.data.normalizers import Experience
from fnrl.data.transition import Transition
from fnrl.kernels.targets import soft_value, td_target
from fnrl.nets.net import Net
from fnrl.optim.learner import Learner
from fnrl.optim.polyak import periodic, polyak


class SACState(NamedTuple):
    actor: Learner
    critics: Critics
    targets: tuple[Net, ...]
    temperature: Learner  # of log alpha, or of alpha itself in the raw form
    settings: Settings
    experience: Experience


class SACNoise(NamedTuple):
    """Standard normal draws `[B, action size]`: for the critics' target, and for the actor."""

    next_action: Tensor
    action: Tensor


@dataclass(frozen=True, kw_only=True)
class SAC(SoftActorCritic):
    """Maximum-entropy learning with twin critics, for continuous actions."""

    alpha: float = positive(1.0)  # the first temperature
    alpha_lr: float | None = swept(None)  # None: `lr`; 0 keeps the temperature fixed
    alpha_form: str = choice("log", "raw")  # Adam steps log alpha, or alpha
    alpha_min: float = swept(1e-4)  # the floor of the raw form
    target_entropy: float | None = swept(None, low=-math.inf)  # None: minus the action size

    def check_settings(self) -> None:
        super().check_settings()
        if self.alpha_form == "log":
            refuse_unused(self, "unless alpha_form is 'raw'", "alpha_min")

    def init(self, key: Tensor, observation_space: Space, action_space: Space) -> SACState:
        features = observation_size(observation_space)
        actions = self._continuous_actions(action_space)
        critics = new_critics(self, key, features + actions.size, 2)
        temperature = math.log(self.alpha) if self.alpha_form == "log" else self.alpha
        return SACState(
            actor=self._new_actor(key, features, actions),
            critics=critics,
            targets=tree_map(torch.clone, networks(critics)),
            temperature=Learner.of(torch.tensor(temperature)),
            settings={"target_entropy": torch.tensor(-1.0 * actions.size)} | self.setting_tensors(),
            experience=self.new_experience(features),
        )

    def update_noise(self, state: SACState, key: Tensor) -> SACNoise:
        return SACNoise(
            *(policy_noise(state, random.fold_in(key, i), self.batch_size) for i in range(2))
        )

    def run_update(
        self, call: Call, state: SACState, batch: Transition, noise: SACNoise
    ) -> tuple[SACState, Metrics]:
        return call.step(self._gradient_step, state, batch, noise)

    def _gradient_step(
        self, state: SACState, batch: Transition, noise: SACNoise
    ) -> tuple[SACState, Metrics]:
        """Step the critics, the actor, the temperature and the targets, in that order."""
        batch, settings = state.experience.normalize(batch), state.settings
        alpha = self._alpha(state.temperature)
        tau = periodic(settings["tau"], state.actor.adam.steps, self.target_interval)

        next_action, next_log_prob = state.actor(batch.next_obs).tanh_sample(noise.next_action)
        next_q = lowest_q(state.targets, batch.next_obs, next_action)
        next_value = soft_value(next_q, next_log_prob, alpha)
        target = td_target(batch.reward, next_value, batch.terminated, settings["gamma"])
        critics, metrics = fit_critics(
            state.critics, batch, target, self.critic_loss, self.rate(state, "critic_lr"), settings
        )
        state = state._replace(critics=critics)

        actor, _, actor_metrics = self._improve_actor(state, batch.obs, noise.action, alpha)
        temperature, alpha_metrics = self._tune_temperature(state, actor_metrics["entropy"])
        targets = polyak(state.targets, networks(critics), tau)
        state = state._replace(actor=actor, temperature=temperature, targets=targets)
        return state, metrics | actor_metrics | alpha_metrics

    def _alpha(self, temperature: Learner) -> Tensor:
        return temperature.params.exp() if self.alpha_form == "log" else temperature.params

    def _tune_temperature(self, state: SACState, entropy: Tensor) -> tuple[Learner, Metrics]:
        """Step `z` on `z (entropy - target_entropy)`, whose gradient is that difference."""
        surplus = entropy - state.settings["target_entropy"]
        tuned, _ = state.temperature.step(surplus, self.rate(state, "alpha_lr"))
        if self.alpha_form == "raw":
            tuned = tuned._replace(params=tuned.params.maximum(state.settings["alpha_min"]))
        return tuned, {
            "alpha_loss": state.temperature.params * surplus,
            "alpha": self._alpha(tuned),
        }
