"""State-dependent exploration for a deterministic actor (gSDE; Raffin et al. 2021).

The noise is a random linear function of the actor's last hidden activation. Its scale, `log_std`,
learns by a policy gradient on each fresh rollout, with a value network as the baseline.
"""

from typing import NamedTuple

from torch import Tensor

from fnrl.algorithms.base import Settings
from fnrl.core.losses import Metrics
from fnrl.data.transition import Transition
from fnrl.kernels.distributions import Gaussian
from fnrl.kernels.exploration import sde_log_std, sde_noise
from fnrl.kernels.losses import mse
from fnrl.kernels.returns import lambda_returns
from fnrl.nets.net import Net
from fnrl.optim.learner import Learner, gradient


class GSDE(NamedTuple):
    """`log_std` is `[F, 1]` or `[F, action size]`. With a schedule there is no `value`."""

    log_std: Learner
    value: Learner | None

    def sample(self, actor: Net, obs: Tensor, normal: Tensor) -> Tensor:
        """The unclamped action, for normalised `obs` `[E, features]` and `[E, F, size]` draws."""
        return actor(obs) + sde_noise(_features(actor, obs), self.log_std.params, normal)

    def returns(self, rollout: Transition, gamma: Tensor) -> Tensor:
        """`[T, E]`: the discounted returns of a normalised rollout, bootstrapped where cut off."""
        assert self.value is not None
        next_value = self.value(rollout.next_obs)
        return lambda_returns(
            rollout.reward, next_value, rollout.terminated, rollout.truncated, gamma, 1.0
        )

    def step(
        self, actor: Net, obs: Tensor, sample: Tensor, returns: Tensor, settings: Settings
    ) -> tuple["GSDE", Metrics]:
        """One Adam step on `policy_loss - entropy_coef entropy + value_coef mse(V, G)`.

        The policy loss is `-mean((G - V) log N(sample))`, with `G - V` as a constant.
        """
        assert self.value is not None
        mean, features = actor(obs), _features(actor, obs)

        def objective(params: tuple[Tensor, Net]) -> tuple[Tensor, Metrics]:
            policy = Gaussian(mean, sde_log_std(features, params[0]).expand_as(mean))
            value, entropy = params[1](obs), policy.entropy().mean()
            policy_loss = -((returns - value).detach() * policy.log_prob(sample)).mean()
            value_loss = mse(value, returns)
            bonus = settings["sde_entropy_coef"] * entropy
            return policy_loss - bonus + settings["sde_value_coef"] * value_loss, {
                "sde_policy_loss": policy_loss,
                "sde_value_loss": value_loss,
                "sde_entropy": entropy,
            }

        grads, total, metrics = gradient(objective, (self.log_std.params, self.value.params))
        lr = settings["sde_lr"]
        log_std, norm = self.log_std.step(grads[0], lr, settings.get("sde_max_grad_norm"))
        value, _ = self.value.step(grads[1], lr)
        return GSDE(log_std, value), metrics | {"sde_loss": total, "sde_grad_norm": norm}


def _features(actor: Net, obs: Tensor) -> Tensor:
    return actor.architecture.body.features(actor.weights, obs)  # type: ignore[attr-defined]
