"""CartPole-v1, with the constants of Gymnasium's `CartPoleEnv`."""

import math
from dataclasses import dataclass

import torch
from gymnasium import spaces
from torch import Tensor

from fnrl.core import random
from fnrl.envs.tensor.builtin.common import symmetric_box
from fnrl.envs.tensor.env import TensorEnv

GRAVITY = 9.8
POLE_MASS = 0.1
TOTAL_MASS = 1.1
HALF_LENGTH = 0.5
FORCE = 10.0
DT = 0.02
MAX_POSITION = 2.4
MAX_ANGLE = math.radians(12)


@dataclass(frozen=True)
class CartPole(TensorEnv):
    """Balance a pole on a cart. The state is `[position, velocity, angle, spin]`."""

    observation_space = symmetric_box(2 * MAX_POSITION, math.inf, 2 * MAX_ANGLE, math.inf)
    action_space = spaces.Discrete(2)
    max_steps = 500

    def reset(self, key: Tensor) -> Tensor:
        return random.uniform(key, (4,), -0.05, 0.05)

    def observe(self, state: Tensor) -> Tensor:
        return state

    def step(self, state: Tensor, action: Tensor, key: Tensor) -> tuple[Tensor, float, Tensor]:
        position, velocity, angle, spin = state.unbind()
        sin, cos = angle.sin(), angle.cos()
        share = POLE_MASS / TOTAL_MASS
        force = (2 * action.to(state.dtype) - 1) * FORCE
        push = force / TOTAL_MASS + share * HALF_LENGTH * spin * spin * sin
        spin_rate = (GRAVITY * sin - push * cos) / (HALF_LENGTH * (4 / 3 - share * cos * cos))
        acceleration = push - share * HALF_LENGTH * spin_rate * cos

        position, velocity = position + DT * velocity, velocity + DT * acceleration
        angle, spin = angle + DT * spin, spin + DT * spin_rate
        fallen = (position.abs() > MAX_POSITION) | (angle.abs() > MAX_ANGLE)
        return torch.stack([position, velocity, angle, spin]), 1.0, fallen
