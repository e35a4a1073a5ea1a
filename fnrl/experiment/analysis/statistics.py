"""Statistics of scores over seeds, on plain arrays (Agarwal et al. 2021, arXiv:2108.13264).

A *stratum* holds one environment's scores, one for each seed. Strata may differ in length.
Intervals are 95% percentile intervals of a bootstrap that redraws seeds within each stratum.
With few seeds those are too narrow, so they are expanded, or not given at all.
Its generator has a fixed seed, so the same scores always give the same interval.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fnrl.core.errors import FnrlError

RESAMPLES = 2000
ENOUGH_SEEDS = 10
FEWEST_SEEDS = 5  # for an interval: with 4, even their range misses the median one time in 8
_VALUES_PER_BATCH = 2_000_000  # bounds the memory of a bootstrap

Strata = Sequence[ArrayLike]
Normalize = Literal["minmax"] | Mapping[str, tuple[float, float]] | None


class Estimate(NamedTuple):
    """A value and its 95% interval. The bounds are NaN where there are too few seeds."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        if math.isnan(self.value):
            return "no score"
        if math.isnan(self.low):
            return format_score(self.value)
        return f"{format_score(self.value)} [{format_score(self.low)}, {format_score(self.high)}]"


class Band(NamedTuple):
    """A curve and its pointwise 95% interval, each `[points]`."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


def format_score(score: float) -> str:
    """Four significant digits, with no exponent for everyday sizes."""
    return f"{score:.0f}" if 1e3 <= abs(score) < 1e7 else f"{score:.4g}"


def iqm(*strata: np.ndarray) -> np.ndarray:
    """Interquartile mean of the pooled strata, each `[..., seeds]`; returns `[...]`.

    Of n scores, the floor(n / 4) lowest and highest are left out, and the rest averaged.
    """
    # The same as scipy's trim_mean, whose partition is slower than this sort in a bootstrap.
    ordered = np.sort(np.concatenate(strata, axis=-1), axis=-1)
    count = ordered.shape[-1]
    return ordered[..., count // 4 : count - count // 4].mean(axis=-1)


def iqm_estimate(strata: Strata) -> Estimate:
    """The IQM of all the strata's scores."""
    return _estimate(iqm, strata)


def iqm_band(*curves: ArrayLike, resamples: int = RESAMPLES) -> Band:
    """The IQM at each point, over strata of curves `[points, seeds]`. Whole curves are redrawn."""
    return _bootstrap(iqm, curves, resamples)


def iqm_difference(a: Strata, b: Strata) -> Estimate:
    """IQM(a) - IQM(b), with the two sides redrawn independently."""
    return _estimate(lambda *both: iqm(*both[: len(a)]) - iqm(*both[len(a) :]), [*a, *b])


def probability_of_improvement(a: Strata, b: Strata) -> Estimate:
    """The chance that a seed of `a` beats a seed of `b`, in a stratum picked at random.

    P = mean over strata of mean over pairs (i, j) of  [a_i > b_j] + [a_i = b_j] / 2
    """
    if len(a) != len(b):
        raise FnrlError(f"both sides need the same environments; got {len(a)} and {len(b)}")

    def statistic(*both: np.ndarray) -> np.ndarray:
        pairs = zip(both[: len(a)], both[len(a) :], strict=True)
        return np.mean([_share_of_pairs_won(x, y) for x, y in pairs], axis=0)

    return _estimate(statistic, [*a, *b])


def performance_profile(strata: Strata, thresholds: ArrayLike) -> Band:
    """For each threshold t, the mean over strata of the share of seeds that score above t."""
    levels = np.asarray(thresholds, dtype=float)

    def statistic(*samples: np.ndarray) -> np.ndarray:
        shares = [[np.mean(scores > level, axis=-1) for level in levels] for scores in samples]
        return np.mean(shares, axis=0)

    return _bootstrap(statistic, strata, RESAMPLES)


def normalized(scores: np.ndarray, stratum: str, normalize: Normalize) -> np.ndarray:
    """(score - low) / (high - low), of all of one stratum's scores. Nothing is clipped.

    With "minmax", equal ones become 0.5.
    """
    if normalize is None:
        return scores
    if isinstance(normalize, Mapping):
        try:
            low, high = map(float, normalize[stratum])
        except (KeyError, TypeError, ValueError):
            raise FnrlError(f"normalize needs two numbers, (low, high), for {stratum!r}") from None
    elif normalize == "minmax":
        low, high = np.nanmin(scores), np.nanmax(scores)
        if not low < high:
            return 0 * scores + 0.5
    else:
        raise FnrlError(f"normalize is 'minmax' or {{environment: (low, high)}}; got {normalize!r}")
    if not (math.isfinite(low) and math.isfinite(high) and low < high):
        raise FnrlError(f"normalising needs finite bounds with low < high; got ({low}, {high})")
    return (np.asarray(scores, dtype=float) - low) / (high - low)


def scale_name(normalize: Normalize) -> str:
    """What goes before a quantity's name."""
    return "min-max scaled " if normalize == "minmax" else "normalised " if normalize else ""


def importance(values: np.ndarray, outcomes: np.ndarray, is_choice: bool) -> float:
    """How much one setting matters to the trials of a study.

    It is epsilon squared (Kelley 1935): `1 - variance within groups / variance of all`, at least 0.
    Both variances are unbiased, so a setting with no effect gets about 0. A group is a choice, or a
    quarter of the trials by their `values` `[trials]`.
    """
    edges = np.quantile(values, [0.25, 0.5, 0.75])
    labels = values if is_choice else np.searchsorted(edges, values)
    _, groups = np.unique(labels, return_inverse=True)
    freedom = len(values) - groups.max() - 1
    if freedom < 1 or np.ptp(outcomes) == 0:
        return 0.0
    means = np.bincount(groups, outcomes) / np.bincount(groups)
    within = np.square(outcomes - means[groups]).sum() / freedom
    return max(0.0, float(1 - within / outcomes.var(ddof=1)))


def seed_warnings(seeds: int) -> list[str]:
    """What to tell the reader of intervals that rest on this many seeds; empty if enough."""
    if seeds >= ENOUGH_SEEDS:
        return []
    problem = f"with {seeds}, intervals are wide"
    if seeds < FEWEST_SEEDS:
        problem = f"under {FEWEST_SEEDS} give no verdict, and no interval in one environment"
    return [f"Too few seeds: {problem}. Use {ENOUGH_SEEDS} or more."]


def _share_of_pairs_won(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The Mann-Whitney U of x over the number of pairs, from ranks: no `[n, m]` table."""
    from scipy.stats import rankdata

    n, m = x.shape[-1], y.shape[-1]
    ranks = rankdata(np.concatenate([x, y], axis=-1), axis=-1)
    return (ranks[..., :n].sum(axis=-1) - n * (n + 1) / 2) / (n * m)


def _estimate(statistic: Callable[..., np.ndarray], strata: Strata) -> Estimate:
    return Estimate(*map(float, _bootstrap(statistic, strata, RESAMPLES)))


def _confidence_level(seeds: Sequence[int]) -> float | None:
    """What share of the bootstrap covers the truth 95% of the time, given each stratum's seeds.

    Its spread lacks a factor of sqrt(n / (n - 1)), and the tails of Student's t.
    """
    from scipy.stats import norm, t

    fewest, freedom = min(seeds), sum(seeds) - len(seeds)
    if fewest >= ENOUGH_SEEDS:
        return 0.95
    if fewest < 3 or (fewest < FEWEST_SEEDS and freedom < 2 * (FEWEST_SEEDS - 1)):
        return None
    return 1 - 2 * float(norm.sf(math.sqrt(fewest / (fewest - 1)) * t.ppf(0.975, freedom)))


def _bootstrap(statistic: Callable[..., np.ndarray], strata: Strata, resamples: int) -> Band:
    """`statistic` takes one `[..., seeds]` array for each stratum and reduces the last axis."""
    from scipy.stats import bootstrap

    samples = [np.asarray(stratum, dtype=float) for stratum in strata]
    if not samples or not all(x.ndim and x.size and np.isfinite(x).all() for x in samples):
        raise FnrlError("statistics need a non-empty array of finite scores for each environment")
    value = statistic(*samples)
    if not (level := _confidence_level([x.shape[-1] for x in samples])):
        return Band(value, np.full_like(value, np.nan), np.full_like(value, np.nan))
    interval = bootstrap(
        samples,
        lambda *drawn, axis: statistic(*drawn),  # scipy always passes axis=-1
        n_resamples=resamples,
        batch=max(1, _VALUES_PER_BATCH // sum(x.size for x in samples)),
        vectorized=True,
        axis=-1,
        method="percentile",
        confidence_level=level,
        rng=np.random.default_rng(0),
    ).confidence_interval
    return Band(value, interval.low, interval.high)
