"""Proximal policy optimisation (Schulman et al. 2017)."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from gymnasium import Space
from torch import Tensor

from fnrl.algorithms.base import Settings
from fnrl.algorithms.on_policy import PolicyGradient, Rows
from fnrl.algorithms.philosophers import Philosophers, newcomer
from fnrl.core import random
from fnrl.core.call import Call, skipped
from fnrl.core.errors import FnrlError
from fnrl.core.losses import Loss, Metrics, call_loss
from fnrl.core.settings import count, loss, swept
from fnrl.core.spaces import Actions, observation_size
from fnrl.core.tree import select, take
from fnrl.data.normalizers import Experience
from fnrl.data.transition import Transition
from fnrl.kernels.losses import approximate_kl, clipped_surrogate, mse, pessimistic_value
from fnrl.nets.net import Net
from fnrl.optim.learner import Learner, gradient


@dataclass(frozen=True, kw_only=True)
class Proximal(PolicyGradient):
    """PPO's objective and its epochs of minibatches, whatever the networks are."""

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

    def check_settings(self) -> None:
        super().check_settings()
        rows = self.rollout_steps * self.num_envs
        if self.batch_size > rows:
            raise FnrlError(
                f"batch_size {self.batch_size} is more than the {rows} rows of a rollout; "
                "lower it, or raise rollout_steps or num_envs"
            )

    @abstractmethod
    def _rows(self, state: Any, rollout: Any) -> tuple[Any, Metrics]:
        """What minibatches are taken from."""

    @abstractmethod
    def _descend(self, state: Any, index: Any, rows: Any) -> tuple[Any, Metrics]:
        """One gradient step on the rows at `index`. The metrics include `approx_kl`."""

    def _minibatches(self, key: Tensor) -> Tensor:
        """`[minibatches, batch_size]`: the rows of each gradient step, over all epochs."""
        rows = self.rollout_steps * self.num_envs
        order = random.permutations(key, self.epochs, rows)
        return order[:, : rows - rows % self.batch_size].reshape(-1, self.batch_size)

    def run_update(self, call: Call, state: Any, batch: Any, noise: Any) -> tuple[Any, Metrics]:
        rows, going, rollout_metrics = call(self._prepare, state, batch)
        (state, _), metrics = call.scan(self._minibatch_step, (state, going), noise, rows)
        return state, rollout_metrics | metrics

    def _prepare(self, state: Any, rollout: Any) -> tuple[Any, Tensor, Metrics]:
        """The rows to learn from, and the flag that `target_kl` clears."""
        rows, metrics = self._rows(state, rollout)
        return rows, torch.ones_like(state.settings["lr"], dtype=torch.bool), metrics

    def _minibatch_step(
        self, carry: tuple[Any, Tensor], index: Any, rows: Any
    ) -> tuple[tuple[Any, Tensor], Metrics]:
        state, going = carry
        moved, metrics = self._descend(state, index, rows)
        if "target_kl" not in state.settings:
            return (moved, going), metrics
        within = going & (metrics["approx_kl"] <= state.settings["target_kl"])
        return (select(within, moved, state), within), select(going, metrics, skipped(metrics))

    def _objective(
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
            "loss": total,
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "approx_kl": approximate_kl(log_ratio),
            "clip_fraction": ((ratio - 1).abs() > settings["clip"]).to(ratio.dtype).mean(),
        }
        return total, policy_metrics | value_metrics | metrics


class PPOState(NamedTuple):
    actor: Learner
    critic: Learner
    settings: Settings
    experience: Experience
    philosophers: Philosophers | tuple[()] = ()


class PhilosopherNoise(NamedTuple):
    """An update's randomness when there are philosophers. `newcomer` is used only by a swap."""

    minibatches: Tensor
    newcomer: Net


@dataclass(frozen=True, kw_only=True)
class PPO(Proximal):
    """Clipped policy gradients over minibatches of a fresh rollout. Discrete or continuous."""

    philosophers: int = count(0, low=0, high=100)  # spare critics that imitate the critic
    lr_philosopher: float | None = swept(None)
    swap_every: int = count(100)  # updates between promotions of the oldest philosopher

    def check_settings(self) -> None:
        super().check_settings()
        if self.philosophers and self.critic_network is not None:
            raise FnrlError(
                "philosophers start new critics inside a compiled update, which cannot build a "
                "critic_network; leave out one of the two"
            )

    def init(self, key: Tensor, observation_space: Space, action_space: Space) -> PPOState:
        features = observation_size(observation_space)
        actor, critic = self._networks(key, features, action_space)
        keys = random.bits(random.fold_in(key, "philosophers"), (self.philosophers,))
        spares = [newcomer(critic, spare_key) for spare_key in keys]
        return PPOState(
            actor=Learner.of(actor),
            critic=Learner.of(critic),
            settings=self.setting_tensors(),
            experience=self.new_experience(features),
            philosophers=Philosophers.of(spares) if spares else (),
        )

    def _actions(self, state: PPOState) -> Actions:
        return state.actor.params.architecture.actions

    def update_noise(self, state: PPOState, key: Tensor) -> Tensor | PhilosopherNoise:
        if not self.philosophers:
            return self._minibatches(key)
        fresh = newcomer(state.critic.params, random.fold_in(key, "newcomer"))
        return PhilosopherNoise(self._minibatches(key), fresh)

    def run_update(
        self, call: Call, state: PPOState, batch: Transition, noise: Any
    ) -> tuple[PPOState, Metrics]:
        if not self.philosophers:
            return super().run_update(call, state, batch, noise)
        state, metrics = super().run_update(call, state, batch, noise.minibatches)
        state, swap_metrics = call.step(self._swap, state, noise.newcomer)
        return state, metrics | swap_metrics

    def _rows(self, state: PPOState, rollout: Transition) -> tuple[Rows, Metrics]:
        rollout = state.experience.normalize(rollout)
        return self._rollout_rows(state.critic.params, rollout, state.settings)

    def _descend(self, state: PPOState, index: Tensor, rows: Rows) -> tuple[PPOState, Metrics]:
        batch, settings, philosophers = take(rows, index), state.settings, state.philosophers
        grads, total, metrics = gradient(
            lambda nets: self._objective(*nets, batch, settings),
            (state.actor.params, state.critic.params),
        )
        lr, max_norm = self.rate(state), settings.get("max_grad_norm")
        actor, metrics["actor_grad_norm"] = state.actor.step(grads[0], lr, max_norm)
        critic, metrics["critic_grad_norm"] = state.critic.step(grads[1], lr, max_norm)
        if philosophers:
            philosophers, imitation = philosophers.imitate(
                batch.obs, state.critic(batch.obs), self.rate(state, "lr_philosopher"), max_norm
            )
            metrics |= {"philosopher_loss": imitation, "loss": total + imitation}
        return state._replace(actor=actor, critic=critic, philosophers=philosophers), metrics

    def _swap(self, state: PPOState, fresh: Net) -> tuple[PPOState, Metrics]:
        assert state.philosophers
        philosophers, critic, due = state.philosophers.rotate(state.critic, fresh, self.swap_every)
        metrics = {"swapped": due.to(state.settings["lr"].dtype)}
        return state._replace(critic=critic, philosophers=philosophers), metrics
