"""What the off-policy algorithms share: Q networks and their regression step."""

from collections.abc import Callable

from torch import Tensor

from fnrl.algorithms.base import Algorithm, Settings
from fnrl.core import random
from fnrl.core.losses import Loss, Metrics, call_loss
from fnrl.core.tree import stack
from fnrl.data.transition import Transition
from fnrl.kernels.targets import twin_value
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
    """`[B]`: the smaller value of twin critics, or the value of a single one."""
    values = [critic(obs, action) for critic in critics]
    return twin_value(*values) if len(values) == 2 else values[0]


def fit_critic(
    critic: Learner,
    predict: Callable[[Net], Tensor],
    target: Tensor,
    loss: Loss,
    lr: Tensor,
    settings: Settings,
) -> tuple[Learner, Metrics]:
    """Step a critic so that `predict(network)` moves towards `target`. Both are `[B]`."""

    def objective(network: Net) -> tuple[Tensor, Metrics]:
        q = predict(network)
        value, metrics = call_loss(loss, settings, q, target)
        return value, metrics | {"critic_loss": value, "mean_q": q.mean()}

    grads, _, metrics = gradient(objective, critic.params)
    critic, norm = critic.step(grads, lr, settings.get("max_grad_norm"))
    return critic, metrics | {"critic_grad_norm": norm}


def fit_critics(
    critics: Critics, batch: Transition, target: Tensor, loss: Loss, lr: Tensor, settings: Settings
) -> tuple[Critics, Metrics]:
    """Step each critic towards `target` `[B]`. Each metric has one entry for each critic."""
    steps = [
        fit_critic(critic, lambda q: q(batch.obs, batch.action), target, loss, lr, settings)
        for critic in critics
    ]
    fitted, metrics = zip(*steps, strict=True)
    return fitted, stack(metrics)
