"""Proximal policy optimisation (Schulman et al. 2017)."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from gymnasium import Space
from torch import Tensor

from fnrl.algorithms.base import Settings
from fnrl.algorithms.common import (
    action_masks,
    add_ons,
    encoded_rollouts,
    encoders,
    extra_loss,
    memory,
    philosophers,
)
from fnrl.algorithms.common.action_masks import MaskSettings
from fnrl.algorithms.common.encoded_rollouts import MaybeFrames
from fnrl.algorithms.common.encoders import EncoderSettings
from fnrl.algorithms.common.extra_loss import ExtraLossSettings
from fnrl.algorithms.common.memory import MemorySettings
from fnrl.algorithms.common.philosophers import Philosophers, PhilosopherSettings
from fnrl.algorithms.common.policy_gradient import (
    PolicySettings,
    Rows,
    actor_and_critic,
    check_policy_settings,
    likeliest_action,
    rows_with_advantages,
    sampled_action,
)
from fnrl.algorithms.common.wider_states import with_field
from fnrl.core import random
from fnrl.core.call import Call, skipped
from fnrl.core.errors import FnrlError
from fnrl.core.losses import Loss, Metrics, call_loss
from fnrl.core.settings import count, loss, swept
from fnrl.core.structured_actions import describe_any_actions
from fnrl.core.tree import select, take, tree_map
from fnrl.data.frames import with_flat_observations
from fnrl.data.normalizers import Experience
from fnrl.data.transition import Transition
from fnrl.kernels.distributions import Policy, sampling_noise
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
class PPO(
    MemorySettings,
    MaskSettings,
    EncoderSettings,
    ExtraLossSettings,
    PhilosopherSettings,
    PPOSettings,
):
    """Clipped policy gradients over minibatches of a fresh rollout. For any actions."""

    def check_settings(self) -> None:
        check_ppo_settings(self)
        philosophers.check_settings(self)
        memory.check_settings(self)

    def init(self, key: Tensor, observation_space: Space, action_space: Space) -> PPOState:
        mask = action_masks.span_of(self, observation_space, action_space)
        encoder, features = encoders.new_shared(self, key, observation_space, mask)
        inner_mask = action_masks.after_encoder(mask, encoder, features)
        cells, inputs = memory.new_cells(self, key, features, inner_mask)
        actor, critic = actor_and_critic(self, key, inputs, action_space, mask=inner_mask)
        state = PPOState(
            actor=Learner.of(actor),
            critic=Learner.of(critic),
            settings=self.setting_tensors(),
            experience=encoders.new_experience(self, observation_space, mask),
            philosophers=philosophers.new_queue(self, key, critic),
        )
        state = with_field(encoders.with_shared(state, encoder), "memory", cells)
        sizes = (
            features + action_masks.added_size(inner_mask),
            describe_any_actions(action_space).size,
        )
        return add_ons.started(self, extra_loss.with_network(self, state, key, *sizes), key)

    def new_carry(self, state: PPOState) -> Any:
        """The actor's memory and the critic's."""
        return tuple(memory.blank(state, self.num_envs) for _ in memory.weights_of(state))

    def act_noise(self, state: PPOState, key: Tensor) -> Tensor:
        return sampling_noise(key, self.num_envs, state.actor.params.architecture.actions)

    def act(
        self, state: PPOState, carry: Any, obs: Tensor, noise: Tensor
    ) -> tuple[Any, Any, Metrics]:
        features = encoders.perceived(state, obs)
        for_actor, for_critic, carry, kept = memory.acted(state, features, carry)
        policy = state.actor(for_actor)
        action, extras = sampled_action(policy, noise, self.squash, state.actor.params)
        return action, carry, extras | kept | encoded_rollouts.value_to_keep(state, for_critic)

    def greedy(self, state: PPOState, obs: Tensor) -> Any:
        if memory.weights_of(state):
            raise FnrlError("this policy has memory; call greedy_with_memory(state, memory, obs)")
        return self._likeliest(state, encoders.perceived(state, obs))

    def first_memory(self, state: PPOState) -> Any:
        return memory.blank(state)

    def greedy_with_memory(self, state: PPOState, before: Any, obs: Tensor, /) -> tuple[Any, Any]:
        if not memory.weights_of(state):
            return self.greedy(state, obs), before
        inputs, after = memory.recalled(state, "actor", encoders.perceived(state, obs), before)
        return self._likeliest(state, inputs), after

    def _likeliest(self, state: PPOState, inputs: Tensor) -> Any:
        return likeliest_action(state.actor(inputs), self.squash, state.actor.params)

    def update_noise(self, state: PPOState, key: Tensor) -> Any:
        draw = memory.minibatches if memory.weights_of(state) else minibatches
        return philosophers.with_newcomer(draw(self, key), state, key)

    def run_update(
        self, call: Call, state: PPOState, batch: Transition, noise: Any
    ) -> tuple[PPOState, Metrics]:
        indices, newcomer = philosophers.split_noise(noise)
        batch, frames = encoded_rollouts.split_frames(batch)
        rows, going, rollout_metrics = (
            encoded_rollouts.prepare(call, state, batch, frames, self.normalize_advantage)
            if encoded_rollouts.is_needed(state)
            else call(self._prepare, state, batch)
        )
        shown = [batch] if extra_loss.is_on(self) or memory.weights_of(state) else []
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
        state, batch, settings = before, take(rows, index.flatten()), before.settings
        extra_metrics: Metrics = {}
        if rollout is not None and extra_loss.is_on(self):
            shown = _transitions(state, rollout, index.flatten(), batch, frames)
            state, extra_metrics = extra_loss.owe_gradients(self, state, shown)
        inputs = encoded_rollouts.encoder_inputs(state, batch.obs, frames)

        def total(nets: Any) -> tuple[Tensor, tuple[Tensor, Metrics]]:
            actor, critic, encoder, cells = nets
            features = encoders.through(encoder, inputs)
            for_actor, for_critic = memory.along_sequences(state, cells, features, rollout, index)
            value, metrics = objective(self, actor(for_actor), critic(for_critic), batch, settings)
            return value, (for_critic, metrics)

        beneath = encoders.weights_of(state), memory.weights_of(state)
        nets: Any = state.actor.params, state.critic.params, *beneath
        grads, _, extras = gradient(total, nets, state.actor.key)
        for_critic, metrics = extras
        lr, max_norm = self.rate(state), settings.get("max_grad_norm")
        actor, metrics["actor_grad_norm"] = state.actor.step(grads[0], lr, max_norm)
        critic, metrics["critic_grad_norm"] = state.critic.step(grads[1], lr, max_norm)
        spares, metrics = philosophers.imitate(self, state, for_critic, metrics)
        moved = state._replace(actor=actor, critic=critic, philosophers=spares)
        moved, encoder_metrics = encoders.step(moved, grads[2], lr)
        moved, memory_metrics = memory.step(moved, grads[3], lr)
        metrics = extra_metrics | metrics | encoder_metrics | memory_metrics
        return within_target_kl(before, moved, going, metrics)


def _transitions(
    state: PPOState, rollout: Transition, index: Tensor, rows: Rows, frames: MaybeFrames
) -> Transition:
    """A minibatch as `extra_loss` sees it: normalised, with its advantages among the extras."""
    batch = with_flat_observations(tree_map(lambda x: x.flatten(0, 1)[index], rollout), frames)
    batch = state.experience.normalize(batch)
    own = {"value": rows.value, "advantage": rows.advantage, "returns": rows.returns}
    if memory.weights_of(state):
        own |= memory.outputs_of(state, encoders.encoded(state, batch.obs), batch.extras)
    return batch._replace(extras=batch.extras | own)


def objective(
    algo: PPOSettings,
    policy: Policy,
    value: Tensor,
    batch: Rows,
    settings: Settings,
) -> tuple[Tensor, Metrics]:
    """`policy_loss + value_coef * value_loss - entropy_coef * entropy`, and its parts."""
    log_ratio = policy.log_prob(batch.sample) - batch.log_prob
    ratio, entropy = log_ratio.exp(), policy.entropy().mean()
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
