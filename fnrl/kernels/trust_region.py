"""The parts of a natural-gradient step (Schulman et al. 2015, appendix C). Vectors are `[P]`."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnrl.core.flat import dot
from fnrl.core.gradients import divided_where, grad_and_aux, stop_gradient
from fnrl.core.shapes import same_shape
from fnrl.core.tree import leaves, select
from fnrl.kernels.distributions import Categorical, Gaussian, Joint, Policy


def surrogate(policy: Policy, sample: Tensor, old_log_prob: Tensor, advantage: Tensor) -> Tensor:
    """`mean(exp(log pi(sample) - old_log_prob) A)`, over `[B]` rows."""
    log_prob = policy.log_prob(sample)
    same_shape(log_prob=log_prob, old_log_prob=old_log_prob, advantage=advantage)
    return ((log_prob - old_log_prob).exp() * advantage).mean()


def fisher_product(
    policy_at: Callable[[Tensor], Policy], params: Tensor, vector: Tensor, damping: Tensor | float
) -> Tensor:
    """`(H + damping I) vector`, with `H` the Hessian at `params` of the mean KL from that policy.

    The KL's gradient vanishes there, so `H = J^T M J` exactly: `J` is the Jacobian of the
    distribution's parameters, and `M` is the KL's Hessian in those. That takes one `jvp` and
    one backward pass, which share their forward pass.
    """
    same_shape(params=params, vector=vector)

    def along_curvature(at: Tensor) -> tuple[Any, Tensor]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`torch.jit.script`")  # torch's first jvp calls it
            policy, change = torch.func.jvp(policy_at, (at,), (vector,))  # type: ignore[misc]
        pairs = zip(leaves(policy), leaves(_kl_curvature(policy, change)), strict=True)
        return sum((x * stop_gradient(slope)).sum() for x, slope in pairs), policy.entropy()

    [total], entropy = grad_and_aux(along_curvature, params)
    return total / entropy.numel() + damping * vector


def _kl_curvature(policy: Policy, change: Any) -> Any:
    """`M change` for each row: `diag(p) - p p^T` in logits; `1 / std^2` in means, 2 in log-stds."""
    if isinstance(policy, Joint):
        pairs: Any = zip(policy, change, strict=True)
        return Joint(*(tuple(map(_kl_curvature, *pair)) for pair in pairs))
    if isinstance(policy, Categorical):
        p = policy.logits.softmax(-1)
        return Categorical(p * (change[0] - (p * change[0]).sum(-1, keepdim=True)))
    mean, log_std = change
    return Gaussian(mean * (-2 * policy.log_std).exp(), 2 * log_std)


class ConjugateGradient(NamedTuple):
    """Solves `F x = g` for a symmetric `F`, with one product a step (Hestenes and Stiefel 1952)."""

    solution: Tensor
    residual: Tensor
    direction: Tensor
    going: Tensor

    @classmethod
    def start(cls, target: Tensor) -> "ConjugateGradient":
        going = torch.ones((), dtype=torch.bool, device=target.device)
        return cls(torch.zeros_like(target), target, target, going)

    def step(
        self, product: Callable[[Tensor], Tensor], tolerance: Tensor | float
    ) -> "ConjugateGradient":
        """One iteration. It stands still for good once `r.r < tolerance`, or where `d.Fd <= 0`.

        a = r.r / d.Fd,    x' = x + a d,    r' = r - a Fd,    d' = r' + (r'.r' / r.r) d
        """
        x, r, d, going = self
        bent = product(d)
        curvature, before = dot(d, bent), dot(r, r)
        going = going & (curvature > 0)
        length = divided_where(going, before, curvature)
        residual = r - length * bent
        after = dot(residual, residual)
        share = divided_where(going, after, before)
        moved = ConjugateGradient(
            x + length * d, residual, residual + share * d, after >= tolerance
        )
        sound = going & share.isfinite()
        return select(sound, moved, self._replace(going=torch.zeros_like(going)))

    def curvature(self, target: Tensor) -> Tensor:
        """`x.Fx`. It needs no further product, because `Fx = g - r`."""
        return dot(self.solution, target - self.residual)


def step_size(curvature: Tensor, max_kl: Tensor | float) -> Tensor:
    """`sqrt(2 max_kl / x.Fx)`, at which the KL's quadratic model is `max_kl`; 0 if `x.Fx <= 0`."""
    size = divided_where(curvature > 0, 2 * max_kl, curvature).sqrt()
    return torch.where((curvature > 0) & size.isfinite(), size, 0.0)
