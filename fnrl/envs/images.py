"""Finds the parts of an observation that are worth keeping as frames, from one trial step."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from fnrl.core.spaces import Path, is_image, observation_spans
from fnrl.data.frames import Image

NARROW = {"bool": "uint8", "uint8": "uint8", "int8": "int8", "int16": "int16"}
DEEPEST_STACK = 32  # channels; a longer axis is a side of the picture


def find_images(
    space: spaces.Space, obs: Any, next_obs: Any, dtypes: Mapping[Path, str]
) -> tuple[Image, ...]:
    """`obs` and `next_obs` are `[..., features]`, and `dtypes` are those that the environment gave.

    A part stays floats unless it keeps to its space's dtype.
    """
    found = []
    for path, leaf, span in observation_spans(space):
        if not (isinstance(leaf, spaces.Box) or is_image(leaf)) or 0 in leaf.shape:
            continue
        shape = leaf.shape
        both = np.stack([np.asarray(x)[..., span].reshape(-1, *shape) for x in (obs, next_obs)])
        dtype = NARROW.get(str(leaf.dtype))
        if dtype and (NARROW.get(dtypes[path]) != dtype or (both.astype(dtype) != both).any()):
            dtype = None
        if dtype or is_image(leaf):
            found.append(Image(span.start, *_stacking(*both), dtype))
    return tuple(found)


def _stacking(obs: np.ndarray, next_obs: np.ndarray) -> tuple[int, int, int]:
    """`[outer, frames, inner]`, if the step shifted the first axis or the last by a frame."""
    shape = obs.shape[1:]
    size = math.prod(shape)
    for outer, length in ((1, shape[0]), (size // shape[-1], shape[-1])) if len(shape) > 2 else ():
        for frames in range(length, 1, -1) if length <= DEEPEST_STACK else ():
            if length % frames == 0:
                before, after = (x.reshape(len(x), outer, frames, -1) for x in (obs, next_obs))
                if np.array_equal(before[:, :, 1:], after[:, :, :-1]):
                    return outer, frames, before.shape[-1]
    return 1, 1, size
