"""A run's report: one self-contained page, with its figures as PNG and its data as CSV."""

from __future__ import annotations

import base64
import contextlib
import io
import itertools
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fnrl.core.errors import FnrlError
from fnrl.experiment.analysis import figures, report_tables
from fnrl.experiment.analysis.comparison import SEEDS_FOR_A_VERDICT, Comparison, compare
from fnrl.experiment.analysis.curves import learning_curves
from fnrl.experiment.analysis.scoreboard import Normalize, Scoreboard
from fnrl.experiment.analysis.statistics import Band, Estimate, performance_profile, seed_warnings
from fnrl.experiment.text import setting_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ROWS_ON_THE_PAGE = 30
_VARIANTS_COMPARED = 5
_VALUES_LISTED = 8
_THRESHOLDS = 81


def write_report(
    board: Scoreboard, directory: Path, title: str, versions: Mapping[str, str]
) -> Path:
    """Write `index.html`, PNG and CSV files, and return the page's path."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for name, content in _render(board, title, versions).items():
            (directory / name).write_bytes(content)
    except OSError as error:
        raise FnrlError(
            f"cannot write the report in {directory}: {error.strerror}; choose another directory"
        ) from error
    return directory / "index.html"


def _render(board: Scoreboard, title: str, versions: Mapping[str, str]) -> dict[str, bytes]:
    """The report's files. Their names are fixed, so no user's text reaches a path."""
    everything = range(len(board.configurations))
    leaders = board.leaders(len(figures.COLORS))
    normalize: Normalize = "minmax" if len(board.strata) > 1 else None
    curves = learning_curves(board, leaders)
    estimates = board.estimates(everything)
    comparisons = _comparisons(board, normalize)

    drawn = {"learning_curves": figures.draw_curves(board, curves, leaders)}
    tables = {
        "summary": report_tables.labelled(board, estimates),
        "scores": report_tables.scores(board),
        "members": report_tables.members(board),
        "learning_curves": report_tables.curves(board, curves),
    }
    if comparisons:
        tables["comparisons"] = report_tables.comparisons(comparisons)
    if scores := board.scores(board.final, normalize):
        thresholds, profiles = _profiles({i: scores[i] for i in leaders if i in scores})
        tables["performance_profiles"] = report_tables.profiles(board, thresholds, profiles)
        drawn["final_scores"] = figures.draw_scores(board, estimates, leaders)
        drawn["performance_profiles"] = figures.draw_profiles(board, thresholds, profiles, leaders)
        if keys := _swept_keys(board):
            drawn["sensitivity"] = figures.draw_sensitivity(board, estimates, keys)

    images = {name: _png(figure) for name, figure in drawn.items()}
    files = {f"{name}.png": image for name, image in images.items()}
    files |= {f"{name}.csv": report_tables.to_csv(table) for name, table in tables.items()}

    listed = board.leaders(_ROWS_ON_THE_PAGE)
    ranked = estimates[estimates["configuration"].isin(listed)].sort_values("iqm", ascending=False)
    page = _page(
        title=title,
        board=board,
        envs=list(board.members["env"].unique()),
        seeds=board.members["seed"].nunique(),
        steps=board.members["steps"].max(),
        notes=board.notes(everything, named=3)
        + (seed_warnings(estimates["seeds"].min()) if len(estimates) else []),
        images={name: base64.b64encode(image).decode() for name, image in images.items()},
        colors=dict(zip(leaders, figures.COLORS, strict=False)),
        estimates=list(ranked.itertuples()),
        listed=len(listed),
        comparisons=comparisons,
        seeds_for_a_verdict=SEEDS_FOR_A_VERDICT,
        failed=list(board.members[board.members["status"] == "diverged"].itertuples()),
        max_rows=_ROWS_ON_THE_PAGE,
        settings=_settings(board),
        versions=versions,
        files=sorted(files),
        Estimate=Estimate,
    )
    return files | {"index.html": page.encode()}


def _comparisons(board: Scoreboard, normalize: Normalize) -> list[Comparison]:
    """Every pair among the leading variants, the better ranked one first."""
    variants = dict.fromkeys(board.configurations[i].variant for i in board.ranking)
    comparisons = []
    for a, b in itertools.combinations(list(variants)[:_VARIANTS_COMPARED], 2):
        with contextlib.suppress(FnrlError):  # one side has no scores yet; the notes say so
            comparisons.append(compare(board, a, b, normalize=normalize))
    return comparisons


def _profiles(
    scores: Mapping[int, Mapping[str, np.ndarray]],
) -> tuple[np.ndarray, dict[int, Band]]:
    strata = {position: list(own.values()) for position, own in scores.items()}
    pooled = np.concatenate([stratum for own in strata.values() for stratum in own])
    margin = 0.02 * (np.ptp(pooled) or 1)
    thresholds = np.linspace(pooled.min() - margin, pooled.max() + margin, _THRESHOLDS)
    return thresholds, {i: performance_profile(own, thresholds) for i, own in strata.items()}


def _swept_keys(board: Scoreboard) -> list[str]:
    """The grid keys that take more than one value."""
    values: dict[str, set[str]] = {}
    for configuration in board.configurations:
        for key, value in configuration.point.items():
            values.setdefault(key, set()).add(setting_text(value))
    return [key for key, texts in values.items() if len(texts) > 1]


def _settings(board: Scoreboard) -> dict[str, dict[str, str]]:
    """`{setting: {variant: the values that its members have}}`."""
    values: dict[str, dict[str, dict[str, None]]] = {}
    for variant, settings in zip(board.members["variant"], board.settings, strict=True):
        for key, value in settings.items():
            values.setdefault(key, {}).setdefault(variant, {})[setting_text(value)] = None
    return {
        key: {variant: _shortened(list(texts)) for variant, texts in values[key].items()}
        for key in sorted(values)
    }


def _shortened(texts: Sequence[str]) -> str:
    more = len(texts) - _VALUES_LISTED
    return ", ".join(texts[:_VALUES_LISTED]) + (f" and {more} more" if more > 0 else "")


def _png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figures.save(figure, buffer)
    return buffer.getvalue()


def _page(**context: Any) -> str:
    import jinja2

    source = resources.files("fnrl.experiment.analysis").joinpath("report.html").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    return environment.from_string(source).render(context).lstrip()
