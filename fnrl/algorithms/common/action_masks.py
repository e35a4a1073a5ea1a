"""The `action_mask` setting. The mask is part of the flat observation, and networks apply it.

Without it a span is None, and each function here changes nothing.
"""

from dataclasses import dataclass

from gymnasium import Space

from fnrl.core.masks import MaskSpan
from fnrl.core.settings import flag
from fnrl.nets.heads import IllegalMasked
from fnrl.nets.net import Architecture


@dataclass(frozen=True, kw_only=True)
class MaskSettings:
    action_mask: bool = flag(False)
    """Take only the discrete actions that the environment's mask allows."""


def has_mask(algo: object) -> bool:
    return isinstance(algo, MaskSettings) and algo.action_mask


def span_of(algo: object, observation_space: Space, action_space: Space) -> MaskSpan | None:
    return MaskSpan.of(observation_space, action_space) if has_mask(algo) else None


def only_legal(body: Architecture, mask: MaskSpan | None) -> Architecture:
    return IllegalMasked(body, mask) if mask else body


def after_encoder(mask: MaskSpan | None, encoder: object, outputs: int) -> MaskSpan | None:
    """Its place in the features, if there is an encoder."""
    return mask._replace(start=outputs, is_added=True) if mask and encoder else mask


def added_size(mask: MaskSpan | None) -> int:
    return mask.size if mask and mask.is_added else 0
