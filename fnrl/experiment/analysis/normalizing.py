"""Puts the scores of different environments on one scale."""

from collections.abc import Mapping
from typing import Literal

import numpy as np

from fnrl.core.errors import FnrlError
from fnrl.experiment.analysis.statistics import normalize_scores

Normalize = Literal["minmax"] | Mapping[str, tuple[float, float]] | None


def normalized(values: np.ndarray, stratum: str, normalize: Normalize) -> np.ndarray:
    """All of one stratum's `values`. With "minmax", equal ones become 0.5."""
    if normalize is None:
        return values
    if isinstance(normalize, Mapping):
        return normalize_scores(values, *_bounds(normalize, stratum))
    if normalize != "minmax":
        raise FnrlError(f"normalize is 'minmax' or {{environment: (low, high)}}; got {normalize!r}")
    low, high = np.nanmin(values), np.nanmax(values)
    return normalize_scores(values, low, high) if low < high else 0 * values + 0.5


def scale_name(normalize: Normalize) -> str:
    """What goes before a quantity's name."""
    return "min-max scaled " if normalize == "minmax" else "normalised " if normalize else ""


def _bounds(normalize: Mapping[str, tuple[float, float]], stratum: str) -> tuple[float, float]:
    try:
        low, high = normalize[stratum]
        return float(low), float(high)
    except (KeyError, TypeError, ValueError):
        raise FnrlError(f"normalize needs two numbers, (low, high), for {stratum!r}") from None
