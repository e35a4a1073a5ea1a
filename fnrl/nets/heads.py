"""Architectures that give a body's output its meaning: a value, an action or a distribution."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fnrl.core.errors import FnrlError
from fnrl.core.spaces import Actions
from fnrl.core.structured_actions import Structured
from fnrl.kernels.distributions import Categorical, Gaussian, Joint, Policy
from fnrl.nets.net import Architecture, Weights


@dataclass(frozen=True)
class Scalar:
    """A value or Q network: one output, so `[..., inputs]` gives `[...]`."""

    body: Architecture

    def init(self, key: Tensor) -> Weights:
        return self.body.init(key)

    def apply(self, weights: Weights, x: Tensor) -> Tensor:
        return self.body.apply(weights, x).squeeze(-1)


@dataclass(frozen=True)
class Reshaped:
    """A network whose outputs have the last axes `shape`."""

    body: Architecture
    shape: tuple[int, ...]

    def init(self, key: Tensor) -> Weights:
        return self.body.init(key)

    def apply(self, weights: Weights, x: Tensor) -> Tensor:
        return self.body.apply(weights, x).unflatten(-1, self.shape)


@dataclass(frozen=True)
class Deterministic:
    """A policy that gives `tanh(body(x))`: an action of `size` entries."""

    body: Architecture
    size: int

    def init(self, key: Tensor) -> Weights:
        return self.body.init(key)

    def apply(self, weights: Weights, x: Tensor) -> Tensor:
        return self.body.apply(weights, x).tanh()


@dataclass(frozen=True)
class Stochastic:
    """A policy, whose output is a distribution over `actions`.

    Attributes:
        body: gives any logits, then any means, then any state-dependent log-stds.
        free_log_std: the first value of a `log_std` weight that ignores the state, or None.
        log_std_range: where a state-dependent log-std is clamped.
    """

    body: Architecture
    actions: Actions | Structured
    free_log_std: float | None = None
    log_std_range: tuple[float, float] = (-20.0, 2.0)

    @staticmethod
    def outputs(actions: Actions | Structured, free_log_std: float | None) -> int:
        """How many outputs the body needs."""
        return actions.size + _reals(actions) * (free_log_std is None)

    def init(self, key: Tensor) -> Weights:
        weights = self.body.init(key)
        if self.actions.discrete or self.free_log_std is None:
            return weights
        return weights | {"log_std": torch.full((_reals(self.actions),), self.free_log_std)}

    def apply(self, weights: Weights, x: Tensor) -> Policy:
        out, actions = self.body.apply(weights, x), self.actions
        if not isinstance(actions, Structured):
            return Categorical(out) if actions.discrete else self._gaussian(weights, out)
        reals = [self._gaussian(weights, out[..., sum(actions.counts) :])] if actions.reals else []
        return Joint.of(out, actions.counts, *reals)

    def _gaussian(self, weights: Weights, out: Tensor) -> Gaussian:
        if self.free_log_std is not None:
            return Gaussian(out, weights["log_std"].expand_as(out))
        mean, log_std = out.chunk(2, -1)
        return Gaussian(mean, log_std.clamp(*self.log_std_range))


def _reals(actions: Actions | Structured) -> int:
    if isinstance(actions, Structured):
        return actions.reals
    return 0 if actions.discrete else actions.size


def check_log_std_range(low: float, high: float) -> None:
    if low > high:
        raise FnrlError(f"log_std_min {low:g} is above log_std_max {high:g}; lower it")
