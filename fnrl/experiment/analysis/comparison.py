"""Which of two variants is better, from a run's stored scores."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fnrl.core.errors import FnrlError, unknown
from fnrl.experiment.analysis import statistics
from fnrl.experiment.analysis.scoreboard import Normalize, Scoreboard
from fnrl.experiment.analysis.statistics import Estimate
from fnrl.experiment.text import aligned, setting_text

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
        table = aligned([(name, str(estimate)) for name, estimate in rows])
        return "\n".join([title, *table, self.verdict, *self.notes])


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
    seeds = min(map(len, side_a + side_b))

    notes = [
        f"{board.configurations[position].label} is the best of {len(side)} grid points on the "
        "selection episodes, which flatters it; confirm on new seeds."
        for position, side in zip(chosen, candidates, strict=True)
        if len(side) > 1
    ]
    either = board.final["stratum"][board.final["configuration"].isin(chosen)].unique()
    if env is None and (absent := [name for name in either if name not in envs]):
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
        notes=(*notes, *board.notes(chosen), *statistics.seed_warnings(seeds)),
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
