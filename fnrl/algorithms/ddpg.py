"""Deep deterministic policy gradients (Lillicrap et al. 2016)."""

from dataclasses import dataclass
from typing import Any

from gymnasium import Space
from torch import Tensor

from fnrl.algorithms.common import encoders
from fnrl.algorithms.common.action_noise import GaussianNoise, OrnsteinUhlenbeckNoise
from fnrl.algorithms.common.deterministic import (
    DeterministicSettings,
    climb_first_critic,
    move_targets,
    new_state,
    step_critics,
)
from fnrl.algorithms.common.deterministic import DeterministicState as State
from fnrl.algorithms.common.encoders import EncoderSettings
from fnrl.core.call import Call
from fnrl.core.losses import Metrics
from fnrl.data.transition import Transition
from fnrl.kernels.targets import td_target

EXPLORERS = {"gaussian": GaussianNoise, "ou": OrnsteinUhlenbeckNoise}


@dataclass(frozen=True, kw_only=True)
class DDPG(EncoderSettings, DeterministicSettings):
    """A deterministic actor that climbs its critic, for continuous actions."""

    @property
    def loop(self) -> str:  # type: ignore[override]
        return "episodic" if self.train_freq_unit == "episode" else "replay"

    @property
    def _explorer(self) -> GaussianNoise:
        return EXPLORERS[self.exploration](self)

    def check_settings(self) -> None:
        self._explorer.check_settings()

    def init(self, key: Tensor, observation_space: Space, action_space: Space) -> State:
        return new_state(self, key, observation_space, action_space, critics=1)

    def new_carry(self, state: State) -> Any:
        return self._explorer.new_carry(state)

    def act_noise(self, state: State, key: Tensor) -> Any:
        return self._explorer.noise(state, key)

    def act(self, state: State, carry: Any, obs: Tensor, noise: Any) -> tuple[Tensor, Any, Metrics]:
        return self._explorer.act(state, carry, obs, noise)

    def greedy(self, state: State, obs: Tensor) -> Tensor:
        return state.actor(encoders.perceived(state, obs))

    def run_update(
        self, call: Call, state: State, batch: Transition, noise: Any
    ) -> tuple[State, Metrics]:
        state, out = call.step(self._critic_step_and_due, state, batch, noise)
        due, metrics = out
        state, actor_metrics = call.step(self.actor_step, state, batch.obs, where=due)
        return state, metrics | actor_metrics

    def _critic_step_and_due(
        self, state: State, batch: Transition, noise: Any
    ) -> tuple[State, tuple[Tensor, Metrics]]:
        moved, metrics = self.critic_step(state, batch, noise)
        return moved, (state.updates % self.policy_delay == 0, metrics)

    def critic_step(self, state: State, batch: Transition, noise: Any) -> tuple[State, Metrics]:
        """Step the critic, then move its target by `critic_step_tau` if that is set."""
        batch = state.experience.normalize(batch)
        return step_critics(self, state, batch, self._critic_target(state, batch))

    def _critic_target(self, state: State, batch: Transition, noise: Any = ()) -> Tensor:
        """`[B]`: `r + gamma Q'(s', mu'(s'))`, for a normalised batch."""
        next_value = self._target_value(state, encoders.encoded(state, batch.next_obs))
        return td_target(batch.reward, next_value, batch.terminated, state.settings["gamma"])

    def _target_value(self, state: State, obs: Tensor) -> Tensor:
        return state.targets[0](obs, state.actor_target(obs))

    def actor_step(self, state: State, obs: Tensor) -> tuple[State, Metrics]:
        """Step the actor up the critic at `obs` `[B, features]`, then move both targets."""
        state, metrics = climb_first_critic(self, state, encoders.perceived(state, obs))
        return move_targets(state), metrics
