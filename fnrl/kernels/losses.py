"""The built-in losses. Their tensors are `[B]`, and each gives a scalar."""

import torch
from torch import Tensor

from fnrl.core.gradients import stop_gradient
from fnrl.core.shapes import same_shape


def mse(prediction: Tensor, target: Tensor) -> Tensor:
    """`mean((prediction - target)^2)`."""
    same_shape(prediction=prediction, target=target)
    error = prediction - target
    return (error * error).mean()


def scale_gradient(x: Tensor, weight: Tensor) -> Tensor:
    """`x` `[B, ...]` itself, through which each row's gradient flows back times `weight` `[B]`."""
    same_shape(x=x.reshape(len(x), -1)[:, 0], weight=weight)
    constant = stop_gradient(x)
    return constant + weight.reshape(-1, *[1] * (x.ndim - 1)) * (x - constant)


def clipped_surrogate(ratio: Tensor, advantage: Tensor, clip: Tensor | float) -> Tensor:
    """`-mean(min(ratio A, clamp(ratio, 1 - clip, 1 + clip) A))` (Schulman et al. 2017)."""
    same_shape(ratio=ratio, advantage=advantage)
    clipped = ratio.clamp(1 - clip, 1 + clip)  # type: ignore[arg-type]
    return -torch.minimum(ratio * advantage, clipped * advantage).mean()


def pessimistic_value(
    value: Tensor, old_value: Tensor, target: Tensor, clip: Tensor | float
) -> Tensor:
    """PPO's value clipping, as a prediction `[B]` that any value loss can take.

    Of `value` and `old_value + clamp(value - old_value, -clip, clip)`, the further from `target`.
    """
    same_shape(value=value, old_value=old_value, target=target)
    clipped = old_value + (value - old_value).clamp(-clip, clip)  # type: ignore[arg-type]
    return torch.where((clipped - target).abs() > (value - target).abs(), clipped, value)


def approximate_kl(log_ratio: Tensor) -> Tensor:
    """`mean(ratio - 1 - log ratio)`: a non-negative estimate of KL(old, new) from old samples."""
    return (log_ratio.exp() - 1 - log_ratio).mean()


def soft_policy_loss(soft_value: Tensor) -> Tensor:
    """`-mean(Q - temperature * log pi)`, for actions sampled from the policy."""
    return -soft_value.mean()
