"""What PPO and TRPO call: their networks, their acting, and the advantages of a rollout."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from gymnasium import Space
from torch import Tensor

from fnrl.algorithms.base import OnPolicy, Settings
from fnrl.algorithms.common import add_ons
from fnrl.algorithms.common.action_masks import blind, legal
from fnrl.algorithms.common.add_ons import AddOnSettings
from fnrl.core import random
from fnrl.core.losses import Metrics
from fnrl.core.masks import MaskSpan
from fnrl.core.settings import flag, number, swept, warn_unused
from fnrl.core.structured_actions import describe_any_actions
from fnrl.core.tree import tree_map
from fnrl.data.transition import Transition
from fnrl.kernels.distributions import Joint, Policy
from fnrl.kernels.returns import explained_variance, gae, standardize
from fnrl.nets.heads import Scalar, Stochastic, check_log_std_range
from fnrl.nets.net import Architecture, Net


@dataclass(frozen=True, kw_only=True)
class PolicySettings(AddOnSettings, OnPolicy):
    """The form of the policy, and of its advantages."""

    lam: float = swept(0.95, high=1.0)
    normalize_advantage: bool = flag(True)  # once, over the whole rollout
    squash: bool = flag(False)  # continuous samples reach [-1, 1] by tanh instead of clipping
    state_dependent_std: bool = flag(False)
    log_std_init: float = number(0.0)  # of a log-std that ignores the state
    log_std_min: float = number(-20.0)  # of one that depends on it
    log_std_max: float = number(2.0)


class Rows(NamedTuple):
    """A rollout that is ready to learn from. Every field leads with `[N]`."""

    obs: Tensor
    sample: Tensor
    log_prob: Tensor
    value: Tensor
    advantage: Tensor
    returns: Tensor


def check_policy_settings(algo: PolicySettings) -> None:
    check_log_std_range(algo.log_std_min, algo.log_std_max)
    add_ons.check_settings(algo)
    if algo.state_dependent_std:
        warn_unused(algo, "with state_dependent_std", "log_std_init")
    else:
        warn_unused(algo, "without state_dependent_std", "log_std_min", "log_std_max")


def actor_and_critic(
    algo: PolicySettings,
    key: Tensor,
    inputs: int,
    action_space: Space,
    wrap: Callable[[Architecture], Architecture] = lambda body: body,
    mask: MaskSpan | None = None,
) -> tuple[Net, Net]:
    """A new policy, and a new value network. `wrap` takes each body."""
    actions = describe_any_actions(action_space)
    if actions.discrete and not algo.multi_task:
        warn_unused(algo, "with discrete actions", "squash", "state_dependent_std", "log_std_init")
    free_log_std = None if algo.state_dependent_std else algo.log_std_init
    outputs = Stochastic.outputs(actions, free_log_std)
    actor = Stochastic(
        legal(wrap(algo.body(algo.actor_network, inputs, outputs, output_gain=0.01)), mask),
        actions,
        free_log_std,
        (algo.log_std_min, algo.log_std_max),
    )
    critic = Scalar(blind(wrap(algo.body(algo.critic_network, inputs, 1, output_gain=1.0)), mask))
    return (
        Net.init(actor, random.fold_in(key, "actor")),
        Net.init(critic, random.fold_in(key, "critic")),
    )


def sampled_action(
    policy: Policy, noise: Tensor, squash: bool, actor: Any = None
) -> tuple[Any, Metrics]:
    """The action, and as extras the unbounded sample behind it and its log-probability."""
    sample = policy.sample(noise)
    extras = {"sample": sample, "log_prob": policy.log_prob(sample)}
    return _action(policy, sample, squash, actor), extras


def likeliest_action(policy: Policy, squash: bool, actor: Any = None) -> Any:
    return _action(policy, policy.mode(), squash, actor)


def _action(policy: Policy, sample: Tensor, squash: bool, actor: Any) -> Any:
    """The `actor` behind a `Joint` knows how its entries are nested."""
    if not isinstance(policy, Joint):
        return bounded(sample, squash)
    actions = actor.architecture.actions
    indices, reals = sample.split([len(actions.counts), actions.reals], -1)
    return actions.nested(indices.long(), bounded(reals, squash))


def bounded(sample: Tensor, squash: bool) -> Tensor:
    """An index as it is, and a real vector squashed or clipped to [-1, 1]."""
    if not sample.is_floating_point():
        return sample
    return sample.tanh() if squash else sample.clamp(-1, 1)


def rows_with_advantages(
    critic: Callable[[Tensor], Tensor], rollout: Transition, settings: Settings, normalize: bool
) -> tuple[Rows, Metrics]:
    """Add values, advantages and returns to a normalised `[T, E]` rollout, and merge its axes."""
    values = critic(rollout.obs), critic(rollout.next_obs)
    return rows_with_values(rollout, *values, settings, normalize)


def rows_with_values(
    rollout: Transition, value: Tensor, next_value: Tensor, settings: Settings, normalize: bool
) -> tuple[Rows, Metrics]:
    advantage, returns = gae(
        rollout.reward,
        value,
        next_value,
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
        advantage=standardize(advantage) if normalize else advantage,
        returns=returns,
    )
    metrics = {"explained_variance": explained_variance(value, returns)}
    return tree_map(lambda x: x.flatten(0, 1), rows), metrics
