"""Proximal policy optimisation (Schulman et al. 2017)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from gymnasium import Space
from torch import Tensor

from fnrl.algorithms.base import OnPolicy, Settings
from fnrl.algorithms.on_policy import Rows, bounded, explore, rollout_rows
from fnrl.core import random
from fnrl.core.call import Call, skipped
from fnrl.core.errors import FnrlError
from fnrl.core.losses import Loss, Metrics, call_loss
from fnrl.core.settings import count, flag, loss, number, swept
from fnrl.core.spaces import describe_actions, observation_size
from fnrl.core.tree import select, take
from fnrl.data.normalizers import Experience
from fnrl.data.transition import Transition
from fnrl.kernels.distributions import sampling_noise
from fnrl.kernels.losses import approximate_kl, clipped_surrogate, mse, pessimistic_value
from fnrl.nets.heads import Scalar, Stochastic
from fnrl.nets.net import Net
from fnrl.optim.learner import Learner, gradient


class PPOState(NamedTuple):
    actor: Learner
    critic: Learner
    settings: Settings
    experience: Experience


@dataclass(frozen=True, kw_only=True)
class PPO(OnPolicy):
    """Clipped policy gradients over minibatches of a fresh rollout. Discrete or continuous."""

    lr: float = swept(1e-3)
    max_grad_norm: float | None = swept(0.5, optional=True)
    epochs: int = count(4, high=1000)
    batch_size: int = count(128)  # rows left over by an epoch's last full minibatch sit it out
    lam: float = swept(0.95, high=1.0)
    clip: float = swept(0.2)
    value_coef: float = swept(0.5)
    entropy_coef: float = swept(0.0)
    value_clip: float | None = swept(None)
    target_kl: float | None = swept(None)  # an update ends at the first minibatch beyond it
    normalize_advantage: bool = flag(True)  # once, over the whole rollout
    squash: bool = flag(False)  # continuous samples reach [-1, 1] by tanh instead of clipping
    state_dependent_std: bool = flag(False)
    log_std_init: float = number(0.0)  # of a log-std that ignores the state
    log_std_min: float = number(-20.0)  # of one that depends on it
    log_std_max: float = number(2.0)
    policy_loss: Loss = loss(clipped_surrogate)  # of (ratio, advantage)
    value_loss: Loss = loss(mse)  # of (value, returns)

    def check_settings(self) -> None:
        rows = self.rollout_steps * self.num_envs
        if self.batch_size > rows:
            raise FnrlError(
                f"batch_size {self.batch_size} is more than the {rows} rows of a rollout; "
                "lower it, or raise rollout_steps or num_envs"
            )

    def init(self, key: Tensor, observation_space: Space, action_space: Space) -> PPOState:
        features, actions = observation_size(observation_space), describe_actions(action_space)
        free_log_std = None if self.state_dependent_std else self.log_std_init
        outputs = Stochastic.outputs(actions, free_log_std)
        actor = Stochastic(
            self.body(self.actor_network, features, outputs, output_gain=0.01),
            actions,
            free_log_std,
            (self.log_std_min, self.log_std_max),
        )
        critic = Scalar(self.body(self.critic_network, features, 1, output_gain=1.0))
        return PPOState(
            actor=Learner.of(Net.init(actor, random.fold_in(key, "actor"))),
            critic=Learner.of(Net.init(critic, random.fold_in(key, "critic"))),
            settings=self.setting_tensors(),
            experience=self.new_experience(features),
        )

    def act_noise(self, state: PPOState, key: Tensor) -> Tensor:
        return sampling_noise(key, self.num_envs, state.actor.params.architecture.actions)

    def act(
        self, state: PPOState, carry: Any, obs: Tensor, noise: Tensor
    ) -> tuple[Tensor, Any, Metrics]:
        policy = state.actor(state.experience.normalize_obs(obs))
        action, extras = explore(policy, noise, self.squash)
        return action, carry, extras

    def greedy(self, state: PPOState, obs: Tensor) -> Tensor:
        return bounded(state.actor(state.experience.normalize_obs(obs)).mode(), self.squash)

    def update_noise(self, state: PPOState, key: Tensor) -> Tensor:
        """`[minibatches, batch_size]`: the rows of each gradient step, over all epochs."""
        rows = self.rollout_steps * self.num_envs
        order = random.permutations(key, self.epochs, rows)
        return order[:, : rows - rows % self.batch_size].reshape(-1, self.batch_size)

    def run_update(
        self, call: Call, state: PPOState, batch: Transition, noise: Tensor
    ) -> tuple[PPOState, Metrics]:
        rows, going, rollout_metrics = call(self.prepare, state, batch)
        (state, _), metrics = call.scan(self.minibatch_step, (state, going), noise, rows)
        return state, rollout_metrics | metrics

    def prepare(self, state: PPOState, rollout: Transition) -> tuple[Rows, Tensor, Metrics]:
        """The rows to learn from, and the flag that `target_kl` clears."""
        rollout = state.experience.normalize(rollout)
        rows, metrics = rollout_rows(
            state.critic, rollout, state.settings, self.normalize_advantage
        )
        return rows, torch.ones((), dtype=torch.bool, device=rows.obs.device), metrics

    def minibatch_step(
        self, carry: tuple[PPOState, Tensor], index: Tensor, rows: Rows
    ) -> tuple[tuple[PPOState, Tensor], Metrics]:
        state, going = carry
        batch, settings = take(rows, index), state.settings
        grads, total, metrics = gradient(
            lambda nets: self.objective(*nets, batch, settings),
            (state.actor.params, state.critic.params),
        )
        lr, max_norm = self.rate(state), settings.get("max_grad_norm")
        actor, metrics["actor_grad_norm"] = state.actor.step(grads[0], lr, max_norm)
        critic, metrics["critic_grad_norm"] = state.critic.step(grads[1], lr, max_norm)
        moved, metrics = state._replace(actor=actor, critic=critic), metrics | {"loss": total}
        if "target_kl" not in settings:
            return (moved, going), metrics
        within = going & (metrics["approx_kl"] <= settings["target_kl"])
        return (select(within, moved, state), within), select(going, metrics, skipped(metrics))

    def objective(
        self, actor: Callable[..., Any], critic: Callable[..., Any], batch: Rows, settings: Settings
    ) -> tuple[Tensor, Metrics]:
        """`policy_loss + value_coef * value_loss - entropy_coef * entropy`, and its parts."""
        policy = actor(batch.obs)
        log_ratio = policy.log_prob(batch.sample) - batch.log_prob
        ratio, entropy, value = log_ratio.exp(), policy.entropy().mean(), critic(batch.obs)
        if "value_clip" in settings:
            value = pessimistic_value(value, batch.value, batch.returns, settings["value_clip"])
        policy_loss, policy_metrics = call_loss(self.policy_loss, settings, ratio, batch.advantage)
        value_loss, value_metrics = call_loss(self.value_loss, settings, value, batch.returns)
        total = (
            policy_loss + settings["value_coef"] * value_loss - settings["entropy_coef"] * entropy
        )
        metrics = {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "approx_kl": approximate_kl(log_ratio),
            "clip_fraction": ((ratio - 1).abs() > settings["clip"]).to(ratio.dtype).mean(),
        }
        return total, policy_metrics | value_metrics | metrics
