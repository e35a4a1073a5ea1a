"""Tasks that need memory: their observations leave the velocities out."""

from torch import Tensor

from fnrl.envs.tensor.builtin.cartpole import MAX_ANGLE, MAX_POSITION, CartPole
from fnrl.envs.tensor.builtin.common import symmetric_box
from fnrl.envs.tensor.builtin.pendulum import Pendulum, State


class CartPoleNoVelocity(CartPole):
    observation_space = symmetric_box(2 * MAX_POSITION, 2 * MAX_ANGLE)

    def observe(self, state: Tensor) -> Tensor:
        return state[::2]


class PendulumNoVelocity(Pendulum):
    observation_space = symmetric_box(1, 1)

    def observe(self, state: State) -> Tensor:
        return super().observe(state)[:2]
