"""The kinds of plot: the numbers of each, worked out once, and a way to draw them on any sheet."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from fnrl.core.errors import FnrlError, unknown
from fnrl.experiment.analysis import figures, report_tables
from fnrl.experiment.analysis.curves import aggregate_curves, learning_curves
from fnrl.experiment.analysis.normalizing import Normalize, scale_name
from fnrl.experiment.analysis.scoreboard import RETURN, Scoreboard
from fnrl.experiment.analysis.sheets import Sheet, finished
from fnrl.experiment.analysis.statistics import Estimate, iqm_estimate, performance_profile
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
        return finished(self.drawing(sheet))


@dataclass(frozen=True)
class Plots:
    """`Run.plot` explains the attributes. Each kind is the method of its name."""

    board: Scoreboard
    metric: str = RETURN
    env: str | None = None
    normalize: Normalize = None
    variants: Sequence[str] | None = None

    def of(self, metric: str) -> "Plots":
        return replace(self, metric=metric)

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
        quantity = f"{self._training_quantity} (IQM)"
        table = report_tables.curves(self.board, found)
        return self._plot(figures.draw_curves, table, curves=found, quantity=quantity)

    def aggregate_curve(self) -> Plot:
        found, strata, in_steps = aggregate_curves(
            self.board, list(self.colors), self.metric, self.scale, self.env
        )
        if not found:
            raise NothingToPlot(
                f"no environment has {self.metric} for every variant; pass variants="
            )
        found = [curve._replace(stratum=_title(strata)) for curve in found]
        table = report_tables.curves(self.board, found)
        table = table if in_steps else table.rename(columns={"step": "share_of_training"})
        quantity = f"{scale_name(self.scale)}{self._quantity} (IQM)"
        how = {"curves": found, "quantity": quantity, "in_steps": in_steps}
        return self._plot(figures.draw_curves, table, **how)

    def scores(self) -> Plot:
        scores, rows = self._scores(None), dict[str, dict[int, Any]]()
        for row in self.estimates.dropna(subset="iqm").itertuples():
            if row.configuration in self.colors:
                marks = Estimate(row.iqm, row.low, row.high), scores[row.configuration][row.stratum]
                rows.setdefault(row.stratum, {})[row.configuration] = marks
        rows = {stratum: rows[stratum] for stratum in self._strata if stratum in rows}
        table = report_tables.labelled(self.board, self.estimates)
        return self._plot(figures.draw_scores, table, rows=rows, quantity=self._final(None))

    def aggregate(self) -> Plot:
        title, scores = self._common_scores()
        found = {position: iqm_estimate(strata) for position, strata in scores.items()}
        columns = ["configuration", "iqm", "low", "high"]
        table = pd.DataFrame([(position, *iqm) for position, iqm in found.items()], columns=columns)
        rows = {title: {position: (iqm, np.zeros(0)) for position, iqm in found.items()}}
        how = {"rows": rows, "quantity": f"{self._final(self.scale)} (IQM)"}
        return self._plot(figures.draw_scores, report_tables.labelled(self.board, table), **how)

    def profiles(self) -> Plot:
        title, scores = self._common_scores()
        pooled = np.concatenate([stratum for strata in scores.values() for stratum in strata])
        margin = 0.02 * (np.ptp(pooled) or 1)
        thresholds = np.linspace(pooled.min() - margin, pooled.max() + margin, _THRESHOLDS)
        bands = {
            position: performance_profile(strata, thresholds) for position, strata in scores.items()
        }
        table = report_tables.profiles(self.board, thresholds, bands)
        how = {"title": title, "thresholds": thresholds, "profiles": bands}
        return self._plot(figures.draw_profiles, table, quantity=self._final(self.scale), **how)

    def sensitivity(self) -> Plot:
        self._scores(None)
        values: dict[str, set[str]] = {}
        for position in self.shown:
            for key, value in self.board.configurations[position].point.items():
                values.setdefault(key, set()).add(setting_text(value))
        if not (keys := [key for key, texts in values.items() if len(texts) > 1]):
            raise NothingToPlot("no setting takes more than one value; train with a grid")
        how = {"board": self.board, "estimates": self.estimates, "keys": keys}
        table = report_tables.labelled(self.board, self.estimates)
        return Plot(partial(figures.draw_sensitivity, **how), table)

    def _plot(self, draw: Callable[..., Figure], table: pd.DataFrame, **data: Any) -> Plot:
        return Plot(partial(draw, board=self.board, colors=self.colors, **data), table)

    @cached_property
    def _strata(self) -> list[str]:
        return self.board.strata_within(self.env)

    @property
    def scale(self) -> Normalize:
        """Returns of several environments need one. A logged value, such as a success, does not."""
        is_return = self.metric in (RETURN, "eval_return")
        return self.normalize or ("minmax" if is_return and len(self._strata) > 1 else None)

    @property
    def _training_quantity(self) -> str:
        is_of_episodes = self.metric in (RETURN, *self.board.logged)
        return f"training {self.metric}" if is_of_episodes else self._quantity

    @property
    def _quantity(self) -> str:
        return "evaluation return" if self.metric == "eval_return" else self.metric

    def _final(self, scale: Normalize) -> str:
        return f"{scale_name(scale) or 'final '}{self.board.metric}"

    def _scores(self, scale: Normalize) -> dict[int, dict[str, np.ndarray]]:
        scores = self.board.scores(self.board.within(self.board.final, self.env), scale)
        if not (
            leading := {
                position: scores[position] for position in self.colors if position in scores
            }
        ):
            raise NothingToPlot("no member has a score yet; resume the run to its end")
        return leading

    def _common_scores(self) -> tuple[str, dict[int, list[np.ndarray]]]:
        """In the strata that all the leaders have, since an average over others would mislead."""
        scores = self._scores(self.scale)
        if not (
            strata := [s for s in self._strata if all(s in scored for scored in scores.values())]
        ):
            raise NothingToPlot("no environment has scores of every variant; pass variants=")
        return _title(strata), {i: [scored[s] for s in strata] for i, scored in scores.items()}


def _title(strata: Sequence[str]) -> str:
    return strata[0] if len(strata) == 1 else f"Over {len(strata)} environments"
