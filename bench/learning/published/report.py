"""The tables and the picture of the rows, for `docs/results.md`."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from scipy.stats import ttest_ind

import fnrl
from bench.learning.published.rows import ROWS, Row
from bench.learning.published.seeds import saved
from bench.markdown import table
from bench.peers.protocol import ROOT
from fnrl.core.settings import changed_settings
from fnrl.experiment.analysis.task_names import Task, matched

Seed = dict[str, Any]
PICTURE = ROOT / "docs" / "images" / "learning-published.png"
CONTESTS = (
    ("tom-hopper", "mbpo-hopper"),
    ("tom-hopper", "sac-hopper"),
    ("mbpo-hopper", "sac-hopper"),
)
OURS, THEIRS = "#0072B2", "0.6"


def figure_of(row: Row, seed: Seed) -> float:
    """The final greedy return, or the training return over the last tenth of the steps."""
    if not row.by_training_return:
        return seed["score"]
    return float(np.mean([x for at, x in seed["training"].items() if int(at) > 0.9 * row.steps]))


def verdict(name: str) -> str:
    row, seeds = ROWS[name], saved(name)
    if len(seeds) < len(row.seeds):
        return f"{len(seeds)} of {len(row.seeds)} seeds have run" if seeds else "not run"
    if row.reach is None:
        return ""
    return "reached" if np.mean([figure_of(row, x) for x in seeds]) >= row.reach else "MISSED"


def returns() -> str:
    rows = []
    for name, row in ROWS.items():
        figures, (mean, deviation, *_) = [figure_of(row, x) for x in saved(name)], row.published
        ours = (
            f"{np.mean(figures):.0f} ({', '.join(f'{x:.0f}' for x in figures)})" if figures else ""
        )
        theirs = f"{mean}" + (f" ± {deviation}" if deviation else "") if row.reach else ""
        rows.append(
            (f"`{name}`", f"{row.steps:,}", ours, theirs, f"{row.reach or ''}", verdict(name))
        )
    return table(("Row", "Steps", "fnrl: mean (seeds)", "Published", "Reach", ""), rows)


def conditions() -> str:
    rows = []
    for name, row in ROWS.items():
        algo, seeds = row.algorithm(), saved(name)
        settings = ", ".join(f"{key}={x}" for key, x in changed_settings(algo).items())
        minutes = ", ".join(f"{seed['cpu_seconds'] / 60:.0f}" for seed in seeds)
        places = dict.fromkeys(map(_place, seeds))
        cells = f"`{type(algo).__name__}({settings})`", minutes, "; ".join(places)
        rows.append((f"`{name}`", *cells))
    return table(("Row", "Settings", "CPU minutes, by seed", "Run in"), rows)


def _place(seed: Seed) -> str:
    """Without the count of cores, since a seed need not use all that its machine has."""
    model, _, vectors = seed["machine"].split(";")[0].rsplit(", ", 2)
    return f"{seed['precision']} on {model}, {vectors}"


def contests() -> str:
    """Differences of the means, with Welch's 95% intervals."""

    def difference(a: list[float], b: list[float]) -> str:
        low, high = ttest_ind(a, b, equal_var=False).confidence_interval()
        return f"{np.mean(a) - np.mean(b):.0f} [{low:.0f}, {high:.0f}]"

    rows = []
    for pair in (
        pair for pair in CONTESTS if all(len(saved(x)) == len(ROWS[x].seeds) for x in pair)
    ):
        finals = ([seed["score"] for seed in saved(name)] for name in pair)
        areas = ([np.mean([*x["evaluation"].values()]) for x in saved(name)] for name in pair)
        rows.append(
            (" less ".join(f"`{x}`" for x in pair), difference(*finals), difference(*areas))
        )
    header = "Difference, with Welch's 95% interval", "Final return", "Mean of all evaluations"
    return table(header, rows) if rows else ""


def tables() -> str:
    return "\n\n".join(filter(None, (returns(), contests(), conditions())))


def draw(published: Path) -> None:
    """`published` is the directory of the tables that have other people's seeds."""
    names = [name for name in ROWS if saved(name)]
    columns = min(len(names), 3)
    size = 3.6 * columns, 2.9 * math.ceil(len(names) / columns)
    figure = Figure(figsize=size, layout="constrained")
    for number, name in enumerate(names, 1):
        row, axes = ROWS[name], figure.add_subplot(math.ceil(len(names) / columns), columns, number)
        _draw_published(axes, row, published)
        for seed in saved(name):
            curve = seed["training" if row.by_training_return else "evaluation"]
            axes.plot([*map(int, curve)], [*curve.values()], color=OURS, lw=1.3)
        axes.set(title=name, xlabel="steps", xlim=(0, 1.03 * row.steps))
        axes.set_ylabel("training return" if row.by_training_return else "greedy return")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(PICTURE, dpi=100)


def _draw_published(axes: Axes, row: Row, published: Path) -> None:
    mean, deviation, file, curve = row.published
    if file:
        rows = fnrl.load_curves(published / file).table
        [env] = matched({row.env: Task()}, rows["env"].unique().tolist(), {}, file)
        for _, seed in rows[(rows["env"] == env) & (rows["step"] <= row.steps)].groupby("seed"):
            axes.plot(seed["step"], seed["score"], color=THEIRS, lw=0.9)
    if curve:
        axes.plot([*curve], [*curve.values()], "o--", color=THEIRS, ms=4)
    axes.errorbar(row.steps, mean, deviation, fmt="o", color="black", ms=4, capsize=3, zorder=3)
