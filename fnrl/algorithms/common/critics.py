"""What the off-policy algorithms share: Q networks and their regression step."""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

from torch import Tensor

from fnrl.algorithms.base import Algorithm, Settings
from fnrl.algorithms.common.sampled_rows import TD_ERROR, discount, row_weights
from fnrl.core import random
from fnrl.core.losses import Loss, Metrics, call_loss
from fnrl.core.tree import stack
from fnrl.data.transition import Transition
from fnrl.kernels.losses import scale_gradient
from fnrl.kernels.targets import td_target, twin_value
from fnrl.nets.heads import Scalar
from fnrl.nets.net import Net
from fnrl.optim.learner import Learner, gradient

Critics = tuple[Learner, ...]


def new_critics(algo: Algorithm, key: Tensor, inputs: int, number: int) -> Critics:
    """Independent Q networks over `concat(obs, action)`, which has `inputs` entries."""
    architecture = Scalar(algo.body(algo.critic_network, inputs, 1))
    key = random.fold_in(key, "critic")
    return tuple(Learner.of(Net.init(architecture, random.fold_in(key, i))) for i in range(number))


def networks(critics: Critics) -> tuple[Net, ...]:
    return tuple(critic.params for critic in critics)


def lowest_q(critics: tuple[Net, ...], obs: Tensor, action: Tensor) -> Tensor:
    """`[B]`: the smallest of the critics' values."""
    return reduce(twin_value, (critic(obs, action) for critic in critics))


def bootstrapped(algo: Any, state: Any, batch: Transition, next_value: Tensor) -> Tensor:
    """`[B]`: `r + discount next_value`, for normalised rows that may span several steps."""
    return td_target(batch.reward, next_value, batch.terminated, discount(algo, state, batch))


class Regression(NamedTuple):
    """What critics are to learn from one batch. `target` and any `weight` are `[B]`."""

    target: Tensor
    weight: Tensor | None
    loss: Loss
    lr: Tensor
    settings: Settings

    @classmethod
    def of(
        cls, algo: Any, state: Any, batch: Transition, target: Tensor, rate: str = "critic_lr"
    ) -> "Regression":
        lr = algo.rate(state, rate)
        return cls(target, row_weights(algo, batch), algo.critic_loss, lr, state.settings)

    def error(self, q: Tensor) -> tuple[Tensor, Metrics]:
        """The loss of `q` `[B]`. Its gradient is weighted by row, whatever the loss is."""
        if self.weight is not None:
            q = scale_gradient(q, self.weight)
        return call_loss(self.loss, self.settings, q, self.target)


def fit_critic(
    critic: Learner, predict: Callable[[Net], Tensor], regression: Regression
) -> tuple[Learner, Metrics]:
    """Step a critic so that `predict(network)` `[B]` moves towards the target."""

    def objective(network: Net) -> tuple[Tensor, Metrics]:
        q = predict(network)
        value, metrics = regression.error(q)
        if regression.weight is not None:
            metrics = metrics | {TD_ERROR: (q - regression.target).abs()}
        return value, metrics | {"critic_loss": value, "mean_q": q.mean()}

    grads, _, metrics = gradient(objective, critic.params, critic.key)
    critic, norm = critic.step(grads, regression.lr, regression.settings.get("max_grad_norm"))
    return critic, metrics | {"critic_grad_norm": norm}


def fit_critics(
    critics: Critics, batch: Transition, regression: Regression
) -> tuple[Critics, Metrics]:
    """Step each critic. Each metric has one entry for each, except for their mean TD errors."""
    steps = [fit_critic(each, lambda q: q(batch.obs, batch.action), regression) for each in critics]
    fitted, each = zip(*steps, strict=True)
    metrics = stack(each)
    if regression.weight is not None:
        metrics[TD_ERROR] = metrics[TD_ERROR].mean(0)
    return fitted, metrics
