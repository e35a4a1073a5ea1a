"""Negative log-likelihoods, and the discriminator's loss that is built on one."""

from collections.abc import Callable

from torch import Tensor
from torch.nn.functional import softplus

from fnrl.core.gradients import grad_and_aux, stop_gradient
from fnrl.core.shapes import same_shape

LOG_VARIANCE_RANGE = (-10.0, 0.5)
NORM_FLOOR = 1e-12  # keeps the norm differentiable where a saturated network is flat


def bounded_log_variance(raw: Tensor) -> Tensor:
    """`v = 0.5 - softplus(0.5 - raw)`, then `-10 + softplus(v + 10)` (Chua et al. 2018)."""
    low, high = LOG_VARIANCE_RANGE
    return low + softplus(high - softplus(high - raw) - low)


def gaussian_loss(
    mean: Tensor, log_variance: Tensor, target: Tensor, beta: Tensor | float = 0.0
) -> Tensor:
    """`(mean - target)^2 exp(-v) + v` for each entry: `-2 log N(target)`, less a constant.

    It is scaled by the constant `exp(beta v)`. At `beta` = 1 the mean has the gradient of the
    squared error, so outputs that are already precise do not drown the others.
    """
    same_shape(mean=mean, log_variance=log_variance, target=target)
    error = mean - target
    scale = stop_gradient((beta * log_variance).exp())
    return scale * (error * error * (-log_variance).exp() + log_variance)


def logistic_loss(logit: Tensor, label: Tensor | float) -> Tensor:
    """`softplus(logit) - label logit` for each entry: the binary cross-entropy."""
    return softplus(logit) - label * logit


def gradient_penalty(logits: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`mean((|grad D(x)| - 1)^2)` (Gulrajani et al. 2017). `logits` maps `[B, n]` to `[B]`."""
    [slope], _ = grad_and_aux(lambda x: (logits(x).sum(), ()), x)
    excess = ((slope * slope).sum(-1) + NORM_FLOOR).sqrt() - 1
    return (excess * excess).mean()


def discriminator_loss(
    logits: Callable[[Tensor], Tensor],
    recent: Tensor,
    replay: Tensor,
    mix: Tensor,
    replay_label: Tensor | float,
    penalty_coef: Tensor | float,
) -> Tensor:
    """`bce(D(recent), 1) + bce(D(replay), replay_label) + penalty_coef gradient_penalty(x)`.

    `recent` and `replay` are `[B, n]`, `mix` is `[B]`, and `x = mix recent + (1 - mix) replay`.
    """
    same_shape(recent=recent, replay=replay)
    same_shape(rows=recent[:, 0], mix=mix)
    between = replay + mix[:, None] * (recent - replay)
    fit = logistic_loss(logits(recent), 1.0) + logistic_loss(logits(replay), replay_label)
    return fit.mean() + penalty_coef * gradient_penalty(logits, between)
