"""The estimates of a comparison, where some members may have no score. Those are NaN here."""

from collections.abc import Sequence

import numpy as np

from fnrl.experiment.analysis import statistics
from fnrl.experiment.analysis.statistics import Estimate

Side = Sequence[np.ndarray]  # each stratum's scores
Estimates = tuple[Estimate, Estimate, Estimate, Estimate]  # those of a `Comparison`
UNKNOWN = (Estimate(np.nan, np.nan, np.nan),) * 4


def of_returns(a: Side, b: Side, worst: Sequence[float] = ()) -> Estimates:
    """A missing score loses to every other. In an IQM it counts as its stratum's `worst`."""
    ours, theirs = (_filled(side, worst) if worst else side for side in (a, b))
    return (
        statistics.iqm_estimate(ours),
        statistics.iqm_estimate(theirs),
        statistics.iqm_difference(ours, theirs),
        statistics.probability_of_improvement(_beyond(a, -1), _beyond(b, -1)),
    )


def of_values(a: Side, b: Side, low: Sequence[float], high: Sequence[float]) -> Estimates:
    """For a metric that may be better high or low.

    A value is of the members that have one. Its interval holds wherever the others would lie,
    from their stratum's `low` to its `high`.
    """
    if not any(np.isnan(x).any() for x in (*a, *b)):
        return of_returns(a, b)
    known = [[x[~np.isnan(x)] for x in side] for side in (a, b)]
    if not all(x.size for side in known for x in side):
        return UNKNOWN
    least, most = (
        (
            statistics.iqm_estimate(_filled(a, ours)),
            statistics.iqm_estimate(_filled(b, ours)),
            statistics.iqm_difference(_filled(a, ours), _filled(b, theirs)),
            statistics.probability_of_improvement(_beyond(a, sign), _beyond(b, -sign)),
        )
        for ours, theirs, sign in ((low, high, -1), (high, low, 1))
    )
    rows = zip(of_returns(known[0], known[1]), least, most, strict=True)
    iqm_a, iqm_b, difference, chance = (Estimate(x.value, y.low, z.high) for x, y, z in rows)
    return iqm_a, iqm_b, difference, chance


def _filled(side: Side, values: Sequence[float]) -> Side:
    return [np.nan_to_num(x, nan=value) for x, value in zip(side, values, strict=True)]


def _beyond(side: Side, sign: int) -> Side:
    """For a statistic of ranks: missing scores lie below all others, or above."""
    return _filled(side, [sign * np.finfo(float).max] * len(side))
