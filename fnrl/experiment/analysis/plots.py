"""The kinds of plot: the numbers of each, worked out once, and a way to draw them on any sheet."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from fnrl.core.errors import FnrlError, unknown
from fnrl.experiment.analysis import figures, report_tables
from fnrl.experiment.analysis.curves import Curve, aggregate_curves, learning_curves, title_over
from fnrl.experiment.analysis.scoreboard import RETURN, Scoreboard
from fnrl.experiment.analysis.sensitivity import env_panels, setting_panels
from fnrl.experiment.analysis.sheets import Sheet, legible
from fnrl.experiment.analysis.statistics import (
    Estimate,
    Normalize,
    iqm_estimate,
    performance_profile,
    scale_name,
)
from fnrl.experiment.text import setting_text

CURVE_KINDS = ("curves", "aggregate_curve")  # their metric may be any that training logged
OVER_ENVIRONMENTS = ("profiles", "aggregate", "aggregate_curve")
KINDS = ("curves", "scores", "sensitivity", *OVER_ENVIRONMENTS)
_THRESHOLDS = 81


class NothingToPlot(FnrlError):
    """The run lacks what this kind of plot shows."""


class Plot(NamedTuple):
    drawing: Callable[[Sheet], Figure]
    table: pd.DataFrame

    def on(self, sheet: Sheet) -> Figure:
        return legible(self.drawing(sheet))


@dataclass(frozen=True)
class Plots:
    """`Run.plot` explains the attributes. Each kind is the method of its name."""

    board: Scoreboard
    metric: str = RETURN
    env: str | None = None
    normalize: Normalize = None
    variants: Sequence[str] | None = None
    when: str = ""  # such as " at 50,000 steps", if the scores may not be the final ones

    @cached_property
    def shown(self) -> list[int]:
        """The configurations to draw."""
        names = [self.variants] if isinstance(self.variants, str) else self.variants
        for name in (name for name in names or () if name not in self.board.variants):
            raise unknown("variant", str(name), self.board.variants)
        pairs = enumerate(self.board.configurations)
        return [position for position, c in pairs if not names or c.variant in names]

    @cached_property
    def colors(self) -> dict[int, str]:
        """If there are enough for all, a configuration has its colour in every plot of the run."""
        if len(self.board.configurations) <= len(figures.COLORS):
            return {position: figures.COLORS[position] for position in self.shown}
        leaders = self.board.leaders(len(figures.COLORS), set(self.shown))
        return dict(zip(leaders, figures.COLORS, strict=False))

    @cached_property
    def estimates(self) -> pd.DataFrame:
        table = self.board.estimates(self.shown)
        return table[table["stratum"].isin(self._strata)]

    def curves(self) -> Plot:
        found = [
            curve
            for curve in learning_curves(self.board, self.colors, self.metric)
            if curve.configuration in self.shown and (not self.env or curve.stratum in self._strata)
        ]
        is_of_episodes = self.metric in (RETURN, *self.board.logged)
        return self._curves(found, f"training {self.metric}" if is_of_episodes else self._quantity)

    def aggregate_curve(self) -> Plot:
        found = aggregate_curves(self.board, list(self.colors), self.metric, self.scale, self.env)
        if not found:
            raise NothingToPlot(
                f"no environment has {self.metric} for every variant; pass variants="
            )
        return self._curves(found, scale_name(self.scale) + self._quantity)

    def _curves(self, curves: Sequence[Curve], quantity: str) -> Plot:
        drawing = partial(figures.draw_curves, self.board, self.colors, curves, f"{quantity} (IQM)")
        return Plot(drawing, report_tables.curves(self.board, curves))

    def scores(self) -> Plot:
        scores, rows = self._scores(None), dict[str, dict[int, Any]]()
        for row in self.estimates.dropna(subset="iqm").itertuples():
            if row.configuration in self.colors:
                marks = Estimate(row.iqm, row.low, row.high), scores[row.configuration][row.stratum]
                rows.setdefault(row.stratum, {})[row.configuration] = marks
        rows = {stratum: rows[stratum] for stratum in self._strata if stratum in rows}
        drawing = partial(figures.draw_scores, self.board, self.colors, rows, self._final(None))
        return Plot(drawing, report_tables.labelled(self.board, self.estimates))

    def aggregate(self) -> Plot:
        title, scores = self._common_scores()
        found = {position: iqm_estimate(strata) for position, strata in scores.items()}
        columns = ["configuration", "iqm", "low", "high"]
        table = pd.DataFrame([(position, *iqm) for position, iqm in found.items()], columns=columns)
        rows = {title: {position: (iqm, np.zeros(0)) for position, iqm in found.items()}}
        quantity = f"{self._final(self.scale)} (IQM)"
        drawing = partial(figures.draw_scores, self.board, self.colors, rows, quantity)
        return Plot(drawing, report_tables.labelled(self.board, table))

    def profiles(self) -> Plot:
        title, scores = self._common_scores()
        pooled = np.concatenate([stratum for strata in scores.values() for stratum in strata])
        margin = 0.02 * (np.ptp(pooled) or 1)
        thresholds = np.linspace(pooled.min() - margin, pooled.max() + margin, _THRESHOLDS)
        curves = [
            Curve(title, position, thresholds, performance_profile(strata, thresholds), "threshold")
            for position, strata in scores.items()
        ]
        table = report_tables.curves(self.board, curves)
        quantity = self._final(self.scale)
        drawing = partial(figures.draw_profiles, self.board, self.colors, curves, quantity)
        return Plot(drawing, table.rename(columns={"iqm": "share"}))

    def sensitivity(self) -> Plot:
        self._scores(None)
        values: dict[str, set[str]] = {}
        for position in self.shown:
            for key, value in self.board.configurations[position].point.items():
                values.setdefault(key, set()).add(setting_text(value))
        keys = [key for key, texts in values.items() if len(texts) > 1]
        panels = [
            *env_panels(self.board, self.estimates),
            *setting_panels(self.board, self.estimates, keys),
        ]
        if not panels:
            raise NothingToPlot("no setting takes more than one value; train with a grid")
        drawing = partial(figures.draw_sensitivity, self.board, panels)
        return Plot(drawing, report_tables.labelled(self.board, self.estimates))

    @cached_property
    def _strata(self) -> list[str]:
        return self.board.strata_within(self.env)

    @property
    def scale(self) -> Normalize:
        """Returns of several environments need one. A logged value, such as a success, does not."""
        is_return = self.metric in (RETURN, "eval_return")
        return self.normalize or ("minmax" if is_return and len(self._strata) > 1 else None)

    @property
    def _quantity(self) -> str:
        return "evaluation return" if self.metric == "eval_return" else self.metric

    def _final(self, scale: Normalize) -> str:
        return (
            f"{scale_name(scale) or ('' if self.when else 'final ')}{self.board.metric}{self.when}"
        )

    def _scores(self, scale: Normalize) -> dict[int, dict[str, np.ndarray]]:
        scores = self.board.scores(self.board.within(self.board.final, self.env), scale)
        leading = {position: scores[position] for position in self.colors if position in scores}
        if not leading:
            raise NothingToPlot("no member has a score yet; resume the run to its end")
        return leading

    def _common_scores(self) -> tuple[str, dict[int, list[np.ndarray]]]:
        """In the strata that all the leaders have, since an average over others would mislead."""
        scores = self._scores(self.scale)
        strata = [s for s in self._strata if all(s in scored for scored in scores.values())]
        if not strata:
            raise NothingToPlot("no environment has scores of every variant; pass variants=")
        return title_over(strata), {i: [scored[s] for s in strata] for i, scored in scores.items()}
