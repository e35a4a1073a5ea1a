"""Tables of other people's curves beside a run: one scoreboard, at steps that all have."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fnrl.core.errors import FnrlError, unknown
from fnrl.experiment.analysis.comparison import Comparison, compare
from fnrl.experiment.analysis.contest import TOLERANCE, are_even
from fnrl.experiment.analysis.curve_tables import Curves
from fnrl.experiment.analysis.score_tables import folded
from fnrl.experiment.analysis.scoreboard import EVAL_RETURN, Scoreboard
from fnrl.experiment.analysis.statistics import Normalize
from fnrl.experiment.analysis.task_names import Task, matched, none_in_common, version_of
from fnrl.experiment.text import listed, steps_text

if TYPE_CHECKING:
    from fnrl.experiment.analysis.plots import Plots

# A table says nothing of these, so none of them makes a contest unequal.
_CONDITIONS = {"preset": "own", "inherited": 0, "scheduled": False, "greedy": True}
_CONDITIONS |= dict.fromkeys(("horizon", "setup", "repeat"), np.nan)


@dataclass(frozen=True)
class Beside:
    """A run's members and the tables' seeds.

    Attributes:
        theirs: the variants that the tables brought.
        notes: how the tasks differ.
        other_versions: by variant and environment, the names of a task that has two versions.
    """

    board: Scoreboard
    theirs: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    other_versions: dict[tuple[str, str], str] = field(default_factory=dict)

    @staticmethod
    def of(board: Scoreboard, tasks: Mapping[str, Task], tables: Sequence[Curves]) -> "Beside":
        joint = Beside(board)
        ends = board.members.groupby("env")["budget"].max()
        for curves in tables:
            joint = joint._including(curves, tasks, ends)
        return joint

    @staticmethod
    def of_tables(first: Curves, second: Curves) -> "Beside":
        """The first stands in for a run."""
        tasks = {env: Task() for env in first.table["env"].unique()}
        return Beside.of(_board_of(first.table, 0, {}), tasks, [second])

    def _including(self, curves: Curves, tasks: Mapping[str, Task], ends: pd.Series) -> "Beside":
        source, same = curves.source, [*map(folded, curves._same_env)]
        taken, notes = [*map(folded, self.board.variants)], list(self.notes)
        doubts, labels, parts = dict(self.other_versions), {}, []
        for variant, rows in curves.table.groupby("variant", sort=False):
            envs = matched(tasks, rows["env"].unique().tolist(), curves._same_env, source)
            marks = [source] * (folded(variant) in taken)
            if folded(name := _marked(variant, marks)) in taken:
                raise FnrlError(f"two tables named {source} have {variant}; give each table once")
            for env, place in envs.items():
                task = tasks[place]
                ours, theirs = version_of(task.id or place), version_of(env)
                both = f"{task.id or place} here, and {env} in {source}"
                if ours != theirs:
                    verb = "differ" if ours and theirs else "may differ"
                    notes.append(f"The tasks' versions {verb}: {both}.")
                    marks.append(theirs)
                    if ours and theirs and folded(env) not in same:
                        doubts[name, place] = both
                if task.kwargs:
                    notes.append(f"{place} has env_kwargs here: {', '.join(task.kwargs)}.")
            labels[name] = _marked(variant, marks)
            parts.append(rows.assign(variant=name, env=rows["env"].map(envs)).dropna())
        if (rows := pd.concat(parts)).empty:
            raise none_in_common(tasks, curves.table["env"].unique().tolist(), source)
        board = _board_of(_until(rows, ends), len(self.board.members), labels)
        variants, notes = [*self.theirs, *board.variants], notes + _short_seeds(rows, ends)
        return Beside(self.board.joined(board), variants, list(dict.fromkeys(notes)), doubts)

    def compare(
        self, a: str, b: str | None = None, *, step: int | None = None, **how: Any
    ) -> Comparison:
        """As `Run.compare`. `b` is by default the tables' only variant."""
        if b is None and len(self.theirs) > 1:
            raise FnrlError(f"the table has {listed(self.theirs, 8):.300}; choose one by where=")
        b = b or self.theirs[0]
        board, steps = self._levelled([a, b], how.get("env"), step)
        both = board.members.index[board.members["variant"].isin([a, b])]
        ours = board.members.index[~board.members["variant"].isin(self.theirs)]
        is_early = (board.members["budget"] < self.board.members["budget"])[ours].any()
        found = compare(board.only(both), a, b, is_early=is_early, **how)
        doubts = [
            x
            for (name, env), x in self.other_versions.items()
            if name in (a, b) and env in found.envs
        ]
        obstacle = doubts and (
            f"the tasks' versions differ ({listed(doubts, 2, '; ')}); if they are the same task, "
            "say so by --same-env THEIRS=OURS or same_env="
        )
        notes = [note for note in self.notes if not (doubts and "versions differ" in note)]
        return replace(
            found,
            steps=(min(steps), max(steps)),
            notes=(*notes, *found.notes),
            obstacle=found.obstacle or obstacle or None,
        )

    def plots(
        self, kind: str, env: str | None, normalize: Normalize, variants: Sequence[str] | None
    ) -> "Plots":
        from fnrl.experiment.analysis.plots import CURVE_KINDS, Plots

        if kind in CURVE_KINDS:
            return Plots(self.board, EVAL_RETURN, env, normalize, variants)
        if kind == "sensitivity":
            raise FnrlError("a table of curves has no settings to draw against; leave it out")
        names = [variants] if isinstance(variants, str) else variants or self.board.variants
        board, _ = self._levelled(names, env)
        members = board.members[board.members["variant"].isin(names)]
        steps = members["budget"][members["env"].isin(board.strata_within(env))]
        when = f" at {steps_text(steps.astype(int))} steps"
        return Plots(board, env=env, normalize=normalize, variants=variants, when=when)

    def _levelled(
        self, variants: Collection[str], env: str | None, step: int | None = None
    ) -> tuple[Scoreboard, list[int]]:
        """Those variants at `step`, or else the last that all have in each shared environment."""
        board = self.board
        for name in (name for name in variants if name not in board.variants):
            raise unknown("variant", str(name), board.variants)
        members = board.members[board.members["variant"].isin(variants)]
        members = members[members["env"].isin(board.strata_within(env))]
        rows, found = board.read_evaluations(), []
        for name, entrants in members.groupby("env", sort=False):
            if entrants["variant"].nunique() > 1 or len(variants) == 1:
                found.append(_shared_steps(str(name), entrants, rows, step))
        if not found:
            raise FnrlError(f"{listed(list(variants), 4)} have no environment in common")
        steps = pd.concat(found)
        return board.at(steps), steps.tolist()


def _marked(name: str, marks: Sequence[str]) -> str:
    """Such as `sac (v4)`."""
    return f"{name} ({', '.join(dict.fromkeys(filter(None, marks)))})" if any(marks) else name


def _shared_steps(
    env: str, members: pd.DataFrame, rows: pd.DataFrame, step: int | None
) -> pd.Series:
    """By member, its evaluation's step that is nearest to the last step that all are near.

    A member that had diverged by then has none, and gets that step.
    """
    rows = rows[rows["member"].isin(members.index) & (rows["step"] > 1)]
    lost = members.index[members["status"] == "diverged"]
    had = {member: np.sort(x.to_numpy()) for member, x in rows.groupby("member")["step"]}
    living = [had.get(member, np.zeros(0)) for member in members.index.difference(lost)]
    last = members["budget"].min()
    tried = min(living, key=lambda x: x.max(initial=0), default=np.array([last]))
    found: list[pd.Series] = []
    for anchor in [step] if step else tried[tried <= TOLERANCE * last][::-1]:
        if found and not are_even(np.append(found[0], anchor)):
            break
        steps = pd.Series({m: x[np.abs(x - anchor).argmin()] for m, x in had.items()}, dtype=float)
        steps = steps.reindex(members.index)
        is_near = (steps[lost] - anchor).abs() <= (TOLERANCE - 1) * anchor
        steps[lost] = steps[lost].where(is_near, anchor)
        if steps.notna().all() and are_even(np.append(steps, anchor)):
            found.append(steps.astype(int))
    if found:  # of those at about one step, the first whose spread is least, to a percent
        return min(found, key=lambda steps: round(100 * steps.max() / steps.min()))
    had_by = rows.groupby(rows["member"].map(members["label"]))["step"].unique()
    described = [
        f"{name} has {listed([f'{x:,}' for x in sorted(had_by.get(name, ()))], 6, '; ') or 'none'}"
        for name in members["label"].unique()
    ]
    raise FnrlError(
        f"on {env}, the seeds have no step in common{f' near {step:,}' if step else ''}, within "
        f"5% ({listed(described, 4, '. ')}); train or resume to a shared step, or set eval_every"
    )


def _short_seeds(rows: pd.DataFrame, ends: pd.Series) -> list[str]:
    """A sentence on each seed that ends before its variant's others, and before our end."""
    lasts = rows.groupby(["variant", "env", "seed"], sort=False)["step"].max()
    longest = lasts.groupby(["variant", "env"]).max()
    found = [
        f"{variant}'s seed {seed} on {env} at {last:,}"
        for (variant, env, seed), last in lasts.items()
        if TOLERANCE * last < min(longest[variant, env], ends[env])
    ]
    said = f"Later steps are left out, since these seeds end early: {listed(found, 4, '; ')}."
    return [said] if found else []


def _until(rows: pd.DataFrame, ends: pd.Series) -> pd.DataFrame:
    """Each curve until it has about reached our end, or that of its variant's shortest seed."""
    sides, seeds = [rows["variant"], rows["env"]], [rows["variant"], rows["env"], rows["seed"]]
    shortest = rows["step"].groupby(seeds).transform("max").groupby(sides).transform("min")
    end = np.minimum(0.999 * rows["env"].map(ends), shortest)
    return rows[
        rows["step"] <= rows["step"].where(rows["step"] >= end).groupby(seeds).transform("min")
    ]


def _board_of(rows: pd.DataFrame, first: int, labels: Mapping[str, str]) -> Scoreboard:
    """Each seed in each environment is a member. Their numbers start at `first`."""
    numbers = rows.groupby(["variant", "env", "seed"], sort=False).ngroup()
    rows = rows.assign(member=first + numbers, status="finished", task=None)
    final = rows.sort_values(["member", "step"]).drop_duplicates("member", keep="last")
    members = final[["member", "variant", "env", "seed", "status"]].assign(
        steps=final["step"], offered=final["step"], **_CONDITIONS
    )
    nothing: list[dict[str, Any]] = [{}] * len(members)
    return Scoreboard(
        members.assign(point=nothing, settings=nothing),
        final,
        final,
        lambda: pd.DataFrame(columns=["member", "step", "return"]),
        lambda: pd.DataFrame(columns=["member", "step", EVAL_RETURN]),
        lambda: rows[["member", "step", "env", "task", "score"]],
        labels=labels,
    )
