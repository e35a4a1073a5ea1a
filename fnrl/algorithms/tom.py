"""Transition occupancy matching (Ma et al. 2023): MBPO whose model follows the policy.

Each replay row gets a weight, an estimate of its occupancy under the policy over its frequency in
replay. A discriminator gives each row a reward, and SMODICE's dual Q turns rewards into weights.
"""

from dataclasses import dataclass

import torch
from gymnasium import Space
from torch import Tensor

from fnrl.algorithms.learning import fit
from fnrl.algorithms.mbpo import MBPO, ModelBasedState
from fnrl.algorithms.state import Settings
from fnrl.core import random
from fnrl.core.losses import Metrics
from fnrl.core.settings import choice, count, positive, swept, widths
from fnrl.core.tree import take
from fnrl.data.replay import Ring
from fnrl.data.transition import Transition
from fnrl.kernels.divergences import DIVERGENCES, bellman_residual, dual_loss
from fnrl.kernels.likelihoods import discriminator_loss
from fnrl.nets.heads import Scalar
from fnrl.nets.mlp import MLP
from fnrl.nets.net import Net
from fnrl.optim.clipping import squared_norm
from fnrl.optim.learner import Learner


@dataclass(frozen=True, kw_only=True)
class TOM(MBPO):
    """MBPO that fits its model, and starts its rollouts, where the current policy goes."""

    divergence: str = choice("chi", *DIVERGENCES)
    """The divergence between the occupancies that the weights minimise: "chi" or "kl"."""
    max_weight: float = positive(10.0)
    """Weights are clipped to this in the model's fit."""
    uniform_share: float = swept(0.0, high=1.0)
    """A weight w becomes (1 - share) w + share. 1 is MBPO."""
    recent_rows: int = count(1_000)
    """The newest rows, which stand for the policy's own."""
    occupancy_reward: str = choice("discriminator", "recent")
    """A row's reward is the logit of a "discriminator", or 1 if the row is "recent"."""
    weighting_batch_size: int = count(256, high=2**16)
    """The rows in one step of the discriminator or the dual Q."""

    discriminator_hidden: tuple[int, ...] = widths((256, 256))
    """The discriminator's hidden layers."""
    discriminator_lr: float = swept(3e-4)
    """The discriminator's learning rate, with plain Adam."""
    discriminator_steps: int = count(400, high=10**6)
    """The discriminator's steps in each fit, from fresh weights."""
    replay_label: float = swept(0.1, high=1.0)
    """The label that the discriminator learns for rows of replay."""
    penalty_coef: float = swept(10.0)
    """The weight of the discriminator's gradient penalty."""

    dual_hidden: tuple[int, ...] = widths((256, 256))
    """The dual Q's hidden layers."""
    dual_lr: float = swept(3e-4)
    """The dual Q's learning rate, with plain Adam."""
    dual_weight_decay: float = swept(1e-4)
    """The dual Q's loss gains half of this times the squared norm of its weights."""
    dual_steps: int = count(1_000, high=10**6)
    """The dual Q's steps in each fit."""

    def init(self, key: Tensor, observation_space: Space, action_space: Space) -> ModelBasedState:
        state = super().init(key, observation_space, action_space)
        return state._replace(dual=Occupancy(self).new_dual(key, len(state.model.inputs.mean)))


@dataclass(frozen=True)
class Occupancy:
    """The phases that give one member's rows their weights. Keep it, to reuse them compiled."""

    algo: TOM

    def new_dual(self, key: Tensor, inputs: int) -> Learner:
        """A Q network over `concat(obs, action)`, which has `inputs` entries."""
        body = MLP((inputs, *self.algo.dual_hidden, 1), "relu")
        return Learner.of(Net.init(Scalar(body), random.fold_in(key, "dual")), "adam")

    def new_discriminator(self, ring: Ring, key: Tensor) -> Learner:
        inputs = 2 * ring.rows.obs.shape[-1] + ring.rows.action.shape[-1]
        return Learner.of(Net.init(Scalar(MLP((inputs, *self.algo.discriminator_hidden, 1))), key))

    def discriminator_step(
        self, discriminator: Learner, key: Tensor, ring: Ring, settings: Settings
    ) -> tuple[Learner, Metrics]:
        """Draw recent rows and any rows, and learn to tell them apart."""
        shape = (self.algo.weighting_batch_size,)
        recent_count = ring.size.clamp(max=self.algo.recent_rows)
        age = random.randint(random.fold_in(key, "recent"), shape, recent_count)
        recent = take(ring.rows, (ring.added - 1 - age) % ring.capacity)
        replay = ring.sample(random.fold_in(key, "replay"), *shape)
        mix = random.uniform(random.fold_in(key, "mix"), shape)
        return fit_discriminator(discriminator, _joined(recent), _joined(replay), mix, settings)

    def rewarded_rows(self, ring: Ring, index: Tensor, discriminator: Net | None) -> Transition:
        """The rows `index` `[B]`, with the occupancy reward in place of the task's."""
        rows = take(ring.rows, index)
        if discriminator is not None:
            return rows._replace(reward=discriminator(_joined(rows)))
        age = (ring.added - 1 - index) % ring.capacity
        return rows._replace(reward=(age < self.algo.recent_rows).to(rows.reward.dtype))

    def dual_batch(
        self, ring: Ring, starts: Ring, discriminator: Net | None, key: Tensor
    ) -> tuple[Transition, Tensor]:
        """Rewarded rows, and as many first observations of episodes."""
        size = self.algo.weighting_batch_size
        index = random.randint(random.fold_in(key, "rows"), (size,), ring.size)
        first = starts.sample(random.fold_in(key, "starts"), size)
        return self.rewarded_rows(ring, index, discriminator), first

    def dual_step(
        self,
        dual: Learner,
        rows: Transition,
        next_action: Tensor,
        start: tuple[Tensor, Tensor],
        settings: Settings,
    ) -> tuple[Learner, Metrics]:
        """One Adam step of the dual Q. `start` holds first observations and their actions."""

        def objective(q: Net) -> tuple[Tensor, Metrics]:
            residual = dual_residual(q, rows, next_action, settings)
            divergence = DIVERGENCES[self.algo.divergence]
            initial, conjugate = dual_loss(q(*start), residual, settings["gamma"], divergence)
            loss, decay = initial + conjugate, settings["dual_weight_decay"] * squared_norm(q) / 2
            metrics = {"start_loss": initial, "conjugate_loss": conjugate, "dual_loss": loss}
            return loss + decay, metrics

        return fit(dual, objective, settings["dual_lr"], settings={})

    def weights(self, residual: Tensor, uniform_share: Tensor) -> Tensor:
        """`[..., N]` weights, from the residuals of all `N` rows and a share `[...]`."""
        share = uniform_share[..., None]
        return (1 - share) * DIVERGENCES[self.algo.divergence].weights(residual) + share


def fit_discriminator(
    discriminator: Learner, recent: Tensor, replay: Tensor, mix: Tensor, settings: Settings
) -> tuple[Learner, Metrics]:
    """One Adam step on `[B, n]` rows of each kind, and `[B]` shares for the gradient penalty."""

    def objective(net: Net) -> tuple[Tensor, Metrics]:
        label, coef = settings["replay_label"], settings["penalty_coef"]
        loss = discriminator_loss(net, recent, replay, mix, label, coef)
        return loss, {"discriminator_loss": loss}

    return fit(discriminator, objective, settings["discriminator_lr"], settings={})


def dual_residual(q: Net, rows: Transition, next_action: Tensor, settings: Settings) -> Tensor:
    """`[B]`, for rewarded rows and the policy's actions at their next observations."""
    values = q(rows.obs, rows.action), q(rows.next_obs, next_action)
    return bellman_residual(rows.reward, *values, rows.terminated, settings["gamma"])


def _joined(rows: Transition) -> Tensor:
    return torch.cat([rows.obs, rows.action, rows.next_obs], -1)
