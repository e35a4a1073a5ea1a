"""When standard tasks terminate, as tensor functions, for rollouts of a learned model.

Each rule is `f(obs, action, next_obs) -> bool [...]` on raw observations `[..., features]`. The
limits are the defaults in `gymnasium.envs.mujoco`. Where a task can terminate at all, a
non-finite observation does so too.
"""

import torch
from torch import Tensor

from fnrl.data.transition import Termination

POLE_LENGTH = 0.6  # of each link of the double pendulum


def never(obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
    return torch.zeros_like(next_obs[..., 0], dtype=torch.bool)


def hopper(obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
    height, angle = next_obs[..., 0], next_obs[..., 1]
    calm = (next_obs[..., 1:].abs() < 100).all(-1)
    return _unless((height > 0.7) & (angle.abs() < 0.2) & calm, next_obs)


def walker2d(obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
    height, angle = next_obs[..., 0], next_obs[..., 1]
    return _unless((height > 0.8) & (height < 2) & (angle.abs() < 1), next_obs)


def ant(obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
    height = next_obs[..., 0]
    return _unless((height >= 0.2) & (height <= 1), next_obs)


def humanoid(obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
    height = next_obs[..., 0]
    return _unless((height > 1) & (height < 2), next_obs)


def inverted_pendulum(obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
    return _unless(next_obs[..., 1].abs() <= 0.2, next_obs)


def inverted_double_pendulum(obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
    """The tip's height is `POLE_LENGTH * (cos(a) + cos(a + b))`, for joint angles `a` and `b`."""
    sin_a, sin_b, cos_a, cos_b = next_obs[..., 1:5].unbind(-1)
    return _unless(POLE_LENGTH * (cos_a + cos_a * cos_b - sin_a * sin_b) > 1, next_obs)


def _unless(healthy: Tensor, next_obs: Tensor) -> Tensor:
    return ~(healthy & next_obs.isfinite().all(-1))


MUJOCO_RULES: dict[str, Termination] = {
    "Ant": ant,
    "HalfCheetah": never,
    "Hopper": hopper,
    "Humanoid": humanoid,
    "InvertedDoublePendulum": inverted_double_pendulum,
    "InvertedPendulum": inverted_pendulum,
    "Reacher": never,
    "Swimmer": never,
    "Walker2d": walker2d,
}
# By id, for its default `env_kwargs`.
RULES: dict[str | None, Termination] = {
    f"{name}-v{version}": rule for name, rule in MUJOCO_RULES.items() for version in (4, 5)
}
RULES["Pendulum-v1"] = never
