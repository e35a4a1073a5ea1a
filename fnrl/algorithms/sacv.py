"""Soft actor-critic with a value network and a fixed temperature (Haarnoja et al. 2018)."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from gymnasium import Space
from torch import Tensor

from fnrl.algorithms.base import Settings, continuous_actions
from fnrl.algorithms.common import add_ons, soft_actor
from fnrl.algorithms.common.critics import Critics, Regression, fit_critics, new_critics
from fnrl.core import random
from fnrl.core.call import Call
from fnrl.core.losses import Metrics
from fnrl.core.settings import swept
from fnrl.core.spaces import observation_size
from fnrl.core.tree import tree_map
from fnrl.data.normalizers import Experience
from fnrl.data.transition import Transition
from fnrl.kernels.losses import mse
from fnrl.kernels.targets import td_target
from fnrl.nets.heads import Scalar, check_log_std_range
from fnrl.nets.net import Net
from fnrl.optim.learner import Learner, gradient
from fnrl.optim.polyak import periodic, polyak


class SACVState(NamedTuple):
    actor: Learner
    critics: Critics
    value: Learner
    value_target: Net
    settings: Settings
    experience: Experience
    updates: Tensor


@dataclass(frozen=True, kw_only=True)
class SACV(soft_actor.SoftSettings):
    """The first form of SAC: twin critics bootstrap from a network of the soft state value."""

    alpha: float = swept(0.2)  # the temperature
    value_lr: float | None = swept(None)  # None: `lr`

    def check_settings(self) -> None:
        check_log_std_range(self.log_std_min, self.log_std_max)
        add_ons.check_settings(self)

    def init(self, key: Tensor, observation_space: Space, action_space: Space) -> SACVState:
        features = observation_size(observation_space)
        actions = continuous_actions(self, action_space)
        architecture = Scalar(self.body(self.critic_network, features, 1))
        value = Net.init(architecture, random.fold_in(key, "value"))
        state = SACVState(
            actor=soft_actor.new_actor(self, key, features, actions),
            critics=new_critics(self, key, features + actions.size, 2),
            value=Learner.of(value),
            value_target=tree_map(torch.clone, value),
            settings=self.setting_tensors(),
            experience=self.new_experience(features),
            updates=torch.tensor(0),
        )
        return add_ons.started(self, state, key)

    act_noise = soft_actor.act_noise
    act = soft_actor.act
    greedy = soft_actor.greedy

    def update_noise(self, state: SACVState, key: Tensor) -> Tensor:
        """`[batch_size, action size]`: standard normal draws for the actor's sample."""
        return soft_actor.policy_noise(state, key, self.batch_size)

    def run_update(
        self, call: Call, state: SACVState, batch: Transition, noise: Tensor
    ) -> tuple[SACVState, Metrics]:
        return call.step(self._gradient_step, state, batch, noise)

    def _gradient_step(
        self, state: SACVState, batch: Transition, noise: Tensor
    ) -> tuple[SACVState, Metrics]:
        """Step the critics, the actor, the value network and its target, in that order."""
        batch, settings = state.experience.normalize(batch), state.settings
        tau = periodic(settings["tau"], state.updates, self.target_interval)

        next_value = state.value_target(batch.next_obs)
        target = td_target(batch.reward, next_value, batch.terminated, settings["gamma"])
        critics, metrics = fit_critics(
            state.critics, batch, Regression.of(self, state, batch, target)
        )
        state = state._replace(critics=critics, updates=state.updates + 1)

        actor, soft, actor_metrics = soft_actor.improve_actor(
            self, state, batch.obs, noise, settings["alpha"]
        )
        value, value_metrics = self._fit_value(state, batch.obs, soft)
        value_target = polyak(state.value_target, value.params, tau)
        state = state._replace(actor=actor, value=value, value_target=value_target)
        return state, metrics | actor_metrics | value_metrics

    def _fit_value(self, state: SACVState, obs: Tensor, soft: Tensor) -> tuple[Learner, Metrics]:
        grads, error, _ = gradient(
            lambda value: (mse(value(obs), soft), ()), state.value.params, state.value.key
        )
        value, norm = state.value.step(
            grads, self.rate(state, "value_lr"), state.settings.get("max_grad_norm")
        )
        return value, {"value_loss": error, "value_grad_norm": norm}
