"""Pendulum-v1, with the constants of Gymnasium's `PendulumEnv`."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fnrl.core import random
from fnrl.envs.tensor.builtin.common import symmetric_box, wrap_angle
from fnrl.envs.tensor.env import TensorEnv

GRAVITY = 10.0
INERTIA = 1 / 3  # a rod of unit mass and length, about its end
MAX_TORQUE = 2.0
MAX_SPIN = 8.0
DT = 0.05

State = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Pendulum(TensorEnv):
    """Swing a rod upright and hold it there. The state is `(angle, spin)`, with 0 at the top."""

    observation_space = symmetric_box(1, 1, MAX_SPIN)
    action_space = symmetric_box(MAX_TORQUE)
    max_steps = 200

    def reset(self, key: Tensor) -> State:
        turn, spin = random.uniform(key, (2,), -1.0, 1.0).unbind()
        return math.pi * turn, spin

    def observe(self, state: State) -> Tensor:
        angle, spin = state
        return torch.stack([angle.cos(), angle.sin(), spin])

    def step(self, state: State, action: Tensor, key: Tensor) -> tuple[State, Tensor, bool]:
        angle, spin = state
        torque = action[0].to(angle.dtype)
        cost = angle * angle + 0.1 * spin * spin + 0.001 * torque * torque
        spin = spin + DT / INERTIA * (GRAVITY / 2 * angle.sin() + torque)
        spin = spin.clamp(-MAX_SPIN, MAX_SPIN)
        return (wrap_angle(angle + DT * spin), spin), -cost, False
