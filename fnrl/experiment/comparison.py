"""Answers from a run's stored scores: which variant is better, and which member is best."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fnrl.core.errors import FnrlError, unknown
from fnrl.experiment import statistics
from fnrl.experiment.labels import setting_text
from fnrl.experiment.scoreboard import Normalize, Scoreboard
from fnrl.experiment.statistics import Estimate

if TYPE_CHECKING:
    import pandas as pd

    from fnrl.experiment.run import Run

Point = Mapping[str, Any]

SEEDS_FOR_A_VERDICT = 5
_SUMMARY_CONFIGURATIONS = 12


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
        return f"{self.winner} is better than {self.b if self.winner == self.a else self.a}."

    def __repr__(self) -> str:
        rows = [
            (f"IQM of {self.a}", self.iqm_a),
            (f"IQM of {self.b}", self.iqm_b),
            ("difference", self.difference),
            ("probability of improvement", self.probability_of_improvement),
        ]
        title = f"{self.a} against {self.b} on {', '.join(self.envs)} (95% intervals)"
        table = _aligned([(name, str(estimate)) for name, estimate in rows])
        return "\n".join([title, *table, self.verdict, *self.notes])


def compare(
    run: Run,
    a: str,
    b: str,
    *,
    normalize: Normalize = None,
    env: str | None = None,
    at: Point | tuple[Point, Point] | None = None,
) -> Comparison:
    """`Run.compare`, which explains the arguments."""
    comparison = compare_on(Scoreboard(run), a, b, normalize=normalize, env=env, at=at)
    for message in statistics.seed_warnings(comparison.seeds):
        warnings.warn(message, stacklevel=3)  # the caller of Run.compare
    return comparison


def compare_on(
    board: Scoreboard,
    a: str,
    b: str,
    *,
    normalize: Normalize = None,
    env: str | None = None,
    at: Point | tuple[Point, Point] | None = None,
) -> Comparison:
    """`compare`, for a scoreboard that is already built."""
    candidates = _candidates(board, (a, b), at)
    ranking = board.ranking if env is None else board.rank(_within(board, board.selection, env))
    chosen = [next(position for position in ranking if position in side) for side in candidates]
    label_a, label_b = (board.configurations[position].label for position in chosen)
    if chosen[0] == chosen[1]:
        raise FnrlError(f"both sides are {label_a!r}; name two variants, or two points with at=")

    scores = board.scores(_within(board, board.final, env), normalize)
    envs = [name for name in board.strata if all(name in scores.get(p, ()) for p in chosen)]
    if not envs:
        raise FnrlError(f"{label_a!r} and {label_b!r} have no environment with finite scores")
    side_a, side_b = ([scores[position][name] for name in envs] for position in chosen)
    seeds = min(map(len, side_a + side_b))

    notes = [
        f"{board.configurations[position].label} is the best of {len(side)} grid points on the "
        "selection episodes, which flatters it; confirm on new seeds."
        for position, side in zip(chosen, candidates, strict=True)
        if len(side) > 1
    ]
    if env is None and (absent := [name for name in board.strata if name not in envs]):
        notes.append(f"Left out for want of finite scores on both sides: {', '.join(absent)}.")
    if normalize is not None:
        notes.append("Scores are normalised in each environment.")
    elif len(envs) > 1:
        notes.append("The IQMs pool raw scores; if the environments' scales differ, set normalize.")
    return Comparison(
        a=label_a,
        b=label_b,
        envs=tuple(envs),
        seeds=seeds,
        iqm_a=statistics.iqm_estimate(side_a),
        iqm_b=statistics.iqm_estimate(side_b),
        difference=statistics.iqm_difference(side_a, side_b),
        probability_of_improvement=statistics.probability_of_improvement(side_a, side_b),
        notes=(*notes, *board.member_notes(chosen), *statistics.seed_warnings(seeds)),
    )


def select_best(run: Run, env: str | None = None) -> tuple[int, float]:
    """The index of the best member on the selection episodes, and its score on the final ones.

    A diverged member is chosen only if there is no other. A multi-task member is judged by its
    mean over tasks, unless `env` names a task.
    """
    board = Scoreboard(run)
    envs = board.members["env"].unique()
    if env is None and len(envs) > 1:
        raise FnrlError(f"scores of different environments do not compare; pass env={envs[0]!r}")
    selection = _within(board, board.selection, env)
    if selection.empty:
        raise FnrlError("no member has a score yet; resume the run to its end")
    merit = selection.assign(
        healthy=selection["status"] != "diverged",
        finite=selection["score"] == selection["stored"],
    )
    merit = merit.groupby("member")[["healthy", "finite", "score"]].mean()
    best = merit.sort_values(list(merit), ascending=False).index[0]
    final = _within(board, board.final, env)
    return int(best), float(final["stored"][final["member"] == best].mean(skipna=False))


def summary(run: Run) -> str:
    """Plain text: the IQM of final scores for each configuration and environment."""
    board = Scoreboard(run)
    everything = range(len(board.configurations))
    shown = board.leaders(_SUMMARY_CONFIGURATIONS)
    estimates = board.estimates(shown)
    lines = []
    for stratum in board.strata:
        rows = [
            (
                board.configurations[row.configuration].label,
                str(Estimate(row.iqm, row.low, row.high)),
                f"{row.seeds} seed{'s' * (row.seeds > 1)}"
                + (f", {row.diverged} diverged" if row.diverged else ""),
            )
            for row in estimates[estimates["stratum"] == stratum].itertuples()
        ]
        lines += [f"{stratum}: final greedy return, IQM [95% interval]", *_aligned(rows)]
    if len(shown) < len(everything):
        lines.append(
            f"These are the leading {len(shown)} of {len(everything)} configurations, "
            "chosen on the selection episodes. The report has them all."
        )
    lines += board.member_notes(everything)
    if len(estimates):
        lines += statistics.seed_warnings(estimates["seeds"].min())
    return "\n".join(lines)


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


def _within(board: Scoreboard, table: pd.DataFrame, env: str | None) -> pd.DataFrame:
    """The rows of one environment or task, or all of them for None."""
    if env is None:
        return table
    names = [*board.strata, *board.members["env"].unique()]
    if env not in names:
        raise unknown("environment", str(env), names)
    return table[(table["stratum"] == env) | (table["member"].map(board.members["env"]) == env)]


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
