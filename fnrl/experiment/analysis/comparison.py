"""Which of two variants is better, from a run's stored scores or from any others."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fnrl.core.errors import FnrlError, unknown
from fnrl.experiment.analysis import statistics
from fnrl.experiment.analysis.normalizing import Normalize, normalized
from fnrl.experiment.analysis.scoreboard import RETURN, Scoreboard
from fnrl.experiment.analysis.statistics import Estimate
from fnrl.experiment.text import aligned, html_table, setting_text

Point = Mapping[str, Any]

SEEDS_FOR_A_VERDICT = 5


@dataclass(frozen=True, repr=False)
class Comparison:
    """Two configurations' final scores, side by side. Print it for the verdict.

    Attributes:
        a, b: each side's variant and grid point, such as `"ppo lr=0.001"`.
        envs: the environments or tasks whose scores were used.
        seeds: the fewest that either side has in any of them.
        iqm_a, iqm_b: each side's interquartile mean.
        difference: `iqm_a - iqm_b`.
        probability_of_improvement: the chance that a seed of `a` beats a seed of `b`.
        notes: how the grid points were chosen, which members diverged, and other caveats.
        metric: what the scores are of: "return", or a key of `log_info`.
    """

    a: str
    b: str
    envs: tuple[str, ...]
    seeds: int
    iqm_a: Estimate
    iqm_b: Estimate
    difference: Estimate
    probability_of_improvement: Estimate
    notes: tuple[str, ...]
    metric: str = RETURN

    @property
    def winner(self) -> str | None:
        """`a` or `b` if both the difference's and the probability's intervals favour it."""
        if self.seeds < SEEDS_FOR_A_VERDICT:
            return None
        if self.difference.low > 0 and self.probability_of_improvement.low > 0.5:
            return self.a
        if self.difference.high < 0 and self.probability_of_improvement.high < 0.5:
            return self.b
        return None

    @property
    def verdict(self) -> str:
        """The conclusion, in one sentence."""
        if self.seeds < SEEDS_FOR_A_VERDICT:
            return f"No verdict: that needs at least {SEEDS_FOR_A_VERDICT} seeds."
        if self.winner is None:
            return f"No clear difference between {self.a} and {self.b}."
        how = "is better" if self.metric == RETURN else f"has a higher {self.metric}"
        return f"{self.winner} {how} than {self.b if self.winner == self.a else self.a}."

    def __repr__(self) -> str:
        return "\n".join([self._title(), *aligned(self._rows()), self.verdict, *self.notes])

    def _repr_html_(self) -> str:
        return html_table(self._title(), (), self._rows(), [self.verdict, *self.notes])

    def _title(self) -> str:
        of = "" if self.metric == RETURN else f", by {self.metric}"
        return f"{self.a} against {self.b} on {', '.join(self.envs)}{of} (95% intervals)"

    def _rows(self) -> list[tuple[str, str]]:
        rows = [
            (f"IQM of {self.a}", self.iqm_a),
            (f"IQM of {self.b}", self.iqm_b),
            ("difference", self.difference),
            ("probability of improvement", self.probability_of_improvement),
        ]
        return [(name, str(estimate)) for name, estimate in rows]


def compare(
    board: Scoreboard,
    a: str,
    b: str,
    *,
    normalize: Normalize = None,
    env: str | None = None,
    at: Point | tuple[Point, Point] | None = None,
) -> Comparison:
    """`Run.compare`, which explains the arguments."""
    candidates, selection = _candidates(board, (a, b), at), board.within(board.selection, env)
    for side in candidates:  # points are chosen where they will be compared
        own = selection["stratum"][selection["configuration"].isin(side)]
        selection = selection[selection["stratum"].isin(own)]
    ranking = board.ranking if len(selection) == len(board.selection) else board.rank(selection)
    chosen = [next(position for position in ranking if position in side) for side in candidates]
    label_a, label_b = (board.configurations[position].label for position in chosen)
    if chosen[0] == chosen[1]:
        raise FnrlError(f"both sides are {label_a!r}; name two variants, or two points with at=")

    scores = board.scores(board.within(board.final, env), normalize)
    envs = [name for name in board.strata if all(name in scores.get(p, ()) for p in chosen)]
    if not envs:
        raise FnrlError(f"{label_a!r} and {label_b!r} have no environment with finite scores")
    side_a, side_b = ([scores[position][name] for name in envs] for position in chosen)

    notes = [
        f"{board.configurations[position].label} is the best of {len(side)} grid points on the "
        "selection episodes, which flatters it; confirm on new seeds."
        for position, side in zip(chosen, candidates, strict=True)
        if len(side) > 1
    ]
    either = board.final["stratum"][board.final["configuration"].isin(chosen)].unique()
    if env is None and (absent := [name for name in either if name not in envs]):
        notes.append(f"Left out for want of finite scores on both sides: {', '.join(absent)}.")
    notes += [*_scale_notes(normalize, envs), *board.notes(chosen)]
    return _compared((label_a, label_b), envs, side_a, side_b, notes, board.metric)


def compare_scores(
    a: Any,
    b: Any,
    *,
    names: tuple[str, str] = ("a", "b"),
    envs: Sequence[str] | None = None,
    normalize: Normalize = None,
) -> Comparison:
    """`Run.compare` for scores from anywhere.

    Args:
        a, b: `[seeds, environments]`, or `[seeds]` for one; or a dict of `[seeds]`, or a DataFrame,
            by environment. The two sides' numbers of seeds may differ.
        envs: the names of an array's columns.
        normalize: "minmax", or `{environment: (low, high)}`.
    """
    if isinstance(names, str) or len(names) != 2 or names[0] == names[1]:
        raise FnrlError(f"names must be two different names; got {names!r:.80}")
    ours, theirs = (_by_env(side, name, envs) for side, name in zip((a, b), names, strict=True))
    if ours.keys() != theirs.keys():
        raise FnrlError(
            f"both sides need the same environments; "
            f"got {list(ours)!s:.200} and {list(theirs)!s:.200}"
        )
    pooled = {env: np.concatenate([ours[env], theirs[env]]) for env in ours}
    pairs = [np.split(normalized(x, env, normalize), [len(ours[env])]) for env, x in pooled.items()]
    side_a, side_b = zip(*pairs, strict=True)
    comparison = _compared(names, list(ours), side_a, side_b, _scale_notes(normalize, list(ours)))
    for message in statistics.seed_warnings(comparison.seeds):
        warnings.warn(message, stacklevel=2)
    return comparison


def _by_env(scores: Any, side: str, envs: Sequence[str] | None) -> dict[str, np.ndarray]:
    try:
        if hasattr(scores, "columns") or isinstance(scores, Mapping):
            found = {str(env): np.asarray(scores[env], float) for env in scores}
        else:
            table = np.asarray(scores, float)
            columns = table.T if table.ndim == 2 else [table]
            own = [f"environment {i}" for i in range(len(columns))] if envs is None else envs
            found = dict(zip(own, columns, strict=True))
    except (TypeError, ValueError):
        found = {}
    if not found or not all(x.ndim == 1 and x.size for x in found.values()):
        raise FnrlError(
            f"the scores of {side} must be numbers, as [seeds, environments] with a column for "
            "each of any envs, or as a dict of lists by environment"
        )
    for env, x in found.items():
        if not np.isfinite(x).all():
            raise FnrlError(
                f"{side} has {x[~np.isfinite(x)][0]} among its scores on {env}; count a failed "
                "seed as the worst score, or for fewer seeds in one environment pass a dict"
            )
    return found


def _scale_notes(normalize: Normalize, envs: Sequence[str]) -> list[str]:
    if normalize is not None:
        return ["Scores are normalised in each environment."]
    pooled = "The IQMs pool raw scores; if the environments' scales differ, set normalize."
    return [pooled] if len(envs) > 1 else []


def _compared(
    labels: tuple[str, str],
    envs: Sequence[str],
    a: Sequence[np.ndarray],
    b: Sequence[np.ndarray],
    notes: Sequence[str],
    metric: str = RETURN,
) -> Comparison:
    seeds = min(map(len, (*a, *b)))
    return Comparison(
        *labels,
        envs=tuple(envs),
        seeds=seeds,
        iqm_a=statistics.iqm_estimate(a),
        iqm_b=statistics.iqm_estimate(b),
        difference=statistics.iqm_difference(a, b),
        probability_of_improvement=statistics.probability_of_improvement(a, b),
        notes=(*notes, *statistics.seed_warnings(seeds)),
        metric=metric,
    )


def _candidates(
    board: Scoreboard, variants: tuple[str, str], at: Point | tuple[Point, Point] | None
) -> list[set[int]]:
    """For each side, the configurations of its variant that agree with `at`."""
    for variant in variants:
        if variant not in board.variants:
            raise unknown("variant", str(variant), board.variants)
    pins = at if isinstance(at, tuple | list) else (at or {}, at or {})
    if len(pins) != 2 or not all(isinstance(pin, Mapping) for pin in pins):
        raise FnrlError(f"at is a dict of grid values, or a pair of them; got {at!r}")
    swept = {key for c in board.configurations if c.variant in variants for key in c.point}
    sides = []
    for variant, pin in zip(variants, pins, strict=True):
        side = {i: c.point for i, c in enumerate(board.configurations) if c.variant == variant}
        for key, value in pin.items():
            if key not in swept:
                raise unknown("grid key", str(key), swept)
            texts = {i: setting_text(point[key]) for i, point in side.items() if key in point}
            if not texts:  # like a grid key, a pin applies to the variants that have it
                continue
            side = {i: side[i] for i, text in texts.items() if text == setting_text(value)}
            if not side:
                tried = ", ".join(list(dict.fromkeys(texts.values()))[:20])
                raise FnrlError(f"{variant!r} has no grid point with {key}={value}; try {tried}")
        sides.append(set(side))
    return sides
