"""What PPO and TRPO share: the form of their policy, how it acts, and its advantages."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gymnasium import Space
from torch import Tensor

from fnrl.algorithms.base import OnPolicy
from fnrl.algorithms.common.action_masks import MaskSettings, only_legal
from fnrl.algorithms.state import Settings
from fnrl.core import random
from fnrl.core.losses import Metrics
from fnrl.core.masks import MaskSpan
from fnrl.core.settings import flag, number, swept
from fnrl.core.spaces import describe_any_actions
from fnrl.data.transition import Transition
from fnrl.kernels.distributions import Joint, Policy
from fnrl.kernels.returns import explained_variance, gae, standardize
from fnrl.nets.heads import MaskHidden, Scalar, Stochastic, check_log_std_range
from fnrl.nets.net import Architecture, Net


@dataclass(frozen=True, kw_only=True)
class PolicyGradient(MaskSettings, OnPolicy):
    """A stochastic policy for any actions, and a value network that gives its advantages."""

    lam: float = swept(0.95, high=1.0)
    """GAE's lambda: 0 gives one-step advantages, and 1 whole returns."""
    normalize_advantage: bool = flag(True)
    """Standardise the advantages, once, over the whole rollout."""
    squash: bool = flag(False)
    """Continuous samples reach [-1, 1] by tanh, and not by clipping."""
    state_dependent_std: bool = flag(False)
    """The actor gives the log-std of continuous actions, in place of a free weight."""
    log_std_init: float = number(0.0)
    """The first log-std of continuous actions, without `state_dependent_std`."""
    log_std_min: float = number(-20.0)
    """The floor of the log-std, with `state_dependent_std`."""
    log_std_max: float = number(2.0)
    """The ceiling of the log-std, with `state_dependent_std`."""

    def check_settings(self) -> None:
        check_log_std_range(self.log_std_min, self.log_std_max)

    def new_actor_and_critic(
        self,
        key: Tensor,
        inputs: int,
        action_space: Space,
        mask: MaskSpan | None = None,
        wrap: Callable[[Architecture], Architecture] = lambda body: body,
    ) -> tuple[Net, Net]:
        """`wrap` takes each body."""
        actions = describe_any_actions(action_space)
        spread: dict[str, Any] = {}
        if not actions.discrete and self.state_dependent_std:
            spread = {"log_std_range": (self.log_std_min, self.log_std_max)}
        elif not actions.discrete:
            spread = {"free_log_std": self.log_std_init}
        outputs = Stochastic.outputs(actions, spread.get("free_log_std"))
        policy = wrap(self.body(self.actor_network, inputs, outputs, output_gain=0.01))
        value = wrap(self.body(self.critic_network, inputs, 1, output_gain=1.0))
        actor = Stochastic(only_legal(policy, mask), actions, **spread)
        critic = Scalar(MaskHidden(value, mask) if mask and mask.is_added else value)
        actor_key, critic_key = random.fold_in(key, "actor"), random.fold_in(key, "critic")
        return Net.init(actor, actor_key), Net.init(critic, critic_key)

    def advantages(
        self, rollout: Transition, value: Tensor, next_value: Tensor, settings: Settings
    ) -> tuple[Metrics, Metrics]:
        """Each step's `value`, `advantage` and `returns`, `[T, E]`, by GAE; and metrics."""
        ends = rollout.terminated, rollout.truncated
        gamma, lam = settings["gamma"], settings["lam"]
        advantage, returns = gae(rollout.reward, value, next_value, *ends, gamma, lam)
        if self.normalize_advantage:
            advantage = standardize(advantage)
        estimates = {"value": value, "advantage": advantage, "returns": returns}
        return estimates, {"explained_variance": explained_variance(value, returns)}

    def sampled_action(self, actor: Net, policy: Policy, noise: Tensor) -> tuple[Any, Metrics]:
        """The action, and as extras the unbounded sample behind it and its log-probability."""
        sample = policy.sample(noise)
        extras = {"sample": sample, "log_prob": policy.log_prob(sample)}
        return self.as_action(actor, policy, sample), extras

    def as_action(self, actor: Net, policy: Policy, sample: Tensor) -> Any:
        """With its reals squashed or clipped to [-1, 1], and nested as the action space is."""
        actions = actor.architecture.actions  # type: ignore[attr-defined]

        def bounded(reals: Tensor) -> Tensor:
            return reals.tanh() if not actions.discrete and self.squash else reals.clamp(-1, 1)

        if not isinstance(policy, Joint):
            return sample if actions.discrete else bounded(sample)
        indices, reals = sample.split([len(actions.counts), actions.reals], -1)
        return actions.nested(indices.long(), bounded(reals))
