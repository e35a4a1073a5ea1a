"""Running statistics of what a member has seen, and the normalisation that they give."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor

from fnrl.core.masks import ENTRY, MaskSpan
from fnrl.core.spaces import is_image, observation_spans
from fnrl.core.tree import node
from fnrl.data.samplers.base import DISCOUNT
from fnrl.data.transition import Transition
from fnrl.kernels.returns import backward_recurrence

LIMIT, EPSILON = 10.0, 1e-8


class Moments(NamedTuple):
    """The mean and population variance of `rows` values."""

    rows: Tensor
    mean: Tensor
    variance: Tensor

    @classmethod
    def start(cls, *shape: int) -> "Moments":
        return cls(torch.tensor(0), torch.zeros(shape), torch.ones(shape))

    def including(self, x: Tensor) -> "Moments":
        """After also seeing `x` `[..., *shape]` (Chan, Golub and LeVeque 1979)."""
        x = x.reshape(-1, *self.mean.shape)
        rows = self.rows + len(x)
        share = len(x) / rows.to(x.dtype)
        mean = x.mean(0)
        shift = mean - self.mean
        variance = (1 - share) * (self.variance + share * shift * shift)
        return Moments(
            rows, self.mean + share * shift, variance + share * (x - mean).square().mean(0)
        )

    def scale(self, x: Tensor, limit: float = LIMIT) -> Tensor:
        """`clamp(x / sqrt(variance + 1e-8), -limit, limit)`."""
        return (x * (self.variance + EPSILON).rsqrt()).clamp(-limit, limit)

    def standardize(self, x: Tensor) -> Tensor:
        return self.scale(x - self.mean)


@node("spans")
@dataclass(frozen=True)
class SpanMoments:
    """The moments of some spans of the last axis. The rest is never touched."""

    parts: tuple[Moments, ...]
    spans: tuple[tuple[int, int], ...]

    def including(self, x: Tensor) -> "SpanMoments":
        pairs = zip(self.parts, self.spans, strict=True)
        return SpanMoments(tuple(part.including(x[..., a:b]) for part, (a, b) in pairs), self.spans)

    def standardize(self, x: Tensor) -> Tensor:
        pieces, done = [], 0
        for part, (start, stop) in zip(self.parts, self.spans, strict=True):
            pieces += [x[..., done:start], part.standardize(x[..., start:stop])]
            done = stop
        return torch.cat([*pieces, x[..., done:]], -1)


class Experience(NamedTuple):
    """A summary of the steps that a member has taken. It is part of every state.

    Attributes:
        steps: environment steps so far.
        moments: of `"obs"` and of the discounted `"return"`, each only if it is normalised.
        discounted: `[E]`, each environment's discounted return in its current episode.
    """

    steps: Tensor
    moments: dict[str, Any]
    discounted: Tensor

    @classmethod
    def start(cls, features: int, num_envs: int, obs: bool, reward: bool) -> "Experience":
        moments = {"obs": Moments.start(features)} if obs else {}
        moments |= {"return": Moments.start()} if reward else {}
        return cls(torch.tensor(0), moments, torch.zeros(num_envs))

    def including(self, rollout: Transition, gamma: Tensor) -> "Experience":
        """After also seeing `rollout`, whose leading axes are `[T, E]`."""
        moments, discounted = dict(self.moments), self.discounted
        if "obs" in moments:
            moments["obs"] = moments["obs"].including(rollout.obs)
        if "return" in moments:
            goes_on = (~(rollout.terminated | rollout.truncated)).to(discounted.dtype)
            # R[t] = reward[t] + gamma R[t - 1] within an episode: the recurrence, time reversed.
            offset = torch.cat([discounted[None], rollout.reward])
            slope = gamma * torch.cat([torch.ones_like(offset[:2]), goes_on[:-1]])
            returns = backward_recurrence(offset.flip(0), slope.flip(0))[:-1]
            moments["return"] = moments["return"].including(returns)
            discounted = returns[0] * goes_on[-1]
        return Experience(self.steps + rollout.reward.numel(), moments, discounted)

    def normalize_obs(self, obs: Tensor) -> Tensor:
        moments = self.moments.get("obs")
        return obs if moments is None else moments.standardize(obs)

    def normalize(self, batch: Transition) -> Transition:
        """Standardise the observations. Rewards are scaled, but not centred.

        A row with a discount of its own holds a sum of rewards, and that is not clamped.
        """
        limit = math.inf if DISCOUNT in batch.extras else LIMIT
        return batch._replace(
            obs=self.normalize_obs(batch.obs),
            next_obs=self.normalize_obs(batch.next_obs),
            reward=scaled_reward(self, batch.reward, limit),
        )


def with_narrower_moments(
    experience: Experience, space: Space, has_encoder: bool, mask: MaskSpan | None
) -> Experience:
    """`normalize_obs` never covers a mask, and before an encoder only floating-point vectors."""
    if not (has_encoder or mask) or "obs" not in experience.moments:
        return experience
    spans = tuple(
        (span.start, span.stop)
        for path, leaf, span in observation_spans(space)
        if not (mask and path[:1] == (ENTRY,))
        and (not has_encoder or (np.issubdtype(leaf.dtype, np.floating) and not is_image(leaf)))
    )
    others = {name: x for name, x in experience.moments.items() if name != "obs"}
    narrower = SpanMoments(tuple(Moments.start(stop - start) for start, stop in spans), spans)
    return experience._replace(moments=others | ({"obs": narrower} if spans else {}))


def scaled_reward(experience: Experience, reward: Tensor, limit: float = LIMIT) -> Tensor:
    returns = experience.moments.get("return")
    return reward if returns is None else returns.scale(reward, limit)


def reward_limit(experience: Experience) -> Tensor | float:
    """The size of a raw reward at which `scaled_reward` clamps it."""
    returns = experience.moments.get("return")
    return math.inf if returns is None else LIMIT * (returns.variance + EPSILON).sqrt()
