"""The `encoder` setting: a network between the observation and an algorithm's own networks."""

from collections.abc import Callable

import numpy as np
from gymnasium import Space

from fnrl.core.masks import ENTRY, MaskSpan
from fnrl.core.spaces import is_image, observation_size, observation_spans
from fnrl.data.normalizers import Experience, SpanMoments
from fnrl.nets.cnn import CNN
from fnrl.nets.encoder import Encoded, EncoderFactory, users_encoder
from fnrl.nets.module import FromModule
from fnrl.nets.net import Architecture

Encoder = CNN | FromModule


def architecture(
    chosen: str | EncoderFactory | None, space: Space, gain: float | None
) -> Encoder | None:
    if chosen is None:
        return None
    return CNN.of(space, gain) if isinstance(chosen, str) else users_encoder(chosen, space)


def one_for_each(
    encoder: Encoder | None, space: Space
) -> tuple[Callable[[Architecture], Architecture], int]:
    """What puts an encoder of its own before a body, and the number of that body's inputs."""
    if encoder is None:
        return lambda body: body, observation_size(space)
    return lambda body: Encoded(encoder, body), encoder.outputs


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
    return experience._replace(
        moments=others | ({"obs": SpanMoments.start(spans)} if spans else {})
    )
