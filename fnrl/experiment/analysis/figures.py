"""The figures of a run. They use no pyplot and change no global setting of matplotlib."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from fnrl.experiment.analysis.curves import Curve, learning_curves
from fnrl.experiment.analysis.scoreboard import Scoreboard
from fnrl.experiment.analysis.statistics import Band
from fnrl.experiment.text import setting_text

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's colours, which colour-blind readers can tell apart, then a purple and a brown.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#5D3A9B", "#8C6D31")
_MAX_PANELS = 24
_MAX_JOINED_VALUES = 20
_MAX_TICKS = 8
_GREY = "#B8BEC6"
_WIDTH = 10.0  # inches


def save_learning_curves(board: Scoreboard, path: str | Path) -> None:
    """Write a PNG of each configuration's IQM training return against steps."""
    leaders = board.leaders(len(COLORS))
    save(draw_curves(board, learning_curves(board, leaders), leaders), path)


def save(figure: Figure, path: str | Path | BinaryIO) -> None:
    """Write `figure` as a PNG."""
    figure.savefig(path, format="png", dpi=130)


def draw_curves(board: Scoreboard, curves: Sequence[Curve], leaders: Sequence[int]) -> Figure:
    """One panel for each stratum: the leaders in colour with their intervals, the rest in grey."""
    from matplotlib.collections import LineCollection
    from matplotlib.ticker import EngFormatter

    colors, legend = _color_scheme(board, leaders)
    if others := len(board.configurations) - len(leaders):
        legend[f"{others} more"] = _GREY
    strata = list(dict.fromkeys(curve.stratum for curve in curves))
    figure, panels = _panels(strata or ["No training episode has ended yet"], legend)
    for stratum, axes in panels.items():
        own = [curve for curve in curves if curve.stratum == stratum]
        rest = [np.c_[c.steps, c.band.value] for c in own if c.configuration not in colors]
        axes.add_collection(LineCollection(rest, colors=_GREY, lw=0.7, alpha=_alpha(len(rest))))
        for curve in own:
            if curve.configuration in colors:
                _draw_band(axes, curve.steps, curve.band, colors[curve.configuration])
        axes.set(xlabel="steps", ylabel="training return (IQM)", xlim=(0, None))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return figure


def draw_scores(board: Scoreboard, estimates: pd.DataFrame, leaders: Sequence[int]) -> Figure:
    """The leaders' final scores: a dot for each seed, under the IQM and its interval."""
    colors, legend = _color_scheme(board, leaders)
    alone = len(board.strata) == 1  # then there is room for labels beside the rows
    figure, panels = _panels(board.strata, {} if alone else legend, 1.0 + 0.36 * len(leaders))
    scores = board.scores(board.final)
    shown = estimates[estimates["configuration"].isin(leaders) & estimates["stratum"].isin(panels)]
    for row in shown.dropna(subset="iqm").itertuples():
        axes, color = panels[row.stratum], colors[row.configuration]
        y, seeds = leaders.index(row.configuration), scores[row.configuration][row.stratum]
        spread = 0.56 * ((np.arange(len(seeds)) + 0.5) / len(seeds) - 0.5)
        axes.scatter(seeds, y + spread, s=16, color=color, alpha=_alpha(len(seeds)), linewidths=0)
        axes.hlines(y, row.low, row.high, color=color, linewidth=18, alpha=0.3)
        axes.plot(row.iqm, y, marker="|", color="black", markersize=18, markeredgewidth=2)
    for axes in panels.values():
        axes.set(xlabel="final greedy return", ylim=(len(leaders) - 0.4, -0.6))
        labels = [_literal(board.configurations[i].label, 60) for i in leaders if alone]
        axes.set_yticks(range(len(labels)), labels)
    return figure


def draw_profiles(
    board: Scoreboard, thresholds: np.ndarray, profiles: Mapping[int, Band], leaders: Sequence[int]
) -> Figure:
    """For each leader, the share of its members that score above each threshold."""
    colors, legend = _color_scheme(board, leaders)
    several = len(board.strata) > 1
    title = f"All {len(board.strata)} environments" if several else board.strata[0]
    figure, panels = _panels([title], legend)
    for position, band in profiles.items():
        _draw_band(panels[title], thresholds, band, colors[position])
    score = "min-max normalised score" if several else "final greedy return"
    panels[title].set(xlabel=score, ylabel="share of members above", ylim=(-0.02, 1.02))
    return figure


def draw_sensitivity(board: Scoreboard, estimates: pd.DataFrame, keys: Sequence[str]) -> Figure:
    """Final IQM against each swept setting: a dot for each configuration, and for each variant
    a line through the one that ranks first at each value."""
    variants = list(dict.fromkeys(c.variant for c in board.configurations if c.point))
    colors = dict(zip(variants, itertools.cycle(COLORS)))
    titles = {f"{key} on {stratum}": (key, stratum) for key in keys for stratum in board.strata}
    figure, panels = _panels(list(titles), dict(list(colors.items())[:_MAX_PANELS]), height=3.2)
    ranked = estimates.iloc[np.argsort(np.argsort(board.ranking)[estimates["configuration"]])]
    variant_of = {i: c.variant for i, c in enumerate(board.configurations)}
    for title, axes in panels.items():
        key, stratum = titles[title]
        values = {i: c.point[key] for i, c in enumerate(board.configurations) if key in c.point}
        rows = ranked[(ranked["stratum"] == stratum) & ranked["configuration"].isin(values)]
        rows = rows.assign(x=rows["configuration"].map(_place_on_x_axis(axes, values)))
        for variant, own in rows.groupby(rows["configuration"].map(variant_of)):
            color = colors[variant]
            axes.scatter(own["x"], own["iqm"], s=16, color=color, alpha=_alpha(len(own)), lw=0)
            best = own.drop_duplicates("x").sort_values("x")
            if len(best) <= _MAX_JOINED_VALUES:
                axes.plot(best["x"], best["iqm"], color=color, linewidth=1.8, marker="o")
                axes.vlines(best["x"], best["low"], best["high"], color=color, linewidth=1.4)
        axes.set(xlabel=_literal(key, 40), ylabel="final return (IQM)")
    return figure


def _place_on_x_axis(axes: Axes, values: Mapping[int, Any]) -> Mapping[int, float]:
    """Where each configuration stands: at its number if there are many, else evenly spaced."""
    numeric = all(type(value) in (int, float) and math.isfinite(value) for value in values.values())
    ordered = sorted(values.values()) if numeric else list(values.values())
    texts = list(dict.fromkeys(map(setting_text, ordered)))
    if numeric and len(texts) > _MAX_TICKS:
        axes.set_xscale("log" if 0 < 10 * ordered[0] <= ordered[-1] else "linear")
        return values
    ticks = range(0, len(texts), math.ceil(len(texts) / _MAX_TICKS))
    labels = [_literal(texts[tick], 16) for tick in ticks]
    axes.set_xticks(ticks, labels, rotation=30 if len("".join(labels)) > 24 else 0)
    places = {text: place for place, text in enumerate(texts)}
    return {position: places[setting_text(value)] for position, value in values.items()}


def _color_scheme(
    board: Scoreboard, leaders: Sequence[int]
) -> tuple[dict[int, str], dict[str, str]]:
    """The leaders' colours, by position and by label."""
    colors = dict(zip(leaders, COLORS, strict=False))
    return colors, {board.configurations[i].label: color for i, color in colors.items()}


def _alpha(marks: int) -> float:
    """Fainter as marks get more numerous, so that their density shows."""
    return max(0.1, min(0.7, 50 / (marks + 1)))


def _draw_band(axes: Axes, x: np.ndarray, band: Band, color: str) -> None:
    axes.fill_between(x, band.low, band.high, color=color, alpha=0.16, linewidth=0)
    axes.plot(x, band.value, color=color, linewidth=1.8, marker="o" if len(x) == 1 else "")


def _panels(
    titles: Sequence[str], legend: Mapping[str, str], height: float = 3.6
) -> tuple[Figure, dict[str, Axes]]:
    """A grid of at most `_MAX_PANELS` titled panels, above a legend of `{label: colour}`."""
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    shown = titles[:_MAX_PANELS]
    columns = min(3, 2 if len(shown) == 4 else len(shown))
    rows = math.ceil(len(shown) / columns)
    labels = [_literal(label, 100) for label in legend]
    legend_columns = max(1, min(4, 115 // (8 + max(map(len, labels), default=0))))
    legend_height = 0.24 * math.ceil(len(labels) / legend_columns)
    figure = Figure(figsize=(_WIDTH, rows * height + legend_height + 0.3), layout="constrained")
    panels = {}
    for number, title in enumerate(shown, start=1):
        axes = panels[title] = figure.add_subplot(rows, columns, number)
        axes.set_title(_literal(title, 96 // columns), loc="left", fontsize=11, fontweight="bold")
        axes.spines[["top", "right"]].set_visible(False)
        axes.spines[["left", "bottom"]].set_color(_GREY)
        axes.tick_params(color=_GREY, labelsize=9)
        axes.grid(color="#ECEEF1")
        axes.set_axisbelow(True)
    if len(shown) < len(titles):
        figure.suptitle(f"The first {len(shown)} of {len(titles)} panels", fontsize=10)
    if legend:
        handles = [Line2D([], [], color=color, linewidth=3) for color in legend.values()]
        box = figure.legend(
            handles,
            ["label"] * len(labels),
            loc="outside lower center",
            ncols=legend_columns,
            frameon=False,
            fontsize=9,
        )
        # Set afterwards, since a legend may skip labels that start with an underscore.
        for text, label in zip(box.get_texts(), labels, strict=True):
            text.set_text(label)
    return figure, panels


def _literal(text: str, width: int) -> str:
    """Users' text on one line, cut to fit, and with `$` kept from starting a formula."""
    text = " ".join(text.split())
    if len(text) > width:
        text = f"{text[: width // 2 - 1]}…{text[-(width // 2) :]}"
    return text.replace("$", r"\$")
