"""Action distributions. Sampling takes its noise as an argument, so it is pure."""

import math
from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from fnrl.core import random
from fnrl.core.shapes import same_shape
from fnrl.core.spaces import Actions, Structured

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


def pick(values: Tensor, index: Tensor) -> Tensor:
    """`values[..., index]` for `[..., n]` and `[...]`. As a masked sum, it needs no scatter."""
    same_shape(values=values[..., 0], index=index)
    chosen = index[..., None] == torch.arange(values.shape[-1], device=index.device)
    return torch.where(chosen, values, 0.0).sum(-1)


class Categorical(NamedTuple):
    """Over `n` choices, from `logits` `[..., n]`. Samples and log-probabilities are `[...]`.

    A logit of minus infinity rules its choice out.
    """

    logits: Tensor

    def sample(self, gumbel: Tensor) -> Tensor:
        same_shape(logits=self.logits, noise=gumbel)
        return (self.logits + gumbel).argmax(-1)

    def mode(self) -> Tensor:
        return self.logits.argmax(-1)

    def log_prob(self, sample: Tensor) -> Tensor:
        return pick(self.logits.log_softmax(-1), sample)

    def entropy(self) -> Tensor:
        log_p = self.logits.log_softmax(-1)
        return -_expectation(log_p, log_p)

    def kl(self, other: "Categorical") -> Tensor:
        """`KL(self, other) = sum p (log p - log q)`."""
        log_p = self.logits.log_softmax(-1)
        return _expectation(log_p, log_p - other.logits.log_softmax(-1))


def _expectation(log_p: Tensor, values: Tensor) -> Tensor:
    """`sum(p values)` over the choices that are possible, since `0 * inf` is NaN."""
    return (log_p.exp() * torch.where(log_p == -math.inf, 0.0, values)).sum(-1)


class Gaussian(NamedTuple):
    """Diagonal. Both fields and samples are `[..., n]`; log-probabilities are `[...]`."""

    mean: Tensor
    log_std: Tensor

    def sample(self, normal: Tensor) -> Tensor:
        same_shape(mean=self.mean, noise=normal)
        return self.mean + self.log_std.exp() * normal

    def mode(self) -> Tensor:
        return self.mean

    def log_prob(self, sample: Tensor) -> Tensor:
        """`sum(-((x - mean) / std)^2 / 2 - log std - log(2 pi) / 2)`."""
        same_shape(mean=self.mean, sample=sample)
        return self._log_prob_of_noise((sample - self.mean) * (-self.log_std).exp())

    def entropy(self) -> Tensor:
        return (self.log_std + 0.5 + HALF_LOG_TWO_PI).sum(-1)

    def kl(self, other: "Gaussian") -> Tensor:
        """`KL(self, other) = sum(log(s1 / s0) + (s0^2 + (m0 - m1)^2) / (2 s1^2) - 1/2)`."""
        spread = (2 * self.log_std).exp() + (self.mean - other.mean).square()
        scaled = 0.5 * spread * (-2 * other.log_std).exp()
        return (other.log_std - self.log_std + scaled - 0.5).sum(-1)

    def tanh_sample(self, normal: Tensor) -> tuple[Tensor, Tensor]:
        """The action `tanh(u)` and its log-probability, both differentiable through `u`.

        log pi = log N(u) - sum 2 (log 2 - u - softplus(-2 u)), which stays exact where tanh
        has rounded to 1 (Haarnoja et al. 2018, appendix C).
        """
        u = self.sample(normal)
        log_slope = 2 * (math.log(2) - u - softplus(-2 * u))
        return u.tanh(), self._log_prob_of_noise(normal) - log_slope.sum(-1)

    def _log_prob_of_noise(self, normal: Tensor) -> Tensor:
        return (-0.5 * normal * normal - self.log_std - HALF_LOG_TWO_PI).sum(-1)


class Joint(NamedTuple):
    """Independent entries. A sample is `[..., entries]` floats: the indices, then any reals.

    Attributes:
        choices: each has logits `[..., k, n]`, for a run of `k` entries with `n` choices.
        reals: none, or one.
    """

    choices: tuple[Categorical, ...]
    reals: tuple[Gaussian, ...]

    @classmethod
    def of(cls, logits: Tensor, counts: tuple[int, ...], *reals: Gaussian) -> "Joint":
        """`logits` `[..., sum(counts)]` has those of one entry after another."""
        runs = [(len([*run]), count) for count, run in groupby(counts)]
        return cls(tuple(map(Categorical, _split(logits, runs))), reals)

    def sample(self, noise: Tensor) -> Tensor:
        """`noise` has Gumbel draws for the logits, and then normal ones."""
        parts = self.choices + self.reals
        pieces = _split(noise, [part[0].shape[noise.ndim - 1 :] for part in parts])
        return self._flat([part.sample(x) for part, x in zip(parts, pieces, strict=True)])

    def mode(self) -> Tensor:
        return self._flat([part.mode() for part in self.choices + self.reals])

    def log_prob(self, sample: Tensor) -> Tensor:
        sizes = [part.logits.shape[-2:-1] for part in self.choices]
        pieces = _split(sample, sizes + [part.mean.shape[-1:] for part in self.reals])
        pairs = zip(self.choices + self.reals, pieces, strict=True)
        return self._total([part.log_prob(x) for part, x in pairs])

    def entropy(self) -> Tensor:
        return self._total([part.entropy() for part in self.choices + self.reals])

    def kl(self, other: "Joint") -> Tensor:
        pairs = zip(self.choices + self.reals, other.choices + other.reals, strict=True)
        return self._total([ours.kl(theirs) for ours, theirs in pairs])  # type: ignore[arg-type]

    def _flat(self, parts: list[Tensor]) -> Tensor:
        dtype = (self.choices + self.reals)[0][0].dtype
        return torch.cat([part.to(dtype) for part in parts], -1)

    def _total(self, terms: list[Tensor]) -> Tensor:
        runs = len(self.choices)
        first, *others = *(term.sum(-1) for term in terms[:runs]), *terms[runs:]
        return sum(others, first)


Policy = Categorical | Gaussian | Joint


def _split(flat: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """The leading entries of the last axis, as one array of each shape."""
    ends = accumulate(map(math.prod, shapes))
    pairs = zip(ends, shapes, strict=True)
    return [flat[..., end - math.prod(shape) : end].unflatten(-1, shape) for end, shape in pairs]


def sampling_noise(key: Tensor, rows: int, actions: Actions | Structured) -> Tensor:
    """`[rows, size]`: what `sample` takes for this kind of action."""
    if isinstance(actions, Structured) and actions.reals and actions.counts:
        normal = random.normal(random.fold_in(key, "reals"), (rows, actions.reals))
        return torch.cat([random.gumbel(key, (rows, sum(actions.counts))), normal], 1)
    draw = random.gumbel if actions.discrete else random.normal
    return draw(key, (rows, actions.size))
