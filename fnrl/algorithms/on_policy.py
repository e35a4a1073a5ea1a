"""What the policy-gradient algorithms share: networks, acting, and turning a rollout into rows."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from gymnasium import Space
from torch import Tensor

from fnrl.algorithms.base import OnPolicy, Settings
from fnrl.core import random
from fnrl.core.losses import Metrics
from fnrl.core.settings import flag, number, swept
from fnrl.core.spaces import Actions, describe_actions
from fnrl.core.tree import tree_map
from fnrl.data.transition import Transition
from fnrl.kernels.distributions import Categorical, Gaussian, sampling_noise
from fnrl.kernels.returns import explained_variance, gae, standardize
from fnrl.nets.heads import Scalar, Stochastic, check_log_std_range
from fnrl.nets.net import Net


class Rows(NamedTuple):
    """A rollout that is ready to learn from. Every field leads with `[N]`."""

    obs: Tensor
    sample: Tensor
    log_prob: Tensor
    value: Tensor
    advantage: Tensor
    returns: Tensor


@dataclass(frozen=True, kw_only=True)
class PolicyGradient(OnPolicy):
    """A categorical or Gaussian policy, and a value network that gives its advantages."""

    lr: float = swept(1e-3)
    lam: float = swept(0.95, high=1.0)
    normalize_advantage: bool = flag(True)  # once, over the whole rollout
    squash: bool = flag(False)  # continuous samples reach [-1, 1] by tanh instead of clipping
    state_dependent_std: bool = flag(False)
    log_std_init: float = number(0.0)  # of a log-std that ignores the state
    log_std_min: float = number(-20.0)  # of one that depends on it
    log_std_max: float = number(2.0)

    def check_settings(self) -> None:
        check_log_std_range(self.log_std_min, self.log_std_max)

    def _networks(self, key: Tensor, inputs: int, action_space: Space) -> tuple[Net, Net]:
        """A new actor and a new critic."""
        actions = describe_actions(action_space)
        free_log_std = None if self.state_dependent_std else self.log_std_init
        outputs = Stochastic.outputs(actions, free_log_std)
        actor = Stochastic(
            self.body(self.actor_network, inputs, outputs, output_gain=0.01),
            actions,
            free_log_std,
            (self.log_std_min, self.log_std_max),
        )
        critic = Scalar(self.body(self.critic_network, inputs, 1, output_gain=1.0))
        return (
            Net.init(actor, random.fold_in(key, "actor")),
            Net.init(critic, random.fold_in(key, "critic")),
        )

    @abstractmethod
    def _actions(self, state: Any) -> Actions:
        """What the policy chooses among."""

    def _policy(self, state: Any, obs: Tensor) -> Categorical | Gaussian:
        """The distribution of samples for `obs` `[..., features]`, which is not yet normalised."""
        return state.actor(state.experience.normalize_obs(obs))

    def act_noise(self, state: Any, key: Tensor) -> Tensor:
        return sampling_noise(key, self.num_envs, self._actions(state))

    def act(
        self, state: Any, carry: Any, obs: Tensor, noise: Tensor
    ) -> tuple[Tensor, Any, Metrics]:
        """The extras are the unbounded sample behind the action, and its log-probability."""
        policy = self._policy(state, obs)
        sample = policy.sample(noise)
        return self._bounded(sample), carry, {"sample": sample, "log_prob": policy.log_prob(sample)}

    def greedy(self, state: Any, obs: Tensor) -> Tensor:
        return self._bounded(self._policy(state, obs).mode())

    def _rollout_rows(
        self, critic: Callable[[Tensor], Tensor], rollout: Transition, settings: Settings
    ) -> tuple[Rows, Metrics]:
        """Add values, advantages and returns to a normalised `[T, E]` rollout; merge its axes."""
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
            advantage=standardize(advantage) if self.normalize_advantage else advantage,
            returns=returns,
        )
        metrics = {"explained_variance": explained_variance(value, returns)}
        return tree_map(lambda x: x.flatten(0, 1), rows), metrics

    def _bounded(self, sample: Tensor) -> Tensor:
        """An index as it is, and a real vector squashed or clipped to [-1, 1]."""
        if not sample.is_floating_point():
            return sample
        return sample.tanh() if self.squash else sample.clamp(-1, 1)
