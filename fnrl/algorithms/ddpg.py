"""Deep deterministic policy gradients (Lillicrap et al. 2016)."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from gymnasium import Space
from torch import Tensor

from fnrl.algorithms.base import OffPolicy, Settings
from fnrl.algorithms.critics import Critics, fit_critics, lowest_q, networks, new_critics
from fnrl.algorithms.unused import refuse_unused
from fnrl.core import random
from fnrl.core.call import Call
from fnrl.core.losses import Loss, Metrics, call_loss
from fnrl.core.settings import choice, count, loss, positive, swept
from fnrl.core.spaces import observation_size
from fnrl.core.tree import tree_map
from fnrl.data.normalizers import Experience
from fnrl.data.transition import Transition
from fnrl.kernels.exploration import ornstein_uhlenbeck, perturb
from fnrl.kernels.losses import mse, soft_policy_loss
from fnrl.kernels.targets import td_target
from fnrl.nets.net import Architecture, Net, Weights
from fnrl.optim.learner import Learner, gradient
from fnrl.optim.polyak import polyak


@dataclass(frozen=True)
class Deterministic:
    """A policy that gives `tanh(body(x))`: an action of `size` entries."""

    body: Architecture
    size: int

    def init(self, key: Tensor) -> Weights:
        return self.body.init(key)

    def apply(self, weights: Weights, x: Tensor) -> Tensor:
        return self.body.apply(weights, x).tanh()


class DDPGState(NamedTuple):
    actor: Learner
    critics: Critics
    actor_target: Net
    targets: tuple[Net, ...]  # of the critics
    exploration: Any  # what exploration learns, if anything
    settings: Settings
    experience: Experience


@dataclass(frozen=True, kw_only=True)
class DDPG(OffPolicy):
    """A deterministic actor that climbs its critic, for continuous actions."""

    _num_critics: ClassVar[int] = 1

    actor_lr: float | None = swept(None)  # None: `lr`
    critic_lr: float | None = swept(None)
    tau: float = swept(0.005, high=1.0)  # moves the targets after each actor step
    actor_tau: float | None = swept(None, high=1.0)  # in its place, for the actor's target
    critic_step_tau: float | None = swept(None, high=1.0)  # critic targets, after each critic step
    policy_delay: int = count(1)  # critic steps for each actor step
    train_freq_unit: str = choice("step", "episode")
    exploration: str = choice("gaussian", "ou")  # "ou" is Ornstein-Uhlenbeck noise
    exploration_noise: float = swept(0.1)  # its scale, for actions in [-1, 1]
    ou_theta: float = swept(0.15)
    ou_dt: float = positive(0.01)
    critic_loss: Loss = loss(mse)  # of (q, target)
    actor_loss: Loss = loss(soft_policy_loss, inputs=1)  # of Q(s, mu(s))

    @property
    def loop(self) -> str:  # type: ignore[override]
        return "episodic" if self.train_freq_unit == "episode" else "replay"

    def check_settings(self) -> None:
        if self.exploration != "ou":
            refuse_unused(self, "unless exploration is 'ou'", "ou_theta", "ou_dt")

    def init(self, key: Tensor, observation_space: Space, action_space: Space) -> DDPGState:
        features = observation_size(observation_space)
        size = self._continuous_actions(action_space).size
        policy = Deterministic(self.body(self.actor_network, features, size), size)
        actor = Net.init(policy, random.fold_in(key, "actor"))
        critics = new_critics(self, key, features + size, self._num_critics)
        return DDPGState(
            actor=Learner.of(actor),
            critics=critics,
            actor_target=tree_map(torch.clone, actor),
            targets=tree_map(torch.clone, networks(critics)),
            exploration=(),
            settings=self.setting_tensors(),
            experience=self.new_experience(features),
        )

    def new_carry(self, state: DDPGState) -> Any:
        """The Ornstein-Uhlenbeck process, which starts each episode at zero."""
        if self.exploration != "ou":
            return ()
        return state.settings["lr"].new_zeros(self.num_envs, action_size(state))

    def act_noise(self, state: DDPGState, key: Tensor) -> tuple[Tensor, Tensor]:
        shape = self.num_envs, action_size(state)
        uniform = random.uniform(random.fold_in(key, "warm-up"), shape, -1, 1)
        return random.normal(key, self._normal_shape(state)), uniform

    def _normal_shape(self, state: DDPGState) -> tuple[int, ...]:
        """The shape of the normal draws that one step of exploration takes."""
        return self.num_envs, action_size(state)

    def act(
        self, state: DDPGState, carry: Any, obs: Tensor, noise: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, Any, Metrics]:
        (normal, uniform), settings = noise, state.settings
        action = torch.where(self.warming_up(state), uniform, self.greedy(state, obs))
        std = settings["exploration_noise"]
        if self.exploration == "gaussian":
            return perturb(action, std * normal), carry, {}
        carry = ornstein_uhlenbeck(carry, normal, std, settings["ou_theta"], settings["ou_dt"])
        return perturb(action, carry), carry, {}

    def greedy(self, state: DDPGState, obs: Tensor) -> Tensor:
        return state.actor(state.experience.normalize_obs(obs))

    def run_update(
        self, call: Call, state: DDPGState, batch: Transition, noise: Any
    ) -> tuple[DDPGState, Metrics]:
        state, out = call.step(self._critic_step_and_due, state, batch, noise)
        due, metrics = out
        state, actor_metrics = call.step(self.actor_step, state, batch.obs, where=due)
        return state, metrics | actor_metrics

    def critic_step(
        self, state: DDPGState, batch: Transition, noise: Any
    ) -> tuple[DDPGState, Metrics]:
        """Step the critics, then move their targets by `critic_step_tau` if it is set."""
        batch, settings = state.experience.normalize(batch), state.settings
        target, lr = self._critic_target(state, batch, noise), self.rate(state, "critic_lr")
        critics, metrics = fit_critics(state.critics, batch, target, self.critic_loss, lr, settings)
        targets = state.targets
        if "critic_step_tau" in settings:
            targets = polyak(targets, networks(critics), settings["critic_step_tau"])
        return state._replace(critics=critics, targets=targets), metrics

    def actor_step(self, state: DDPGState, obs: Tensor) -> tuple[DDPGState, Metrics]:
        """Step the actor up the first critic at `obs` `[B, features]`, then move every target."""
        obs, settings = state.experience.normalize_obs(obs), state.settings

        def objective(actor: Net) -> tuple[Tensor, Metrics]:
            return call_loss(self.actor_loss, settings, state.critics[0](obs, actor(obs)))

        grads, value, metrics = gradient(objective, state.actor.params)
        lr, tau = self.rate(state, "actor_lr"), settings["tau"]
        actor, norm = state.actor.step(grads, lr, settings.get("max_grad_norm"))
        state = state._replace(
            actor=actor,
            actor_target=polyak(state.actor_target, actor.params, settings.get("actor_tau", tau)),
            targets=polyak(state.targets, networks(state.critics), tau),
        )
        return state, metrics | {"actor_loss": value, "actor_grad_norm": norm}

    def _critic_target(self, state: DDPGState, batch: Transition, noise: Any) -> Tensor:
        """`[B]`: what the critics learn for a normalised batch."""
        next_value = self._target_value(state, batch.next_obs, noise)
        return td_target(batch.reward, next_value, batch.terminated, state.settings["gamma"])

    def _target_value(self, state: DDPGState, obs: Tensor, noise: Any = ()) -> Tensor:
        """`[B]`: `Q(s, mu(s))` by the target networks, for normalised observations."""
        return lowest_q(state.targets, obs, self._target_action(state, obs, noise))

    def _target_action(self, state: DDPGState, obs: Tensor, noise: Any) -> Tensor:
        return state.actor_target(obs)

    def _critic_step_and_due(
        self, state: DDPGState, batch: Transition, noise: Any
    ) -> tuple[DDPGState, tuple[Tensor, Metrics]]:
        """Each member counts its own updates, since masks can leave members at different counts."""
        due = state.critics[0].adam.steps % self.policy_delay == 0
        state, metrics = self.critic_step(state, batch, noise)
        return state, (due, metrics)


def action_size(state: DDPGState) -> int:
    return state.actor.params.architecture.size
