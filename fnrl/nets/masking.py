"""Architectures around a body, for inputs that hold an action mask. They add no weights."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fnrl.core.masks import MaskSpan
from fnrl.nets.net import Weights


@dataclass(frozen=True)
class MaskHidden:
    """The body does not see an added mask."""

    body: Any
    mask: MaskSpan

    def init(self, key: Tensor) -> Weights:
        return self.body.init(key)

    def apply(self, weights: Weights, x: Tensor) -> Tensor:
        return self.body.apply(weights, self.mask.seen(x))


def unmasked(architecture: Any) -> Any:
    return architecture.body if isinstance(architecture, MaskHidden) else architecture


class IllegalMasked(MaskHidden):
    """The body's first outputs are logits or values. Those of illegal choices become `-inf`."""

    def apply(self, weights: Weights, x: Tensor) -> Tensor:
        out, size = super().apply(weights, x), self.mask.size
        # The floor keeps a legal choice the best, even once the weights have overflowed.
        floored = out[..., :size].clamp(min=torch.finfo(out.dtype).min)
        masked = torch.where(self.mask.flags(x) != 0, floored, -torch.inf)
        return masked if size == out.shape[-1] else torch.cat([masked, out[..., size:]], -1)


class MaskAppended(MaskHidden):
    """An encoder, with the mask added to its outputs."""

    def apply(self, weights: Weights, x: Tensor) -> Tensor:
        return torch.cat([super().apply(weights, x), self.mask.flags(x)], -1)
