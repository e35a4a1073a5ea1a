"""MountainCar-v0 and MountainCarContinuous-v0, with the constants of Gymnasium's versions."""

from dataclasses import dataclass

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from fnrl.core import random
from fnrl.envs.tensor.builtin.common import symmetric_box
from fnrl.envs.tensor.env import TensorEnv

LEFT_WALL, RIGHT_WALL = -1.2, 0.6
MAX_SPEED = 0.07
GRAVITY = 0.0025

State = tuple[Tensor, Tensor]


class _Valley(TensorEnv):
    """A car too weak to climb straight out of a valley. The state is `(position, velocity)`."""

    observation_space = spaces.Box(
        np.array([LEFT_WALL, -MAX_SPEED], np.float32), np.array([RIGHT_WALL, MAX_SPEED], np.float32)
    )

    def reset(self, key: Tensor) -> State:
        position = random.uniform(key, (), -0.6, -0.4)
        return position, torch.zeros_like(position)

    def observe(self, state: State) -> Tensor:
        return torch.stack(state)


@dataclass(frozen=True)
class MountainCar(_Valley):
    """Push left, coast or push right. Every step costs 1."""

    action_space = spaces.Discrete(3)
    max_steps = 200

    def step(self, state: State, action: Tensor, key: Tensor) -> tuple[State, float, Tensor]:
        state, arrived = _drive(state, 0.001 * (action.to(state[0].dtype) - 1), goal=0.5)
        return state, -1.0, arrived


@dataclass(frozen=True)
class MountainCarContinuous(_Valley):
    """Choose the throttle. Effort has a cost, and arriving pays 100."""

    action_space = symmetric_box(1)
    max_steps = 999

    def step(self, state: State, action: Tensor, key: Tensor) -> tuple[State, Tensor, Tensor]:
        throttle = action[0].to(state[0].dtype)
        state, arrived = _drive(state, 0.0015 * throttle, goal=0.45)
        return state, 100 * arrived.to(throttle.dtype) - 0.1 * throttle * throttle, arrived


def _drive(state: State, thrust: Tensor, goal: float) -> tuple[State, Tensor]:
    position, velocity = state
    velocity = (velocity + thrust - GRAVITY * (3 * position).cos()).clamp(-MAX_SPEED, MAX_SPEED)
    position = (position + velocity).clamp(LEFT_WALL, RIGHT_WALL)
    velocity = torch.where(position <= LEFT_WALL, velocity.clamp(min=0), velocity)
    return (position, velocity), (position >= goal) & (velocity >= 0)
