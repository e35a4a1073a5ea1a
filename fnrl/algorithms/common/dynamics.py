"""A probabilistic ensemble that predicts reward and change of state (Chua et al. 2018)."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fnrl.algorithms.learning import fit
from fnrl.algorithms.state import Settings
from fnrl.core import random
from fnrl.core.losses import Metrics
from fnrl.core.tree import Static, stack, take, tree_map
from fnrl.data.moments import LIMIT, Moments
from fnrl.data.replay import Ring
from fnrl.data.transition import Transition
from fnrl.kernels.distributions import Gaussian
from fnrl.kernels.likelihoods import bounded_log_variance, gaussian_loss, logistic_loss
from fnrl.nets.mlp import MLP
from fnrl.nets.net import Net, Weights
from fnrl.optim.clipping import squared_norm
from fnrl.optim.learner import Learner

ROUNDING = 1e-6  # a column that varies by less than this share of its mean is constant


class Prediction(NamedTuple):
    """A Gaussian over `(r, s' - s)`, `[..., 1 + features]`, and termination's logit `[...]`."""

    mean: Tensor
    log_variance: Tensor
    ending: Tensor


@dataclass(frozen=True)
class Ensemble:
    """`nets` copies of `body`. Weights, inputs and predictions lead with an axis of nets."""

    body: MLP
    nets: int

    def init(self, key: Tensor) -> Weights:
        return stack([self.body.init(random.fold_in(key, i)) for i in range(self.nets)])

    def apply(self, weights: Weights, x: Tensor) -> Prediction:
        out = torch.func.vmap(self.body.apply)(weights, x)
        size = out.shape[-1] // 2
        mean, log_variance, ending = out.split([size, size, 1], -1)
        return Prediction(mean, bounded_log_variance(log_variance), ending.squeeze(-1))


class Dynamics(NamedTuple):
    """One member's model.

    Attributes:
        nets: the ensemble, with its optimiser.
        inputs, targets: the moments of `(s, a)` and of `(r, s' - s)`. The nets see both
            standardised, so their units do not matter.
        fits_targets: `[]`, whether a fit takes the moments of its targets.
        elites: the numbers of the nets that predict.
    """

    nets: Learner
    inputs: Moments
    targets: Moments
    fits_targets: Tensor
    elites: Tensor

    def standardise(self, obs: Tensor, action: Tensor) -> Tensor:
        return standard_score(self.inputs, torch.cat([obs, action], -1)).clamp(-LIMIT, LIMIT)

    def predict(self, obs: Tensor, action: Tensor) -> Prediction:
        """What every elite predicts for `[B]` rows: `[elites, B, ...]`, in raw units."""
        x = self.standardise(obs, action)
        elites, (_, centre, variance) = take(self.nets.params, self.elites), self.targets
        mean, log_variance, ending = elites(x.expand(len(self.elites), *x.shape))
        return Prediction(centre + variance.sqrt() * mean, log_variance + variance.log(), ending)

    def sample(self, obs: Tensor, action: Tensor, key: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The reward, next observation and termination of `[B]` rows, each by a random elite."""
        rows = torch.arange(len(obs), device=obs.device)
        elite = random.randint(random.fold_in(key, "elite"), rows.shape, len(self.elites))
        mean, log_variance, ending = tree_map(lambda x: x[elite, rows], self.predict(obs, action))
        normal = random.normal(random.fold_in(key, "change"), mean.shape)
        drawn = Gaussian(mean, 0.5 * log_variance).sample(normal)
        ended = random.uniform(random.fold_in(key, "ending"), rows.shape) < ending.sigmoid()
        return drawn[:, 0], obs + drawn[:, 1:], ended


def standard_score(moments: Moments, x: Tensor) -> Tensor:
    """`(x - mean) / deviation`, or 0 in a column that is constant."""
    deviation = moments.variance.sqrt()
    varies = deviation > ROUNDING * moments.mean.abs()
    return (x - moments.mean) * torch.where(varies, 1 / deviation, 0)


def targets_of(rows: Transition) -> Tensor:
    return torch.cat([rows.reward[..., None], rows.next_obs - rows.obs], -1)


def row_losses(
    nets: Net, model: Dynamics, rows: Transition, learn_ending: bool, beta: Tensor | float = 0.0
) -> tuple[Tensor, Tensor]:
    """The loss and the squared error of `[nets, B]` rows, as means over standardised outputs."""
    mean, log_variance, ending = nets(model.standardise(rows.obs, rows.action))
    target = standard_score(model.targets, targets_of(rows))
    loss = gaussian_loss(mean, log_variance, target, beta).mean(-1)
    if learn_ending:
        loss = loss + logistic_loss(ending, rows.terminated.to(ending.dtype))
    return loss, (mean - target).square().mean(-1)


def weight_penalty(nets: Net) -> Tensor:
    """`sum_l c_l |W_l|^2 / 2` over all nets, where `c` rises evenly from 1/4 to 1 at the last."""
    last = sum(name.endswith(".weight") for name in nets.weights) - 1
    shares = [1 - 0.75 * (last - layer) / max(last, 1) for layer in range(last + 1)]
    terms = [c * squared_norm(nets.weights[f"{layer}.weight"]) for layer, c in enumerate(shares)]
    return torch.stack(terms).sum() / 2


def model_step(
    model: Dynamics, index: Tensor, ring: Ring, settings: Settings, learn_ending: Static[bool]
) -> tuple[Dynamics, tuple[()]]:
    """One Adam step of each net on its own rows, `index` `[nets, B]`."""
    rows = take(ring.rows, index)

    def objective(nets: Net) -> tuple[Tensor, Metrics]:
        loss, _ = row_losses(nets, model, rows, learn_ending.value, settings["model_beta"])
        total = loss.mean(-1).sum()
        if "model_weight_decay" in settings:
            total = total + settings["model_weight_decay"] * weight_penalty(nets)
        return total, {}

    nets, _ = fit(model.nets, objective, settings["model_lr"], settings={})
    return model._replace(nets=nets), ()


def score_rows(model: Dynamics, index: Tensor, ring: Ring, learn_ending: Static[bool]) -> Tensor:
    """`[B, 2, nets]`: every net's loss and squared error on the rows `index` `[B]`."""
    nets = model.nets.params
    rows = take(ring.rows, index.expand(nets.architecture.nets, *index.shape))
    return torch.stack(row_losses(nets, model, rows, learn_ending.value)).permute(2, 0, 1)


def set_moments(model: Dynamics, inputs: Moments, targets: Moments) -> tuple[Dynamics, tuple[()]]:
    targets = tree_map(lambda new, old: new.where(model.fits_targets, old), targets, model.targets)
    return model._replace(inputs=inputs, targets=targets), ()


def set_nets(model: Dynamics, nets: Net) -> tuple[Dynamics, tuple[()]]:
    return model._replace(nets=model.nets._replace(params=nets)), ()


def choose_elites(model: Dynamics, score: Tensor, epochs: Tensor) -> tuple[Dynamics, Metrics]:
    """End a fit, given the holdout loss and squared error of each net, `score` `[2, nets]`."""
    loss, error = score
    elites = error.argsort(stable=True)[: len(model.elites)]
    return model._replace(elites=elites), {
        "model_loss": loss.mean(),
        "model_error": error[elites].mean(),
        "model_epochs": epochs.to(error.dtype),
    }
