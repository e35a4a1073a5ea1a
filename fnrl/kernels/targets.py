"""One-step targets for critics, and the values that they bootstrap from."""

import torch
from torch import Tensor

from fnrl.core.gradients import stop_gradient
from fnrl.core.shapes import same_shape


def bootstrap(
    reward: Tensor, next_value: Tensor, terminated: Tensor, gamma: Tensor | float
) -> Tensor:
    """`r + gamma V(s')`, or `r` where the step terminated. Tensors are `[B]`."""
    same_shape(reward=reward, next_value=next_value, terminated=terminated)
    return reward + gamma * torch.where(terminated, 0.0, next_value)


def td_target(
    reward: Tensor, next_value: Tensor, terminated: Tensor, gamma: Tensor | float
) -> Tensor:
    """`r + gamma V(s')`, or `r` where the step terminated, as a constant. Tensors are `[B]`."""
    return stop_gradient(bootstrap(reward, next_value, terminated, gamma))


def twin_value(first: Tensor, second: Tensor) -> Tensor:
    """The smaller of two critics' values (Fujimoto et al. 2018). All are `[B]`."""
    same_shape(first=first, second=second)
    return torch.minimum(first, second)


def soft_value(value: Tensor, log_prob: Tensor, temperature: Tensor | float) -> Tensor:
    """`Q - temperature * log pi` (Haarnoja et al. 2018). Tensors are `[B]`."""
    same_shape(value=value, log_prob=log_prob)
    return value - temperature * log_prob
