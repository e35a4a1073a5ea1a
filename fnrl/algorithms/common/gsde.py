"""State-dependent exploration for a deterministic actor (gSDE; Raffin et al. 2021).

The noise is a random linear function of the actor's last hidden activation. Its scale, `log_std`,
learns by a policy gradient on each fresh rollout, with a value network as the baseline.
"""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnrl.algorithms.base import Settings
from fnrl.algorithms.common.action_noise import GaussianNoise, action_size
from fnrl.core import random
from fnrl.core.call import direct
from fnrl.core.errors import FnrlError
from fnrl.core.losses import Metrics
from fnrl.core.settings import added_value, count, flag, function, refuse_unused, swept
from fnrl.data.transition import Transition
from fnrl.kernels.distributions import Gaussian
from fnrl.kernels.exploration import sde_log_std, sde_noise
from fnrl.kernels.losses import mse
from fnrl.kernels.returns import lambda_returns
from fnrl.nets.heads import Scalar
from fnrl.nets.net import Net
from fnrl.optim.learner import Learner, gradient
from fnrl.optim.schedules import Schedule


@dataclass(frozen=True, kw_only=True)
class GSDESettings:
    sde_sample_freq: int | None = count(None)  # steps between draws within a rollout
    sde_log_std_init: float = swept(-3.0, low=-20.0, high=20.0)
    sde_full_std: bool = flag(False)  # a log-std for each feature and action, not each feature
    sde_lr: float = swept(3e-4)  # constant
    sde_entropy_coef: float = swept(0.0)
    sde_value_coef: float = swept(0.5)
    sde_max_grad_norm: float | None = swept(1.0, optional=True)  # of the log-std alone
    sde_schedule: Schedule | None = function()  # gives the log-std, which then does not learn


_NAMES = {entry.name for entry in fields(GSDESettings)}


def refuse_settings_if_off(algo: Any) -> None:
    if algo.exploration != "gsde":
        refuse_unused(algo, "unless exploration is 'gsde'", *_NAMES)


class GSDE(NamedTuple):
    """`log_std` is `[F, 1]` or `[F, action size]`. With a schedule there is no `value`."""

    log_std: Learner
    value: Learner | None

    def sample(self, actor: Net, obs: Tensor, normal: Tensor) -> Tensor:
        """The unclamped action, for normalised `obs` `[E, features]` and `[E, F, size]` draws."""
        return actor(obs) + sde_noise(_features(actor, obs), self.log_std.params, normal)

    def returns(self, rollout: Transition, gamma: Tensor) -> Tensor:
        """`[T, E]`: the discounted returns of a normalised rollout, bootstrapped where cut off."""
        assert self.value is not None
        next_value = self.value(rollout.next_obs)
        return lambda_returns(
            rollout.reward, next_value, rollout.terminated, rollout.truncated, gamma, 1.0
        )

    def step(
        self, actor: Net, obs: Tensor, sample: Tensor, returns: Tensor, settings: Settings
    ) -> tuple["GSDE", Metrics]:
        """One Adam step on `policy_loss - entropy_coef entropy + value_coef mse(V, G)`.

        The policy loss is `-mean((G - V) log N(sample))`, with `G - V` as a constant.
        """
        assert self.value is not None
        mean, features = actor(obs), _features(actor, obs)

        def objective(params: tuple[Tensor, Net]) -> tuple[Tensor, Metrics]:
            policy = Gaussian(mean, sde_log_std(features, params[0]).expand_as(mean))
            value, entropy = params[1](obs), policy.entropy().mean()
            policy_loss = -((returns - value).detach() * policy.log_prob(sample)).mean()
            value_loss = mse(value, returns)
            bonus = settings["sde_entropy_coef"] * entropy
            return policy_loss - bonus + settings["sde_value_coef"] * value_loss, {
                "sde_policy_loss": policy_loss,
                "sde_value_loss": value_loss,
                "sde_entropy": entropy,
            }

        params = self.log_std.params, self.value.params
        grads, total, metrics = gradient(objective, params, self.value.key)
        lr = settings["sde_lr"]
        log_std, norm = self.log_std.step(grads[0], lr, settings.get("sde_max_grad_norm"))
        value, _ = self.value.step(grads[1], lr)
        return GSDE(log_std, value), metrics | {"sde_loss": total, "sde_grad_norm": norm}


@dataclass(frozen=True)
class StateDependentNoise(GaussianNoise):
    """gSDE as an algorithm's way to explore. Its `state.exploration` is a `GSDE`."""

    def check_settings(self) -> None:
        super().check_settings()
        algo = self.algo
        refuse_unused(algo, "with gSDE, whose scale is sde_log_std_init", "exploration_noise")
        if algo.sde_schedule is not None:
            learning = _NAMES - {"sde_sample_freq", "sde_schedule"}
            refuse_unused(algo, "when sde_schedule sets the log-std", *learning)
        if algo.actor_network is not None or added_value(algo, "encoder"):
            raise FnrlError(
                "gSDE reads the last hidden layer of the built-in actor; "
                "drop actor_network and encoder, or choose another exploration"
            )
        if algo.train_freq_unit == "episode":
            raise FnrlError(
                "gSDE needs rollouts of a fixed length; set train_freq_unit to 'step', "
                "and train_freq to that length"
            )

    def init(self, state: Any, key: Tensor, features: int) -> Any:
        algo, baseline = self.algo, None
        shape = (features, *algo.hidden)[-1], action_size(state) if algo.sde_full_std else 1
        if algo.sde_schedule is None:
            value = Scalar(algo.body(algo.critic_network, features, 1))
            baseline = Learner.of(Net.init(value, random.fold_in(key, "value")))
        log_std = Learner.of(torch.full(shape, algo.sde_log_std_init))
        return self.follow(state._replace(exploration=GSDE(log_std, baseline)))[0]

    def noise_index(self, step: Tensor) -> Tensor:
        """The matrix is kept from one draw to the next. Warm-up actions are always fresh."""
        algo, within = self.algo, step % self.algo.train_freq
        warming_up = (step - within) * algo.num_envs < algo.learning_starts
        age = within % (algo.sde_sample_freq or algo.train_freq)
        return torch.where(warming_up, step, step - age)

    def normal_shape(self, state: Any) -> tuple[int, ...]:
        return self.algo.num_envs, len(state.exploration.log_std.params), action_size(state)

    def act(
        self, state: Any, carry: Any, obs: Tensor, noise: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, Any, Metrics]:
        (normal, uniform), obs = noise, state.experience.normalize_obs(obs)
        sample = state.exploration.sample(state.actor.params, obs, normal)
        action = torch.where(self.algo.warming_up(state), uniform, sample.clamp(-1, 1))
        return action, carry, {"sample": sample}

    def learn(self, state: Any, rollout: Transition) -> tuple[Any, Metrics]:
        if self.algo.sde_schedule is not None:
            return state, {}
        return direct.step(_learn_scale, state, rollout, where=~self.algo.warming_up(state))

    def follow(self, state: Any) -> tuple[Any, Metrics]:
        log_std, schedule = state.exploration.log_std, self.algo.sde_schedule
        if schedule is not None:
            scheduled = torch.zeros_like(log_std.params) + schedule(self.algo.remaining(state))
            state = state._replace(exploration=GSDE(log_std._replace(params=scheduled), None))
        return state, {"sde_log_std": state.exploration.log_std.params.mean()}


def _learn_scale(state: Any, rollout: Transition) -> tuple[Any, Metrics]:
    rollout, settings = state.experience.normalize(rollout), state.settings
    returns = state.exploration.returns(rollout, settings["gamma"])
    exploration, metrics = state.exploration.step(
        state.actor.params, rollout.obs, rollout.extras["sample"], returns, settings
    )
    return state._replace(exploration=exploration), metrics


def _features(actor: Net, obs: Tensor) -> Tensor:
    return actor.architecture.body.features(actor.weights, obs)  # type: ignore[attr-defined]
