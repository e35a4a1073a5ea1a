"""Which of two variants is better, from a run's stored scores or from any others."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fnrl.core.errors import FnrlError, unknown
from fnrl.experiment.analysis import contest, statistics
from fnrl.experiment.analysis.score_tables import by_env, folded
from fnrl.experiment.analysis.scoreboard import RETURN, Scoreboard
from fnrl.experiment.analysis.statistics import FEWEST_SEEDS, Estimate, Normalize, seed_warnings
from fnrl.experiment.text import (
    aligned,
    counted,
    html_table,
    label,
    listed,
    setting_text,
    steps_text,
)

if TYPE_CHECKING:
    import pandas as pd

Point = Mapping[str, Any]
Side = Sequence[np.ndarray]  # each stratum's scores, with NaN for a member that has none
Estimates = tuple[Estimate, Estimate, Estimate, Estimate]  # those of a `Comparison`
_UNKNOWN = (Estimate(np.nan, np.nan, np.nan),) * 4


class InOneEnv(NamedTuple):
    """The raw scores at one point of `env_grid`. `values` has a text for each of its keys."""

    stratum: str
    values: dict[str, str]
    seeds: int
    estimates: Estimates


@dataclass(frozen=True, repr=False)
class Comparison:
    """Two configurations' scores, side by side. Print it for the verdict.

    Attributes:
        a, b: each side's variant and grid point, such as `"ppo lr=0.001"`.
        envs: the environments or tasks whose scores were used.
        seeds: the fewest that either side has in any of them.
        iqm_a, iqm_b: each side's interquartile mean.
        difference: `iqm_a - iqm_b`.
        probability_of_improvement: the chance that a seed of `a` beats a seed of `b`.
        notes: how the grid points were chosen, which members diverged, and other caveats.
        metric: what the scores are of: "return", or a key of `log_info`.
        obstacle: why these numbers can give no verdict, such as unequal steps; or None.
        steps: the fewest and the most at which the scores were taken, if that was before the end
            of some members' training, or if a side is a table of curves; or None.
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
    obstacle: str | None = None
    steps: tuple[int, int] | None = None
    _by_env: tuple[InOneEnv, ...] = field(default=(), compare=False)

    @property
    def winner(self) -> str | None:
        """`a` or `b` if both the difference's and the probability's intervals favour it."""
        if self.obstacle or self.seeds < FEWEST_SEEDS:
            return None
        if self.difference.low > 0 and self.probability_of_improvement.low > 0.5:
            return self.a
        if self.difference.high < 0 and self.probability_of_improvement.high < 0.5:
            return self.b
        return None

    @property
    def verdict(self) -> str:
        """The conclusion, in one sentence."""
        if self.obstacle:
            return f"No verdict: {self.obstacle}."
        if self.seeds < FEWEST_SEEDS:
            return f"No verdict: that needs at least {FEWEST_SEEDS} seeds."
        if self.winner is None:
            return f"No clear difference between {self.a} and {self.b}{self._when}."
        how = "is better" if self.metric == RETURN else f"has a higher {self.metric}"
        loser = self.b if self.winner == self.a else self.a
        return f"{self.winner} {how} than {loser}{self._when}."

    @property
    def _when(self) -> str:
        return f" at {steps_text(self.steps)} steps" if self.steps else ""

    def __repr__(self) -> str:
        tables = [*aligned(self._rows()), *(aligned(self._env_rows()) if self._by_env else ())]
        return "\n".join([self._title(), *tables, self.verdict, *self.notes])

    def _repr_html_(self) -> str:
        whole = html_table(self._title(), (), self._rows(), [self.verdict, *self.notes])
        if not self._by_env:
            return whole
        header, *rows = self._env_rows()
        return whole + html_table("In each environment", header, rows)

    def _env_rows(self) -> list[tuple[str, ...]]:
        """With a header."""
        header = "env", *self._by_env[0].values, self.a, self.b, "difference"
        rows = ((x.stratum, *x.values.values(), *map(str, x.estimates[:3])) for x in self._by_env)
        return [header, *rows]

    def _title(self) -> str:
        of = "" if self.metric == RETURN else f", by {self.metric}"
        envs = f"{len(self.envs)} environments" if self._by_env else ", ".join(self.envs)
        return f"{self.a} against {self.b} on {envs}{self._when}{of} (95% intervals)"

    def _rows(self) -> list[tuple[str, str]]:
        return [
            (f"IQM of {self.a}", str(self.iqm_a)),
            (f"IQM of {self.b}", str(self.iqm_b)),
            ("difference", str(self.difference)),
            ("probability of improvement", str(self.probability_of_improvement)),
        ]


def compare(
    board: Scoreboard,
    a: str,
    b: str,
    *,
    normalize: Normalize = None,
    env: str | None = None,
    at: Point | tuple[Point, Point] | None = None,
    is_early: bool = False,
) -> Comparison:
    """`Run.compare` explains the arguments. A board that `is_early` has no selection episodes."""
    board, at = _in_pinned_envs(board, at)
    candidates = _candidates(board, (a, b), at)
    board, obstacle, steps = _levelled(board, _entrants(board, candidates, env))
    chosen = _chosen(board, candidates, env)
    labels = board.configurations[chosen[0]].label, board.configurations[chosen[1]].label
    if chosen[0] == chosen[1]:
        raise FnrlError(f"both sides are {labels[0]!r}; name two variants, or two points with at=")

    raw = board.within(board.final, env)
    if normalize is None and board.metric == RETURN and _spans_env_grid(board, raw, chosen):
        normalize = "minmax"
    table = raw.assign(score=board.scaled(raw, normalize))
    rows = [table[table["configuration"] == position] for position in chosen]
    shared = [name for name in board.strata if all(name in set(side["stratum"]) for side in rows)]
    if not shared:
        raise FnrlError(
            f"{labels[0]!r} and {labels[1]!r} have no environment in which both have scores"
            + ("; resume the run" if board.unscored(board.members).any() else "")
        )
    scored = {name for side in rows for name in side["stratum"][~side["failed"]]}
    finite = set(table.dropna(subset="score")["stratum"])
    envs = [name for name in shared if name in finite and scored] or shared
    both = _sides(table, chosen, envs)

    notes = [
        f"{name} is the best of {len(side)} grid points on "
        f"{'these' if steps or is_early else 'the selection'} episodes, which flatters it; "
        "confirm on new seeds."
        for name, side in zip(labels, candidates, strict=True)
        if len(side) > 1
    ]
    either = board.final["stratum"][board.final["configuration"].isin(chosen)].unique()
    if env is None and (absent := [name for name in either if name not in envs]):
        notes.append(f"Left out for want of finite scores on both sides: {', '.join(absent)}.")
    if steps:
        notes.append("Steps differ, so these are the last evaluations that all members reached.")
    notes += [*_scale_notes(normalize, envs), *board.notes(chosen)]
    if not scored.intersection(envs):
        estimates, obstacle = _UNKNOWN, "no member of either side has a score"
    else:
        estimates = _estimates(board, table, chosen, envs)
    seeds = min(len(scores) for side in both for scores in side)
    notes += seed_warnings(seeds)
    result = Comparison(*labels, tuple(envs), seeds, *estimates, tuple(notes), board.metric)
    result = replace(result, obstacle=obstacle, steps=steps)
    if _spans_env_grid(board, raw, chosen) and scored.intersection(envs):
        result = replace(result, _by_env=tuple(_in_one(board, raw, chosen, x) for x in envs))
    missing = sum(int(np.isnan(scores).sum()) for side in both for scores in side)
    if board.metric == RETURN or not missing or result.obstacle or result.winner:
        return result
    doubt = f"{counted(missing, 'member')} without a {board.metric} could lie at either extreme"
    return replace(result, obstacle=doubt)


def _sides(table: "pd.DataFrame", chosen: Sequence[int], strata: Sequence[str]) -> list[Side]:
    rows = [table[table["configuration"] == position] for position in chosen]
    return [
        [side["score"].mask(side["failed"])[side["stratum"] == name].to_numpy() for name in strata]
        for side in rows
    ]


def _estimates(
    board: Scoreboard, table: "pd.DataFrame", chosen: Sequence[int], strata: list[str]
) -> Estimates:
    a, b = _sides(table, chosen, strata)
    scores = table.groupby("stratum")["score"]
    low, high = scores.min()[strata].tolist(), scores.max()[strata].tolist()
    return _of_returns(a, b, low) if board.metric == RETURN else _of_values(a, b, low, high)


def _spans_env_grid(board: Scoreboard, table: "pd.DataFrame", chosen: Sequence[int]) -> bool:
    """Whether both sides have scores in several environments, and `env_grid` made any of them."""
    a, b = (set(board.members["env"][table["member"][table["configuration"] == i]]) for i in chosen)
    return len(a & b) > 1 and not (a & b).isdisjoint(board.env_axes.points)


def _in_one(board: Scoreboard, raw: "pd.DataFrame", chosen: list[int], stratum: str) -> InOneEnv:
    axes, seeds = board.env_axes, min(len(x) for (x,) in _sides(raw, chosen, [stratum]))
    values = dict(zip(axes.keys, axes.texts(board.env_of(stratum)), strict=True))
    return InOneEnv(stratum, values, seeds, _estimates(board, raw, chosen, [stratum]))


def _in_pinned_envs(board: Scoreboard, at: Any) -> tuple[Scoreboard, Any]:
    """The environments that have `at`'s values of `env_grid`, and what is left of `at`."""
    pins, keys = at if isinstance(at, tuple | list) else (at, at), board.env_axes.keys
    if len(pins) != 2 or not all(isinstance(pin, Mapping) for pin in pins):
        return board, at
    ours, theirs = ({key: x for key, x in pin.items() if key in keys} for pin in pins)
    if ours != theirs:
        raise FnrlError(
            f"{', '.join(ours | theirs)} is part of the task, so both sides need the same in at; "
            "run.plot('sensitivity') draws the score against it"
        )
    if not ours:
        return board, at
    envs = board.env_axes.at(ours)
    if not envs:
        raise FnrlError(
            f"no environment has {label('', ours).strip()}; the run has "
            f"{listed(list(board.env_axes.points), 20)}"
        )
    rest = [{key: x for key, x in pin.items() if key not in keys} for pin in pins]
    return board.only_in(envs), rest


def _entrants(board: Scoreboard, candidates: Sequence[set[int]], env: str | None) -> "pd.DataFrame":
    """The members of every grid point that may be chosen, in the environments of both sides."""
    members = board.members
    if env is not None:
        named = members["env"][board.within(board.final, env)["member"]]
        members = members[members["env"].isin([*board.env_axes.named(env), *named])]
    ours, theirs = (members["configuration"].isin(side) for side in candidates)
    shared = set(members["env"][ours]) & set(members["env"][theirs])
    return members[(ours | theirs) & members["env"].isin(shared)]


def _levelled(
    board: Scoreboard, members: "pd.DataFrame"
) -> tuple[Scoreboard, str | None, tuple[int, int] | None]:
    """The scores to compare those members by, and the `obstacle` and `steps` of a `Comparison`."""
    if waiting := int(board.unscored(members).sum()):
        return board, f"{counted(waiting, 'member')} without a score yet; resume the run", None
    if not (cause := contest.unequal_steps(members)):
        return board, contest.unequal_treatment(members), None
    if (steps := contest.shared_steps(members, board.read_evaluations())) is None:
        remedy = "give all the same steps in whole iterations, or evaluate them with eval_every"
        return board, f"{cause}; {remedy}", None
    earlier = board.at(steps)
    if obstacle := contest.unequal_treatment(earlier.members.loc[members.index]):
        return board, f"{cause}, and {obstacle}", None
    return earlier, None, (int(steps.min()), int(steps.max()))


def _chosen(board: Scoreboard, candidates: Sequence[set[int]], env: str | None) -> list[int]:
    """Each side's best point, in the strata where they will be compared."""
    selection = board.within(board.selection, env)
    for side in candidates:
        strata = selection["stratum"][selection["configuration"].isin(side)]
        selection = selection[selection["stratum"].isin(strata)]
    ranking = board.ranking if len(selection) == len(board.selection) else board.rank(selection)
    return [next(position for position in ranking if position in side) for side in candidates]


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
            by environment; or a DataFrame with the columns `env` and `score`. A column of seeds
            or a saved index is no environment. The two sides' numbers of seeds may differ.
        envs: the names of an array's columns, or the ones to use of a dict or a DataFrame.
        normalize: "minmax", or `{environment: (low, high)}`.
    """
    if isinstance(names, str) or len(names) != 2 or names[0] == names[1]:
        raise FnrlError(f"names must be two different names; got {names!r:.80}")
    ours, theirs = (by_env(side, name, envs) for side, name in zip((a, b), names, strict=True))
    spellings = {folded(env): env for env in ours}
    theirs = {spellings.get(folded(env), env): scores for env, scores in theirs.items()}
    if ours.keys() != theirs.keys():
        raise FnrlError(
            f"both sides need the same environments; "
            f"got {list(ours)!s:.200} and {list(theirs)!s:.200}"
        )
    pairs = []
    for env, scores in ours.items():
        pooled = statistics.normalized(np.concatenate([scores, theirs[env]]), env, normalize)
        pairs.append(np.split(pooled, [len(scores)]))
    side_a, side_b = zip(*pairs, strict=True)
    seeds = min(map(len, side_a + side_b))
    for message in seed_warnings(seeds):
        warnings.warn(message, stacklevel=2)
    notes = (*_scale_notes(normalize, list(ours)), *seed_warnings(seeds))
    return Comparison(*names, tuple(ours), seeds, *_of_returns(side_a, side_b), notes)


def _scale_notes(normalize: Normalize, envs: Sequence[str]) -> list[str]:
    if normalize is not None:
        return ["Scores are normalised in each environment."]
    pooled = "The IQMs pool raw scores; if the environments' scales differ, set normalize."
    return [pooled] if len(envs) > 1 else []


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


def _of_returns(a: Side, b: Side, worst: Sequence[float] = ()) -> Estimates:
    """A missing score loses to every other. In an IQM it counts as its stratum's `worst`."""
    ours, theirs = (_filled(side, worst) if worst else side for side in (a, b))
    return (
        statistics.iqm_estimate(ours),
        statistics.iqm_estimate(theirs),
        statistics.iqm_difference(ours, theirs),
        statistics.probability_of_improvement(_beyond(a, -1), _beyond(b, -1)),
    )


def _of_values(a: Side, b: Side, low: Sequence[float], high: Sequence[float]) -> Estimates:
    """For a metric that may be better high or low.

    A value is of the members that have one. Its interval holds wherever the others would lie,
    from their stratum's `low` to its `high`.
    """
    if not any(np.isnan(x).any() for x in (*a, *b)):
        return _of_returns(a, b)
    known = [[x[~np.isnan(x)] for x in side] for side in (a, b)]
    if not all(x.size for side in known for x in side):
        return _UNKNOWN
    least, most = (
        (
            statistics.iqm_estimate(_filled(a, ours)),
            statistics.iqm_estimate(_filled(b, ours)),
            statistics.iqm_difference(_filled(a, ours), _filled(b, theirs)),
            statistics.probability_of_improvement(_beyond(a, sign), _beyond(b, -sign)),
        )
        for ours, theirs, sign in ((low, high, -1), (high, low, 1))
    )
    rows = zip(_of_returns(known[0], known[1]), least, most, strict=True)
    iqm_a, iqm_b, difference, chance = (Estimate(x.value, y.low, z.high) for x, y, z in rows)
    return iqm_a, iqm_b, difference, chance


def _filled(side: Side, values: Sequence[float]) -> Side:
    return [np.nan_to_num(x, nan=value) for x, value in zip(side, values, strict=True)]


def _beyond(side: Side, sign: int) -> Side:
    """For a statistic of ranks: missing scores lie below all others, or above."""
    return _filled(side, [sign * np.finfo(float).max] * len(side))
