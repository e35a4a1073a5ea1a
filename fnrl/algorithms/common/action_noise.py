"""The seam through which a deterministic actor explores, and its two simplest forms."""

from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from fnrl.algorithms.state import WithActor
from fnrl.core import random
from fnrl.core.losses import Metrics
from fnrl.data.transition import Transition
from fnrl.kernels.exploration import ornstein_uhlenbeck, perturb


class Exploring(WithActor, Protocol):
    @property
    def exploration(self) -> Any:
        """Whatever the exploration learns."""


E = TypeVar("E", bound=Exploring)


@dataclass(frozen=True)
class GaussianNoise:
    """Independent noise on each action. Another kind of exploration replaces some of these methods.

    `algo` is a DDPG or a TD3.
    """

    algo: Any

    def check_settings(self) -> None:
        """Refuse those that it cannot work with."""

    def init(self, state: E, key: Tensor, features: int) -> E:
        return state

    def new_carry(self, state: Exploring) -> Any:
        return ()

    def noise_index(self, step: Tensor) -> Tensor:
        return step

    def normal_shape(self, state: Exploring) -> tuple[int, ...]:
        return self.algo.num_envs, action_size(state)

    def noise(self, state: Exploring, key: Tensor) -> tuple[Tensor, Tensor]:
        """Standard normal draws, and the uniform action `[E, size]` of the warm-up."""
        shape = self.algo.num_envs, action_size(state)
        uniform = random.uniform(random.fold_in(key, "warm-up"), shape, -1, 1)
        return random.normal(key, self.normal_shape(state)), uniform

    def act(
        self, state: Exploring, carry: Any, obs: Tensor, noise: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, Any, Metrics]:
        normal, uniform = noise
        action = torch.where(self.algo.warming_up(state), uniform, self.algo.greedy(state, obs))
        offset, carry = self.offset(state, carry, normal)
        return perturb(action, offset), carry, {}

    def offset(self, state: Exploring, carry: Any, normal: Tensor) -> tuple[Tensor, Any]:
        return state.settings["exploration_noise"] * normal, carry

    def learn(self, state: E, rollout: Transition) -> tuple[E, Metrics]:
        """Sees each rollout before the normalisers do."""
        return state, {}

    def follow(self, state: E) -> tuple[E, Metrics]:
        """Sees the state once the step count has moved."""
        return state, {}


@dataclass(frozen=True)
class OrnsteinUhlenbeckNoise(GaussianNoise):
    """Noise that drifts from step to step. It starts each episode at zero."""

    def new_carry(self, state: Exploring) -> Tensor:
        return state.settings["exploration_noise"].new_zeros(self.normal_shape(state))

    def offset(self, state: Exploring, carry: Tensor, normal: Tensor) -> tuple[Tensor, Tensor]:
        std, theta, dt = (state.settings[n] for n in ("exploration_noise", "ou_theta", "ou_dt"))
        carry = ornstein_uhlenbeck(carry, normal, std, theta, dt)
        return carry, carry


def action_size(state: Exploring) -> int:
    return state.actor.params.architecture.size
