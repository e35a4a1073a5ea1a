"""Deep deterministic policy gradients (Lillicrap et al. 2016)."""

from dataclasses import dataclass
from typing import Any

from gymnasium import Space
from torch import Tensor

from fnrl.algorithms.common import add_ons, critic_ensemble, deterministic, encoders, extra_loss
from fnrl.algorithms.common.action_noise import GaussianNoise, OrnsteinUhlenbeckNoise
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
from fnrl.core.losses import Metrics
from fnrl.data.transition import Transition

EXPLORERS = {"gaussian": GaussianNoise, "ou": OrnsteinUhlenbeckNoise}


@dataclass(frozen=True, kw_only=True)
class DDPG(DeterministicAddOns, DeterministicSettings):
    """A deterministic actor that climbs its critic, for continuous actions."""

    @property
    def loop(self) -> str:  # type: ignore[override]
        return "episodic" if self.train_freq_unit == "episode" else "replay"

    @property
    def _explorer(self) -> GaussianNoise:
        return EXPLORERS[self.exploration](self)

    def check_settings(self) -> None:
        self._explorer.check_settings()
        deterministic.check_settings(self, critics=1)

    def init(self, key: Tensor, observation_space: Space, action_space: Space) -> State:
        state = new_state(self, key, observation_space, action_space, critics=1)
        return add_ons.started(self, state, key)

    def new_carry(self, state: State) -> Any:
        return self._explorer.new_carry(state)

    def act_noise(self, state: State, key: Tensor) -> Any:
        return self._explorer.noise(state, key)

    def act(self, state: State, carry: Any, obs: Tensor, noise: Any) -> tuple[Tensor, Any, Metrics]:
        return self._explorer.act(state, carry, obs, noise)

    def greedy(self, state: State, obs: Tensor) -> Tensor:
        return state.actor(encoders.perceived(state, obs))

    run_update = deterministic.run_update
    _extra_step = extra_loss.extra_step
    _critic_step_and_due = deterministic.critic_step_and_due

    def critic_step(self, state: State, batch: Transition, noise: Any) -> tuple[State, Metrics]:
        """Step the critic, then move its target by `critic_step_tau` if that is set."""
        batch = state.experience.normalize(batch)
        return step_critics(self, state, batch, self._critic_target(state, batch))

    def _critic_target(self, state: State, batch: Transition, noise: Any = ()) -> Tensor:
        """`[B]`: `r + gamma Q'(s', mu'(s'))`, for a normalised batch."""
        next_value = self._target_value(state, encoders.encoded(state, batch.next_obs))
        return bootstrapped(self, state, batch, next_value)

    def _target_value(self, state: State, obs: Tensor) -> Tensor:
        return critic_ensemble.target_q(self, state, obs, state.actor_target(obs))

    def actor_step(self, state: State, obs: Tensor) -> tuple[State, Metrics]:
        """Step the actor up the critic at `obs` `[B, features]`, then move both targets."""
        state, metrics = climb_critic(self, state, encoders.perceived(state, obs))
        return move_targets(state), metrics
