"""Philosophers: a queue of spare critics that imitate PPO's critic, and take its place in turn.

With none, each function here changes nothing. `state` is PPO's.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnrl.core import random
from fnrl.core.call import Call
from fnrl.core.errors import FnrlError
from fnrl.core.losses import Metrics
from fnrl.core.settings import count, swept, warn_unused
from fnrl.core.tree import Static, select, stack, take, tree_map
from fnrl.kernels.losses import mse
from fnrl.nets.masking import unmasked
from fnrl.nets.net import Net
from fnrl.optim.learner import Learner, gradient, restarted


@dataclass(frozen=True, kw_only=True)
class PhilosopherSettings:
    philosophers: int = count(0, low=0, high=100)
    lr_philosopher: float | None = swept(None)
    swap_every: int = count(100)  # updates between promotions of the oldest


class Philosophers(NamedTuple):
    """`queue` holds them along a leading axis, oldest first. `updates` counts finished updates."""

    queue: Learner
    updates: Tensor

    @classmethod
    def of(cls, nets: list[Net]) -> "Philosophers":
        return cls(stack([Learner.of(net) for net in nets]), torch.tensor(0))


class PhilosopherNoise(NamedTuple):
    """An update's randomness when there are philosophers. `newcomer` is used only by a swap."""

    minibatches: Tensor
    newcomer: Net


def check_settings(algo: Any) -> None:
    if not algo.philosophers:
        warn_unused(algo, "with no philosophers", "lr_philosopher", "swap_every")
    if algo.philosophers and algo.critic_network is not None:
        raise FnrlError(
            "philosophers start new critics inside a compiled update, which cannot build a "
            "critic_network; leave out one of the two"
        )


def new_queue(algo: PhilosopherSettings, key: Tensor, critic: Net) -> Philosophers | tuple[()]:
    keys = random.bits(random.fold_in(key, "philosophers"), (algo.philosophers,))
    return Philosophers.of([newcomer(critic, each) for each in keys]) if len(keys) else ()


def newcomer(critic: Net, key: Tensor) -> Net:
    """An untrained MLP like `critic`. It starts uniform, since orthogonal weights need a QR."""
    head: Any = critic.architecture
    return replace(critic, weights=replace(unmasked(head.body), output_gain=None).init(key))


def with_newcomer(minibatches: Tensor, state: Any, key: Tensor) -> Tensor | PhilosopherNoise:
    if not state.philosophers:
        return minibatches
    fresh = newcomer(state.critic.params, random.fold_in(key, "newcomer"))
    return PhilosopherNoise(minibatches, fresh)


def split_noise(noise: Tensor | PhilosopherNoise) -> tuple[Tensor, Net | None]:
    return noise if isinstance(noise, PhilosopherNoise) else (noise, None)


def imitate(algo: Any, state: Any, obs: Tensor, metrics: Metrics) -> tuple[Any, Metrics]:
    """One Adam step each on `mse(P(obs), V(obs))`. The sum of those joins the metrics' loss."""
    if not state.philosophers:
        return (), metrics
    value, lr = state.critic(obs), algo.rate(state, "lr_philosopher")

    def step(learner: Learner) -> tuple[Learner, Tensor]:
        grads, loss, _ = gradient(lambda net: (mse(net(obs), value), ()), learner.params)
        return learner.step(grads, lr, state.settings.get("max_grad_norm"))[0], loss

    queue, losses = torch.func.vmap(step)(state.philosophers.queue)
    own = {"philosopher_loss": losses.sum(), "loss": metrics["loss"] + losses.sum()}
    return state.philosophers._replace(queue=queue), metrics | own


def end_update(
    algo: PhilosopherSettings, call: Call, state: Any, fresh: Net | None
) -> tuple[Any, Metrics]:
    return call.step(rotate, state, fresh, Static(algo.swap_every)) if fresh else (state, {})


def rotate(state: Any, fresh: Net, every: Static[int]) -> tuple[Any, Metrics]:
    """After each `every`-th update the oldest becomes the critic, with its Adam state.

    `fresh` then joins the back.
    """
    queue, updates = state.philosophers.queue, state.philosophers.updates + 1
    due = updates % every.value == 0
    last = restarted(state.critic, fresh)
    shifted = tree_map(lambda rows, new: torch.cat([rows[1:], new[None]]), queue, last)
    state = state._replace(
        philosophers=Philosophers(select(due, shifted, queue), updates),
        critic=select(due, take(queue, 0), state.critic),
    )
    return state, {"swapped": due.to(state.settings["lr"].dtype)}
