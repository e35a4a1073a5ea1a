"""Twin delayed DDPG (Fujimoto et al. 2018), with state-dependent exploration as an option."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from gymnasium import Space
from torch import Tensor

from fnrl.algorithms.ddpg import DDPG, DDPGState, action_size
from fnrl.algorithms.gsde import GSDE
from fnrl.algorithms.unused import refuse_unused
from fnrl.core import random
from fnrl.core.call import direct
from fnrl.core.errors import FnrlError
from fnrl.core.losses import Metrics
from fnrl.core.settings import choice, count, flag, function, swept
from fnrl.core.spaces import observation_size
from fnrl.data.transition import Transition
from fnrl.kernels.exploration import smooth_target
from fnrl.nets.heads import Scalar
from fnrl.nets.net import Net
from fnrl.optim.learner import Learner
from fnrl.optim.schedules import Schedule

SDE_LEARNING = (
    "sde_log_std_init",
    "sde_full_std",
    "sde_lr",
    "sde_entropy_coef",
    "sde_value_coef",
    "sde_max_grad_norm",
)


@dataclass(frozen=True, kw_only=True)
class TD3(DDPG):
    """DDPG with twin critics, a smoothed target action and a delayed actor."""

    _num_critics: ClassVar[int] = 2

    policy_delay: int = count(2)
    target_noise: float = swept(0.2)
    target_noise_clip: float = swept(0.5)
    exploration: str = choice("gaussian", "ou", "gsde")
    sde_sample_freq: int | None = count(None)  # steps between draws within a rollout
    sde_log_std_init: float = swept(-3.0, low=-20.0, high=20.0)
    sde_full_std: bool = flag(False)  # a log-std for each feature and action, not each feature
    sde_lr: float = swept(3e-4)  # constant
    sde_entropy_coef: float = swept(0.0)
    sde_value_coef: float = swept(0.5)
    sde_max_grad_norm: float | None = swept(1.0, optional=True)  # of the log-std alone
    sde_schedule: Schedule | None = function()  # gives the log-std, which then does not learn

    def check_settings(self) -> None:
        super().check_settings()
        if self.exploration != "gsde":
            unused = "sde_sample_freq", "sde_schedule", *SDE_LEARNING
            refuse_unused(self, "unless exploration is 'gsde'", *unused)
            return
        refuse_unused(self, "with gSDE, whose scale is sde_log_std_init", "exploration_noise")
        if self.sde_schedule is not None:
            refuse_unused(self, "when sde_schedule sets the log-std", *SDE_LEARNING)
        if self.actor_network is not None:
            raise FnrlError(
                "gSDE reads the last hidden layer of the built-in actor; "
                "drop actor_network, or choose another exploration"
            )
        if self.train_freq_unit == "episode":
            raise FnrlError(
                "gSDE needs rollouts of a fixed length; set train_freq_unit to 'step', "
                "and train_freq to that length"
            )

    def init(self, key: Tensor, observation_space: Space, action_space: Space) -> DDPGState:
        state = super().init(key, observation_space, action_space)
        if self.exploration != "gsde":
            return state
        features = observation_size(observation_space)
        shape = (features, *self.hidden)[-1], action_size(state) if self.sde_full_std else 1
        log_std = Learner.of(torch.full(shape, self.sde_log_std_init))
        if self.sde_schedule is not None:
            return self._follow_schedule(state._replace(exploration=GSDE(log_std, None)))
        value = Scalar(self.body(self.critic_network, features, 1))
        baseline = Learner.of(Net.init(value, random.fold_in(key, "value")))
        return state._replace(exploration=GSDE(log_std, baseline))

    def noise_index(self, step: Tensor) -> Tensor:
        """gSDE keeps its matrix from one draw to the next. Warm-up actions are always fresh."""
        if self.exploration != "gsde":
            return step
        within = step % self.train_freq
        warming_up = (step - within) * self.num_envs < self.learning_starts
        age = within % (self.sde_sample_freq or self.train_freq)
        return torch.where(warming_up, step, step - age)

    def _normal_shape(self, state: DDPGState) -> tuple[int, ...]:
        if self.exploration != "gsde":
            return super()._normal_shape(state)
        return self.num_envs, len(state.exploration.log_std.params), action_size(state)

    def act(
        self, state: DDPGState, carry: Any, obs: Tensor, noise: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, Any, Metrics]:
        if self.exploration != "gsde":
            return super().act(state, carry, obs, noise)
        (normal, uniform), obs = noise, state.experience.normalize_obs(obs)
        sample = state.exploration.sample(state.actor.params, obs, normal)
        action = torch.where(self.warming_up(state), uniform, sample.clamp(-1, 1))
        return action, carry, {"sample": sample}

    def observe(self, state: DDPGState, rollout: Transition) -> tuple[DDPGState, Metrics]:
        if self.exploration != "gsde":
            return super().observe(state, rollout)
        if self.sde_schedule is not None:
            state, metrics = super().observe(state, rollout)
            state = self._follow_schedule(state)
        else:
            # This comes first, so that it sees the normaliser that the rollout acted with.
            on_policy = ~self.warming_up(state)
            state, metrics = direct.step(self._learn_noise, state, rollout, where=on_policy)
            state, _ = super().observe(state, rollout)
        return state, metrics | {"sde_log_std": state.exploration.log_std.params.mean()}

    def update_noise(self, state: DDPGState, key: Tensor) -> Tensor:
        """`[batch_size, action size]`: standard normal draws that smooth the target action."""
        return random.normal(key, (self.batch_size, action_size(state)))

    def _target_action(self, state: DDPGState, obs: Tensor, noise: Tensor) -> Tensor:
        std, limit = state.settings["target_noise"], state.settings["target_noise_clip"]
        return smooth_target(state.actor_target(obs), noise, std, limit)

    def _learn_noise(self, state: DDPGState, rollout: Transition) -> tuple[DDPGState, Metrics]:
        rollout, settings = state.experience.normalize(rollout), state.settings
        returns = state.exploration.returns(rollout, settings["gamma"])
        exploration, metrics = state.exploration.step(
            state.actor.params, rollout.obs, rollout.extras["sample"], returns, settings
        )
        return state._replace(exploration=exploration), metrics

    def _follow_schedule(self, state: DDPGState) -> DDPGState:
        assert self.sde_schedule is not None
        log_std = state.exploration.log_std
        scheduled = torch.zeros_like(log_std.params) + self.sde_schedule(self.remaining(state))
        return state._replace(exploration=GSDE(log_std._replace(params=scheduled), None))
