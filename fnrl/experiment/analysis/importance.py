"""How much one setting matters to the trials of a study."""

import numpy as np

_BINS = 4


def importance(values: np.ndarray, outcomes: np.ndarray, is_choice: bool) -> float:
    """Epsilon squared (Kelley 1935): `1 - variance within groups / variance of all`, at least 0.

    Both variances are unbiased, so a setting with no effect gets about 0. A group is a choice, or a
    quarter of the trials by their `values` `[trials]`.
    """
    edges = np.quantile(values, np.arange(1, _BINS) / _BINS)
    groups = np.unique(
        values if is_choice else np.searchsorted(edges, values), return_inverse=True
    )[1]
    freedom = len(values) - groups.max() - 1
    if freedom < 1 or np.ptp(outcomes) == 0:
        return 0.0
    means = np.bincount(groups, outcomes) / np.bincount(groups)
    within = np.square(outcomes - means[groups]).sum() / freedom
    return max(0.0, float(1 - within / outcomes.var(ddof=1)))
