"""Proximal policy optimisation (Schulman et al. 2017)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from gymnasium import Space
from torch import Tensor

from fnrl.algorithms.base import Settings
from fnrl.algorithms.common import add_ons, encoded_rollouts, encoders, extra_loss, philosophers
from fnrl.algorithms.common.encoded_rollouts import MaybeFrames
from fnrl.algorithms.common.encoders import EncoderSettings
from fnrl.algorithms.common.extra_loss import ExtraLossSettings
from fnrl.algorithms.common.philosophers import Philosophers, PhilosopherSettings
from fnrl.algorithms.common.policy_gradient import (
    PolicySettings,
    Rows,
    actor_and_critic,
    bounded,
    check_policy_settings,
    rows_with_advantages,
    sampled_action,
)
from fnrl.core import random
from fnrl.core.call import Call, skipped
from fnrl.core.errors import FnrlError
from fnrl.core.losses import Loss, Metrics, call_loss
from fnrl.core.settings import count, loss, swept
from fnrl.core.spaces import describe_actions
from fnrl.core.tree import select, take, tree_map
from fnrl.data.frames import with_flat_observations
from fnrl.data.normalizers import Experience
from fnrl.data.transition import Transition
from fnrl.kernels.distributions import sampling_noise
from fnrl.kernels.losses import approximate_kl, clipped_surrogate, mse, pessimistic_value
from fnrl.optim.learner import Learner, gradient


@dataclass(frozen=True, kw_only=True)
class PPOSettings(PolicySettings):
    lr: float = swept(1e-3)
    max_grad_norm: float | None = swept(0.5, optional=True)
    epochs: int = count(4, high=1000)
    batch_size: int = count(128)  # rows left over by an epoch's last full minibatch sit it out
    clip: float = swept(0.2)
    value_coef: float = swept(0.5)
    entropy_coef: float = swept(0.0)
    value_clip: float | None = swept(None)
    target_kl: float | None = swept(None)  # an update ends at the first minibatch beyond it
    policy_loss: Loss = loss(clipped_surrogate)  # of (ratio, advantage)
    value_loss: Loss = loss(mse)  # of (value, returns)


class PPOState(NamedTuple):
    actor: Learner
    critic: Learner
    settings: Settings
    experience: Experience
    philosophers: Philosophers | tuple[()] = ()


@dataclass(frozen=True, kw_only=True)
class PPO(EncoderSettings, ExtraLossSettings, PhilosopherSettings, PPOSettings):
    """Clipped policy gradients over minibatches of a fresh rollout. Discrete or continuous."""

    def check_settings(self) -> None:
        check_ppo_settings(self)
        philosophers.check_settings(self)

    def init(self, key: Tensor, observation_space: Space, action_space: Space) -> PPOState:
        encoder, inputs = encoders.new_shared(self, key, observation_space)
        actor, critic = actor_and_critic(self, key, inputs, action_space)
        state = PPOState(
            actor=Learner.of(actor),
            critic=Learner.of(critic),
            settings=self.setting_tensors(),
            experience=encoders.new_experience(self, observation_space),
            philosophers=philosophers.new_queue(self, key, critic),
        )
        state, size = encoders.with_shared(state, encoder), describe_actions(action_space).size
        return add_ons.started(self, extra_loss.with_network(self, state, key, inputs, size), key)

    def act_noise(self, state: PPOState, key: Tensor) -> Tensor:
        return sampling_noise(key, self.num_envs, state.actor.params.architecture.actions)

    def act(
        self, state: PPOState, carry: Any, obs: Tensor, noise: Tensor
    ) -> tuple[Tensor, Any, Metrics]:
        obs = encoders.perceived(state, obs)
        action, extras = sampled_action(state.actor(obs), noise, self.squash)
        return action, carry, extras | encoded_rollouts.value_to_keep(state, obs)

    def greedy(self, state: PPOState, obs: Tensor) -> Tensor:
        return bounded(state.actor(encoders.perceived(state, obs)).mode(), self.squash)

    def update_noise(self, state: PPOState, key: Tensor) -> Any:
        return philosophers.with_newcomer(minibatches(self, key), state, key)

    def run_update(
        self, call: Call, state: PPOState, batch: Transition, noise: Any
    ) -> tuple[PPOState, Metrics]:
        indices, newcomer = philosophers.split_noise(noise)
        batch, frames = encoded_rollouts.split_frames(batch)
        rows, going, rollout_metrics = (
            encoded_rollouts.prepare(call, state, batch, frames, self.normalize_advantage)
            if encoders.weights_of(state)
            else call(self._prepare, state, batch)
        )
        shown = [batch] if extra_loss.is_on(self) else []
        (state, _), metrics = call.scan(
            self._minibatch_step, (state, going), indices, rows, frames, *shown
        )
        state, swap_metrics = philosophers.end_update(self, call, state, newcomer)
        return state, rollout_metrics | metrics | swap_metrics

    def _prepare(self, state: PPOState, rollout: Transition) -> tuple[Rows, Tensor, Metrics]:
        """The rows to learn from, and the flag that `target_kl` clears."""
        rollout, critic = state.experience.normalize(rollout), state.critic.params
        rows, metrics = rows_with_advantages(
            critic, rollout, state.settings, self.normalize_advantage
        )
        return rows, torch.ones_like(state.settings["lr"], dtype=torch.bool), metrics

    def _minibatch_step(
        self,
        carry: tuple[PPOState, Tensor],
        index: Tensor,
        rows: Rows,
        frames: MaybeFrames = (),
        rollout: Transition | None = None,
    ) -> tuple[tuple[PPOState, Tensor], Metrics]:
        """One clipped step of each network, on the rows at `index`."""
        before, going = carry
        state, batch, settings = before, take(rows, index), before.settings
        extra_metrics: Metrics = {}
        if rollout is not None:
            shown = _transitions(state, rollout, index, batch, frames)
            state, extra_metrics = extra_loss.owe_gradients(self, state, shown)
        inputs = encoded_rollouts.encoder_inputs(state, batch.obs, frames)

        def total(nets: Any) -> tuple[Tensor, tuple[Tensor, Metrics]]:
            obs = encoders.through(nets[2], inputs)
            value, metrics = objective(self, nets[0], nets[1], batch._replace(obs=obs), settings)
            return value, (obs, metrics)

        nets = state.actor.params, state.critic.params, encoders.weights_of(state)
        grads, _, extras = gradient(total, nets, state.actor.key)
        obs, metrics = extras
        lr, max_norm = self.rate(state), settings.get("max_grad_norm")
        actor, metrics["actor_grad_norm"] = state.actor.step(grads[0], lr, max_norm)
        critic, metrics["critic_grad_norm"] = state.critic.step(grads[1], lr, max_norm)
        spares, metrics = philosophers.imitate(self, state, obs, metrics)
        moved = state._replace(actor=actor, critic=critic, philosophers=spares)
        moved, encoder_metrics = encoders.step(moved, grads[2], lr)
        return within_target_kl(before, moved, going, extra_metrics | metrics | encoder_metrics)


def _transitions(
    state: PPOState, rollout: Transition, index: Tensor, rows: Rows, frames: MaybeFrames
) -> Transition:
    """A minibatch as `extra_loss` sees it: normalised, with its advantages among the extras."""
    batch = with_flat_observations(tree_map(lambda x: x.flatten(0, 1)[index], rollout), frames)
    own = {"value": rows.value, "advantage": rows.advantage, "returns": rows.returns}
    return state.experience.normalize(batch)._replace(extras=batch.extras | own)


def objective(
    algo: PPOSettings,
    actor: Callable[..., Any],
    critic: Callable[..., Any],
    batch: Rows,
    settings: Settings,
) -> tuple[Tensor, Metrics]:
    """`policy_loss + value_coef * value_loss - entropy_coef * entropy`, and its parts."""
    policy = actor(batch.obs)
    log_ratio = policy.log_prob(batch.sample) - batch.log_prob
    ratio, entropy, value = log_ratio.exp(), policy.entropy().mean(), critic(batch.obs)
    if "value_clip" in settings:
        value = pessimistic_value(value, batch.value, batch.returns, settings["value_clip"])
    policy_loss, policy_metrics = call_loss(algo.policy_loss, settings, ratio, batch.advantage)
    value_loss, value_metrics = call_loss(algo.value_loss, settings, value, batch.returns)
    total = policy_loss + settings["value_coef"] * value_loss - settings["entropy_coef"] * entropy
    metrics = {
        "loss": total,
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy": entropy,
        "approx_kl": approximate_kl(log_ratio),
        "clip_fraction": ((ratio - 1).abs() > settings["clip"]).to(ratio.dtype).mean(),
    }
    return total, policy_metrics | value_metrics | metrics


def within_target_kl(
    state: Any, moved: Any, going: Tensor, metrics: Metrics
) -> tuple[tuple[Any, Tensor], Metrics]:
    """Keep a step only while no minibatch has passed `target_kl`, if that is set."""
    if "target_kl" not in state.settings:
        return (moved, going), metrics
    within = going & (metrics["approx_kl"] <= state.settings["target_kl"])
    return (select(within, moved, state), within), select(going, metrics, skipped(metrics))


def minibatches(algo: PPOSettings, key: Tensor) -> Tensor:
    """`[minibatches, batch_size]`: the rows of each gradient step, over all epochs."""
    rows = algo.rollout_steps * algo.num_envs
    order = random.permutations(key, algo.epochs, rows)
    return order[:, : rows - rows % algo.batch_size].reshape(-1, algo.batch_size)


def check_ppo_settings(algo: PPOSettings) -> None:
    check_policy_settings(algo)
    rows = algo.rollout_steps * algo.num_envs
    if algo.batch_size > rows:
        raise FnrlError(
            f"batch_size {algo.batch_size} is more than the {rows} rows of a rollout; "
            "lower it, or raise rollout_steps or num_envs"
        )
