"""What the policy-gradient algorithms share: acting, and turning a rollout into rows."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from fnrl.algorithms.base import Settings
from fnrl.core.losses import Metrics
from fnrl.core.tree import tree_map
from fnrl.data.transition import Transition
from fnrl.kernels.distributions import Categorical, Gaussian
from fnrl.kernels.returns import explained_variance, gae, standardize


class Rows(NamedTuple):
    """A rollout that is ready to learn from. Every field leads with `[N]`."""

    obs: Tensor
    sample: Tensor
    log_prob: Tensor
    value: Tensor
    advantage: Tensor
    returns: Tensor


def bounded(sample: Tensor, squash: bool) -> Tensor:
    """The action for a sample: an index as it is, a real vector squashed or clipped to [-1, 1]."""
    if not sample.is_floating_point():
        return sample
    return sample.tanh() if squash else sample.clamp(-1, 1)


def explore(policy: Categorical | Gaussian, noise: Tensor, squash: bool) -> tuple[Tensor, Metrics]:
    """An action, and as extras the unbounded sample behind it with its log-probability."""
    sample = policy.sample(noise)
    return bounded(sample, squash), {"sample": sample, "log_prob": policy.log_prob(sample)}


def rollout_rows(
    critic: Callable[[Tensor], Tensor],
    rollout: Transition,
    settings: Settings,
    normalize_advantage: bool,
) -> tuple[Rows, Metrics]:
    """Add values, advantages and returns to a normalised `[T, E]` rollout, and merge its axes."""
    value = critic(rollout.obs)
    advantage, returns = gae(
        rollout.reward,
        value,
        critic(rollout.next_obs),
        rollout.terminated,
        rollout.truncated,
        settings["gamma"],
        settings["lam"],
    )
    rows = Rows(
        obs=rollout.obs,
        sample=rollout.extras["sample"],
        log_prob=rollout.extras["log_prob"],
        value=value,
        advantage=standardize(advantage) if normalize_advantage else advantage,
        returns=returns,
    )
    metrics = {"explained_variance": explained_variance(value, returns)}
    return tree_map(lambda x: x.flatten(0, 1), rows), metrics
