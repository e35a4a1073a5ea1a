"""Acrobot-v1, with the constants of Gymnasium's `AcrobotEnv`."""

import math
from dataclasses import dataclass

import torch
from gymnasium import spaces
from torch import Tensor

from fnrl.core import random
from fnrl.envs.tensor.builtin.common import symmetric_box, wrap_angle
from fnrl.envs.tensor.env import TensorEnv

GRAVITY = 9.8
CENTRE = 0.5  # of mass, along links of unit length, mass and moment of inertia
LINK_INERTIA = 1 + CENTRE**2  # about the link's own joint
MAX_SPINS = (4 * math.pi, 9 * math.pi)
DT = 0.2


@dataclass(frozen=True)
class Acrobot(TensorEnv):
    """Swing the tip of two links above a line, with torque only at the elbow.

    The state is `[shoulder, elbow, shoulder_spin, elbow_spin]`; zero angles hang straight down.
    """

    observation_space = symmetric_box(1, 1, 1, 1, *MAX_SPINS)
    action_space = spaces.Discrete(3)
    max_steps = 500

    def reset(self, key: Tensor) -> Tensor:
        return random.uniform(key, (4,), -0.1, 0.1)

    def observe(self, state: Tensor) -> Tensor:
        shoulder, elbow, *spins = state.unbind()
        return torch.stack([shoulder.cos(), shoulder.sin(), elbow.cos(), elbow.sin(), *spins])

    def step(self, state: Tensor, action: Tensor, key: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        torque = action.to(state.dtype) - 1
        k1 = _rates(state, torque)  # one step of fourth-order Runge-Kutta
        k2 = _rates(state + DT / 2 * k1, torque)
        k3 = _rates(state + DT / 2 * k2, torque)
        k4 = _rates(state + DT * k3, torque)
        shoulder, elbow, *spins = (state + DT / 6 * (k1 + 2 * (k2 + k3) + k4)).unbind()

        spins = [spin.clamp(-limit, limit) for spin, limit in zip(spins, MAX_SPINS, strict=True)]
        above = shoulder.cos() + (shoulder + elbow).cos() < -1
        state = torch.stack([wrap_angle(shoulder), wrap_angle(elbow), *spins])
        return state, above.to(state.dtype) - 1, above


def _rates(state: Tensor, torque: Tensor) -> Tensor:
    """The state's time derivative, from `mass_matrix @ accelerations = forces`."""
    shoulder, elbow, shoulder_spin, elbow_spin = state.unbind()
    coupling, swing = CENTRE * elbow.cos(), CENTRE * elbow.sin()
    m11, m12, m22 = 2 * (LINK_INERTIA + coupling) + 1, LINK_INERTIA + coupling, LINK_INERTIA

    lower_weight = GRAVITY * CENTRE * (shoulder + elbow).sin()
    upper_weight = GRAVITY * (CENTRE + 1) * shoulder.sin()
    f1 = swing * elbow_spin * (elbow_spin + 2 * shoulder_spin) - upper_weight - lower_weight
    f2 = torque - swing * shoulder_spin * shoulder_spin - lower_weight

    determinant = m11 * m22 - m12 * m12
    accelerations = (m22 * f1 - m12 * f2) / determinant, (m11 * f2 - m12 * f1) / determinant
    return torch.stack([shoulder_spin, elbow_spin, *accelerations])
