"""Twin delayed DDPG (Fujimoto et al. 2018)."""

from dataclasses import dataclass
from typing import Any

from gymnasium import Space
from torch import Tensor

from fnrl.algorithms.common import (
    add_ons,
    critic_ensemble,
    deterministic,
    encoders,
    extra_loss,
    gsde,
)
from fnrl.algorithms.common.action_noise import GaussianNoise, OrnsteinUhlenbeckNoise, action_size
from fnrl.algorithms.common.critics import bootstrapped
from fnrl.algorithms.common.deterministic import (
    DeterministicAddOns,
    DeterministicSettings,
    climb_critic,
    move_targets,
    new_state,
    step_critics,
)
from fnrl.algorithms.common.deterministic import DeterministicState as State
from fnrl.core import random
from fnrl.core.losses import Metrics
from fnrl.core.settings import choice, count, swept
from fnrl.core.spaces import observation_size
from fnrl.data.transition import Transition
from fnrl.kernels.exploration import smooth_target

EXPLORERS = {
    "gaussian": GaussianNoise,
    "ou": OrnsteinUhlenbeckNoise,
    "gsde": gsde.StateDependentNoise,
}


@dataclass(frozen=True, kw_only=True)
class TD3Settings(DeterministicSettings):
    policy_delay: int = count(2)  # critic steps for each actor step
    target_noise: float = swept(0.2)
    target_noise_clip: float = swept(0.5)
    exploration: str = choice(*EXPLORERS)


@dataclass(frozen=True, kw_only=True)
class TD3(DeterministicAddOns, gsde.GSDESettings, TD3Settings):
    """A deterministic actor with twin critics, a smoothed target action and delayed actor steps."""

    @property
    def loop(self) -> str:  # type: ignore[override]
        return "episodic" if self.train_freq_unit == "episode" else "replay"

    @property
    def _explorer(self) -> GaussianNoise:
        return EXPLORERS[self.exploration](self)

    def check_settings(self) -> None:
        self._explorer.check_settings()
        deterministic.check_settings(self, critics=2)
        gsde.refuse_settings_if_off(self)

    def init(self, key: Tensor, observation_space: Space, action_space: Space) -> State:
        state = new_state(self, key, observation_space, action_space, critics=2)
        state = self._explorer.init(state, key, observation_size(observation_space))
        return add_ons.started(self, state, key)

    def new_carry(self, state: State) -> Any:
        return self._explorer.new_carry(state)

    def noise_index(self, step: Tensor) -> Tensor:
        return self._explorer.noise_index(step)

    def act_noise(self, state: State, key: Tensor) -> Any:
        return self._explorer.noise(state, key)

    def act(self, state: State, carry: Any, obs: Tensor, noise: Any) -> tuple[Tensor, Any, Metrics]:
        return self._explorer.act(state, carry, obs, noise)

    def greedy(self, state: State, obs: Tensor) -> Tensor:
        return state.actor(encoders.perceived(state, obs))

    def observe(self, state: State, rollout: Transition) -> tuple[State, Metrics]:
        state, learned = self._explorer.learn(state, rollout)
        state, _ = super().observe(state, rollout)
        state, followed = self._explorer.follow(state)
        return state, learned | followed

    def update_noise(self, state: State, key: Tensor) -> Tensor:
        """`[batch_size, action size]`: standard normal draws that smooth the target action."""
        return random.normal(key, (self.batch_size, action_size(state)))

    run_update = deterministic.run_update
    _extra_step = extra_loss.extra_step
    _critic_step_and_due = deterministic.critic_step_and_due

    def critic_step(self, state: State, batch: Transition, noise: Tensor) -> tuple[State, Metrics]:
        """Step the critics, then move their targets by `critic_step_tau` if that is set."""
        batch = state.experience.normalize(batch)
        return step_critics(self, state, batch, self._critic_target(state, batch, noise))

    def _critic_target(self, state: State, batch: Transition, noise: Tensor) -> Tensor:
        """`[B]`: `r + gamma min(Q1', Q2')(s', mu'(s') + clipped noise)`, for a normalised batch."""
        settings = state.settings
        std, limit = settings["target_noise"], settings["target_noise_clip"]
        next_obs = encoders.encoded(state, batch.next_obs)
        next_action = smooth_target(state.actor_target(next_obs), noise, std, limit)
        next_value = critic_ensemble.target_q(self, state, next_obs, next_action)
        return bootstrapped(self, state, batch, next_value)

    def actor_step(self, state: State, obs: Tensor) -> tuple[State, Metrics]:
        """Step the actor up the first critic at `obs` `[B, features]`, then move every target."""
        state, metrics = climb_critic(self, state, encoders.perceived(state, obs))
        return move_targets(state), metrics
