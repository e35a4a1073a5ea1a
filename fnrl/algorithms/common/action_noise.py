"""The seam through which a deterministic actor explores, and its two simplest forms."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fnrl.core import random
from fnrl.core.losses import Metrics
from fnrl.core.settings import refuse_unused
from fnrl.data.transition import Transition
from fnrl.kernels.exploration import ornstein_uhlenbeck, perturb


@dataclass(frozen=True)
class GaussianNoise:
    """Independent noise on each action. Another kind of exploration replaces some of these methods.

    `algo` is a DDPG or a TD3, and whatever is learned here is its `state.exploration`.
    """

    algo: Any

    def check_settings(self) -> None:
        refuse_unused(self.algo, "unless exploration is 'ou'", "ou_theta", "ou_dt")

    def init(self, state: Any, key: Tensor, features: int) -> Any:
        return state

    def new_carry(self, state: Any) -> Any:
        return ()

    def noise_index(self, step: Tensor) -> Tensor:
        return step

    def normal_shape(self, state: Any) -> tuple[int, ...]:
        return self.algo.num_envs, action_size(state)

    def noise(self, state: Any, key: Tensor) -> tuple[Tensor, Tensor]:
        """Standard normal draws, and the uniform action `[E, size]` of the warm-up."""
        shape = self.algo.num_envs, action_size(state)
        uniform = random.uniform(random.fold_in(key, "warm-up"), shape, -1, 1)
        return random.normal(key, self.normal_shape(state)), uniform

    def act(
        self, state: Any, carry: Any, obs: Tensor, noise: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, Any, Metrics]:
        normal, uniform = noise
        action = torch.where(self.algo.warming_up(state), uniform, self.algo.greedy(state, obs))
        offset, carry = self.offset(state, carry, normal)
        return perturb(action, offset), carry, {}

    def offset(self, state: Any, carry: Any, normal: Tensor) -> tuple[Tensor, Any]:
        return state.settings["exploration_noise"] * normal, carry

    def learn(self, state: Any, rollout: Transition) -> tuple[Any, Metrics]:
        """Sees each rollout before the normalisers do."""
        return state, {}

    def follow(self, state: Any) -> tuple[Any, Metrics]:
        """Sees the state once the step count has moved."""
        return state, {}


@dataclass(frozen=True)
class OrnsteinUhlenbeckNoise(GaussianNoise):
    """Noise that drifts from step to step. It starts each episode at zero."""

    def check_settings(self) -> None:
        pass

    def new_carry(self, state: Any) -> Tensor:
        return state.settings["lr"].new_zeros(self.normal_shape(state))

    def offset(self, state: Any, carry: Tensor, normal: Tensor) -> tuple[Tensor, Tensor]:
        std, theta, dt = (state.settings[n] for n in ("exploration_noise", "ou_theta", "ou_dt"))
        carry = ornstein_uhlenbeck(carry, normal, std, theta, dt)
        return carry, carry


def action_size(state: Any) -> int:
    return state.actor.params.architecture.size
