"""The tensor environments that ship with fnrl, by id.

A twin has the id, spaces and dynamics of an environment in `gymnasium.envs.classic_control`,
which is the source of its constants.
"""

from fnrl.envs.tensor.builtin.acrobot import Acrobot
from fnrl.envs.tensor.builtin.cartpole import CartPole
from fnrl.envs.tensor.builtin.mountain_car import MountainCar, MountainCarContinuous
from fnrl.envs.tensor.builtin.no_velocity import CartPoleNoVelocity, PendulumNoVelocity
from fnrl.envs.tensor.builtin.pendulum import Pendulum
from fnrl.envs.tensor.builtin.staged import StagedCorridor, StagedPoint
from fnrl.envs.tensor.env import TensorEnv

TWINS: dict[str, TensorEnv] = {
    "Acrobot-v1": Acrobot(),
    "CartPole-v1": CartPole(),
    "MountainCar-v0": MountainCar(),
    "MountainCarContinuous-v0": MountainCarContinuous(),
    "Pendulum-v1": Pendulum(),
}
OWN_TASKS: dict[str, TensorEnv] = {
    "fnrl/CartPoleNoVelocity-v0": CartPoleNoVelocity(),
    "fnrl/PendulumNoVelocity-v0": PendulumNoVelocity(),
    "fnrl/StagedCorridor-v0": StagedCorridor(),
    "fnrl/StagedPoint-v0": StagedPoint(),
}
