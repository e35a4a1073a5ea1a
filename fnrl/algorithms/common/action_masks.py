"""The `action_mask` setting. The mask is part of the flat observation, and networks apply it.

Without it a span is None, and each function here changes nothing.
"""

from dataclasses import dataclass
from typing import Any

from gymnasium import Space

from fnrl.core.masks import MaskSpan
from fnrl.core.settings import added, added_value, flag
from fnrl.nets.masking import Blind, Legal
from fnrl.nets.net import Architecture


@dataclass(frozen=True, kw_only=True)
class MaskSettings:
    action_mask: bool | None = added(flag(False))


def span_of(algo: Any, observation_space: Space, action_space: Space) -> MaskSpan | None:
    is_on = added_value(algo, "action_mask")
    return MaskSpan.of(observation_space, action_space) if is_on else None


def legal(body: Architecture, mask: MaskSpan | None) -> Architecture:
    return Legal(body, mask) if mask else body


def blind(body: Architecture, mask: MaskSpan | None) -> Architecture:
    return Blind(body, mask) if mask and mask.is_added else body


def after_encoder(mask: MaskSpan | None, encoder: Any, outputs: int) -> MaskSpan | None:
    """Its place in the features, if there is an encoder."""
    return mask._replace(start=outputs, is_added=True) if mask and encoder else mask


def added_size(mask: MaskSpan | None) -> int:
    return mask.size if mask and mask.is_added else 0
