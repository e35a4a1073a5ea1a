"""Spaces as strict JSON values, so that a stored run needs no pickle."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from fnrl.core.errors import FnrlError


def space_to_json(space: spaces.Space) -> dict[str, Any]:
    """Plain data for `space`. A Dict is a list of pairs, whose order survives key sorting."""
    dtype = str(space.dtype)
    match space:
        case spaces.Box():
            bounds = {"low": _bound_to_json(space.low), "high": _bound_to_json(space.high)}
            return {"type": "Box", "shape": list(space.shape), "dtype": dtype, **bounds}
        case spaces.Discrete():
            choices = {"n": int(space.n), "start": int(space.start)}
            return {"type": "Discrete", **choices, "dtype": dtype}
        case spaces.MultiDiscrete():
            ranges = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
            return {"type": "MultiDiscrete", **ranges, "dtype": dtype}
        case spaces.MultiBinary():
            return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
        case spaces.Tuple():
            return {"type": "Tuple", "parts": [space_to_json(part) for part in space.spaces]}
        case spaces.Dict():
            parts = [[name, space_to_json(part)] for name, part in space.spaces.items()]
            return {"type": "Dict", "parts": parts}
    raise FnrlError(f"a {type(space).__name__} space cannot be stored")


def takes(trained: spaces.Space, given: spaces.Space) -> bool:
    """Whether a policy for `trained` suits `given`. With no bounds, any Box of its shape does."""
    if isinstance(trained, spaces.Box) and isinstance(given, spaces.Box):
        is_unbounded = not (trained.bounded_below.any() or trained.bounded_above.any())
        if is_unbounded and trained.shape == given.shape:
            return True
    return space_to_json(trained) == space_to_json(given)


def space_from_json(data: dict[str, Any]) -> spaces.Space:
    """The inverse of `space_to_json`."""
    match data:
        case {"type": "Box", "shape": shape, "dtype": dtype, "low": low, "high": high}:
            low, high = (_bound_from_json(bound, shape, dtype) for bound in (low, high))
            return spaces.Box(low, high, tuple(shape), dtype)
        case {"type": "Discrete", "n": n, "start": start, "dtype": dtype}:
            # Older Gymnasium has no `dtype` argument here, and only int64.
            return spaces.Discrete(n, start=start, **({} if dtype == "int64" else {"dtype": dtype}))
        case {"type": "MultiDiscrete", "nvec": nvec, "start": start, "dtype": dtype}:
            return spaces.MultiDiscrete(nvec, dtype=dtype, start=start)
        case {"type": "MultiBinary", "n": n}:
            return spaces.MultiBinary(n)
        case {"type": "Tuple", "parts": parts}:
            return spaces.Tuple([space_from_json(part) for part in parts])
        case {"type": "Dict", "parts": parts}:
            return spaces.Dict([(name, space_from_json(part)) for name, part in parts])
    raise FnrlError(f"the stored space {str(data)[:80]} is damaged, or from a newer fnrl")


def _bound_to_json(bound: np.ndarray) -> list[float | str]:
    """The flat entries, or just one if all are equal. JSON has no infinity, so that is text."""
    distinct = np.unique(bound)
    entries = (distinct if len(distinct) == 1 else bound.ravel()).tolist()
    return [entry if math.isfinite(entry) else str(entry) for entry in entries]


def _bound_from_json(entries: list[float | str], shape: list[int], dtype: str) -> np.ndarray:
    numbers = [float(entry) if isinstance(entry, str) else entry for entry in entries]
    return np.broadcast_to(np.array(numbers, dtype), math.prod(shape)).reshape(shape)
