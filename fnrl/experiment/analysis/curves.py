"""Learning curves: training episodes, reduced to one IQM curve for each configuration."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fnrl.experiment.analysis.scoreboard import Scoreboard, worst_of
from fnrl.experiment.analysis.statistics import Band, iqm, iqm_band

if TYPE_CHECKING:
    import pandas as pd

_WINDOWS = 50
_RESAMPLES = 500


class Curve(NamedTuple):
    """One configuration's IQM training return in one stratum, at the ends of windows of steps."""

    stratum: str
    configuration: int
    steps: np.ndarray
    band: Band


def learning_curves(board: Scoreboard, with_interval: Collection[int]) -> list[Curve]:
    """Every configuration's curve; only those in `with_interval` pay for a bootstrap.

    A member's value in a window is the mean return of the episodes that end in it, or its
    previous value if none does. So a member that diverges or stops keeps its last value.
    A curve starts once each of its members has a value.
    """
    curves = []
    for stratum, members, rows in board.episodes():
        ends, returns = _window_means(members, rows)
        trained = members["steps"].to_numpy()
        for position, own in members.groupby("configuration").indices.items():
            values = returns[own][~np.isnan(returns[own, -1])].T
            reached = np.arange(len(ends)) <= np.searchsorted(ends, trained[own].max())
            drawn = reached & ~np.isnan(values).any(axis=1)
            if not values.size or not drawn.any():
                continue
            if position in with_interval:
                band = iqm_band(values[drawn], _RESAMPLES)
            else:
                band = Band(iqm(values[drawn]), *np.full((2, drawn.sum()), np.nan))
            curves.append(Curve(stratum, int(position), ends[drawn], band))
    return curves


def _window_means(members: pd.DataFrame, episodes: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """The windows' last steps `[windows]`, and each member's value in them `[members, windows]`."""
    import pandas as pd

    last = max(members["steps"].max(), episodes["step"].max())
    ends = np.unique(np.ceil(np.linspace(0, last, _WINDOWS + 1)[1:]).astype(int))
    window = np.searchsorted(ends, episodes["step"].to_numpy())
    cell = members.index.get_indexer(episodes["member"]) * len(ends) + window
    size = len(members) * len(ends)
    returns = episodes["return"].to_numpy(dtype=float)
    worst = worst_of(returns)
    totals = np.bincount(cell, np.where(np.isfinite(returns), returns, worst), size)
    counts = np.bincount(cell, minlength=size)
    means = np.divide(totals, counts, out=np.full(size, np.nan), where=counts > 0)
    table = pd.DataFrame(means.reshape(len(members), -1)).ffill(axis=1)
    # One that diverged before its first episode ended counts as the worst throughout.
    lost = (members["status"] == "diverged").to_numpy() & table.iloc[:, -1].isna().to_numpy()
    return ends, np.where(lost[:, None], worst, table.to_numpy())
