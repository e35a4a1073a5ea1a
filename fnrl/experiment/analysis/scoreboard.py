"""A run's stored scores, arranged by configuration and environment for the statistics."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from fnrl.core.errors import FnrlError, unknown
from fnrl.experiment.analysis.contest import absences
from fnrl.experiment.analysis.env_axes import EnvAxes
from fnrl.experiment.analysis.statistics import Normalize, iqm, iqm_band, normalized
from fnrl.experiment.text import label, listed

if TYPE_CHECKING:
    import pandas as pd

RETURN = "return"
EVAL_RETURN = "eval_return"
_WORST_RULE = "Each counts as the worst return seen in its environment."


@dataclass(frozen=True)
class VariantPoint:
    """A variant at one grid point. Its members differ only in seed and environment."""

    label: str
    variant: str
    point: Mapping[str, Any] = field(hash=False)


def worst_of(returns: pd.Series) -> float:
    """The lowest finite value, or NaN if there is none."""
    return float(returns[np.isfinite(returns)].min())


class Scoreboard:
    """Everything that comparisons, figures and reports know of a run's members.

    A *stratum* is an environment or, in a multi-task run, a task.

    Attributes:
        configurations: in the order of their first members. Tables refer to them by position.
        members: indexed by member; configuration, label, variant, env, seed, status, steps;
            `budget`, the steps that it had or would have had without diverging; and the
            columns of `plan.conditions`.
        settings: each member's, in the order of `members`.
        final, selection: member, configuration, stratum, status, `stored` (the score as it was
            measured), `failed`, and `score` as it counts. A failed return counts as the worst,
            unless all in its stratum failed. Any other failed score is NaN.
    """

    def __init__(
        self,
        members: pd.DataFrame,
        final: pd.DataFrame,
        selection: pd.DataFrame,
        read_episodes: Callable[[], pd.DataFrame],
        read_metrics: Callable[[], pd.DataFrame],
        read_evaluations: Callable[[], pd.DataFrame],
        notes: Sequence[str] = (),
        logged: Sequence[str] = (),
        metric: str = RETURN,
        env_axes: EnvAxes | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> None:
        """The tables may have other columns too. Scores and episodes may have a `task`.

        Args:
            members: member, variant, env, seed, status, steps, point, settings and conditions.
            final, selection: member, env, status, score.
            read_episodes: gives member, step, return. That table is large, and not always needed.
            read_metrics: gives member, step, and a column for each metric.
            read_evaluations: gives member, step, env, score, for those of `eval_every`.
            notes: what differs between the run's directories.
            logged: the columns that `log_info` adds to scores and episodes.
            metric: one of those, to stand for the final score. Selection is always by return.
            labels: by variant, what figures and comparisons show in place of its name.
        """
        if metric not in (RETURN, *logged):
            raise unknown("metric", str(metric), (RETURN, *logged), "; log_info records others")
        self.logged, self.metric, self.env_axes = logged, metric, env_axes or EnvAxes()
        pairs = zip(members["variant"], members["point"], strict=True)
        self._labels = shown = labels or {}
        points = [VariantPoint(label(shown.get(name, name), x), name, x) for name, x in pairs]
        positions = {point: position for position, point in enumerate(dict.fromkeys(points))}
        self._notes = notes
        self._read_episodes, self.read_metrics = cache(read_episodes), cache(read_metrics)
        self.read_evaluations = cache(read_evaluations)
        self.configurations = list(positions)
        self.settings: list[Mapping[str, Any]] = list(members["settings"])
        self.members = members.drop(columns=["point", "settings"]).set_index("member")
        diverged = self.members["status"] == "diverged"
        self.members = self.members.assign(
            configuration=[positions[point] for point in points],
            label=[point.label for point in points],
            budget=self.members["steps"].mask(diverged, self.members["offered"]),
        )
        self.variants: list[str] = list(self.members["variant"].unique())
        self._envs: list[str] = list(self.members["env"].unique())
        self._has_several_envs = len(self._envs) > 1
        self._count(final, selection)

    def _count(self, final: pd.DataFrame, selection: pd.DataFrame) -> None:
        self._stored = final, selection
        if self.metric != RETURN:
            final = final[final[self.metric].notna().groupby(final["env"]).transform("any")]
        self.final = self._counted(final, self.metric)
        self.selection = self._counted(selection, RETURN)
        self.strata: list[str] = list(self.final["stratum"].unique())

    def at(self, steps: pd.Series) -> Scoreboard:
        """With those members as they were evaluated at those steps, if that is before their end."""
        import pandas as pd

        steps = steps[steps < self.members["budget"][steps.index]]
        rows = self.read_evaluations()
        rows = rows[rows["step"] == rows["member"].map(steps)]
        rows = rows.assign(status=rows["member"].map(self.members["status"]))
        board = copy.copy(self)
        vars(board).pop("ranking", None)
        board.members = self.members.assign(budget=steps.combine_first(self.members["budget"]))
        later = (table[~table["member"].isin(rows["member"])] for table in self._stored)
        board._count(*(pd.concat([table, rows], ignore_index=True) for table in later))
        return board

    def only_in(self, envs: Collection[str]) -> Scoreboard:
        """With the members and scores of those environments alone."""
        return self.only(self.members.index[self.members["env"].isin(envs)])

    def only(self, members: pd.Index) -> Scoreboard:
        board = copy.copy(self)
        vars(board).pop("ranking", None)
        board.members = self.members.loc[members]
        board._count(*(table[table["member"].isin(members)] for table in self._stored))
        return board

    def joined(self, other: Scoreboard) -> Scoreboard:
        """With the members of `other`, whose numbers follow these. Final scores end each curve."""
        import pandas as pd

        def together(part: Callable[[Scoreboard], pd.DataFrame]) -> pd.DataFrame:
            return pd.concat([part(self), part(other)], ignore_index=True)

        def members(board: Scoreboard) -> pd.DataFrame:
            points = [board.configurations[i].point for i in board.members["configuration"]]
            return board.members.assign(point=points, settings=board.settings).reset_index()

        def evaluations(board: Scoreboard) -> pd.DataFrame:
            final, rows = board._stored[0], board.read_evaluations()
            ends = final.assign(step=final["member"].map(board.members["budget"]))
            rows = pd.concat([rows, ends.filter(rows.columns)]) if len(rows) else ends
            return rows.drop_duplicates(["member", "step"], keep="last")

        return Scoreboard(
            together(members),
            together(lambda board: board._stored[0]),
            together(lambda board: board._stored[1]),
            self._read_episodes,
            other.read_metrics,
            lambda: together(evaluations),
            [*self._notes, *other._notes],
            env_axes=self.env_axes,
            labels={**self._labels, **other._labels},
        )

    def env_of(self, stratum: str) -> str:
        """The environment that it is, or that it is a task of."""
        holders = (env for env in self._envs if f"{stratum}/".startswith(f"{env}/"))
        return max(holders, key=len, default=self._envs[0])

    @property
    def acting(self) -> str:
        """How the scores' policies acted, to go before a noun."""
        kinds = {(True,): "greedy ", (False,): "sampled "}
        return kinds.get(tuple(self.members["greedy"].ne(False).unique()), "")

    def episodes(self, column: str = RETURN) -> Iterator[tuple[str, pd.DataFrame, pd.DataFrame]]:
        """The name, members and training episodes of each stratum that has any, in that column."""
        episodes = self._read_episodes()
        for env, members in self.members.groupby("env", sort=False):
            rows = episodes[episodes["member"].isin(members.index)]
            tasks = rows.groupby("task", sort=False, dropna=False) if "task" in rows else None
            for task, of_task in tasks or [(None, rows)]:
                if len(of_task) and (column == RETURN or of_task[column].notna().any()):
                    yield self._stratum_name(env, task), members, of_task

    def metric_rows(self, name: str) -> Iterator[tuple[str, pd.DataFrame, pd.DataFrame]]:
        """Likewise member, step and `value`, where it is finite. A task's is named `name/task`."""
        if name.partition("/")[0] == EVAL_RETURN:
            yield from self._evaluation_rows(name.partition("/")[2])
            return
        table = self.read_metrics()
        for env, members in self.members.groupby("env", sort=False):
            rows = table[table["member"].isin(members.index)]
            for column in (c for c in table if c == name or c.startswith(f"{name}/")):
                values = rows[["member", "step"]].assign(value=rows[column].astype(float))
                if len(values := values[np.isfinite(values["value"])]):
                    yield self._stratum_name(env, column[len(name) + 1 :] or None), members, values

    def _evaluation_rows(self, task: str) -> Iterator[tuple[str, pd.DataFrame, pd.DataFrame]]:
        """An evaluation with no score counts as the worst, as a final one does."""
        rows = self.read_evaluations()
        rows = rows[rows["task"] == task] if task else rows
        counted = self._counted(rows.assign(status=""), RETURN)
        rows = rows.assign(stratum=counted["stratum"], value=counted["score"])
        rows = rows.dropna(subset="value")
        for (env, stratum), values in rows.groupby(["env", "stratum"], sort=False):
            yield stratum, self.members[self.members["env"] == env], values

    def metric_names(self) -> list[str]:
        """The metrics of updates and evaluations, with and without any task."""
        columns = list(self.read_metrics())
        metrics = columns[columns.index("step") + 1 :]
        return list(dict.fromkeys(name for c in metrics for name in (c.partition("/")[0], c)))

    def scores(
        self, table: pd.DataFrame, normalize: Normalize = None
    ) -> dict[int, dict[str, np.ndarray]]:
        """The rows of `table` as `{configuration: {stratum: scores}}`.

        A stratum with no finite score has no statistics, and is absent.
        """
        table = table.dropna(subset="score")
        values = self.scaled(table, normalize)
        arranged: dict[int, dict[str, np.ndarray]] = {}
        groups = table.groupby(["configuration", "stratum"])
        for (position, stratum), rows in groups.indices.items():
            arranged.setdefault(int(position), {})[stratum] = values[rows]
        return arranged

    def scaled(self, table: pd.DataFrame, normalize: Normalize) -> np.ndarray:
        """The `score` of each row, normalised."""
        values = table["score"].to_numpy(float, copy=True)
        normalize = self.env_axes.bounds(normalize)
        for stratum, rows in table.groupby("stratum").indices.items():
            if not np.isnan(values[rows]).all():
                values[rows] = normalized(values[rows], stratum, normalize)
        return values

    @cached_property
    def ranking(self) -> list[int]:
        """All configurations, best first, by the IQM of their min-max scaled selection scores.

        Those that lack an environment follow the others, and those whose members have all
        failed come last. A tie goes to the one with fewer failures.
        """
        return self.rank(self.selection)

    def rank(self, selection: pd.DataFrame) -> list[int]:
        """As `ranking`, on some rows of `self.selection`."""
        scores = self.scores(selection, "minmax")
        shares = selection.groupby("configuration")["failed"].mean()
        shares = shares.reindex(range(len(self.configurations)), fill_value=0).to_numpy()

        def badness(position: int) -> tuple[bool, int, float, float]:
            score = float(iqm(*scores[position].values())) if position in scores else -np.inf
            return shares[position] == 1, -len(scores.get(position, ())), -score, shares[position]

        return sorted(range(len(self.configurations)), key=badness)

    def leaders(self, count: int, among: Container[int] | None = None) -> list[int]:
        """The `count` configurations to show: each variant's best, then the best of the rest."""
        best: dict[str, int] = {}
        ranking = [position for position in self.ranking if among is None or position in among]
        for position in ranking:
            best.setdefault(self.configurations[position].variant, position)
        return sorted(list(dict.fromkeys([*best.values(), *ranking]))[:count])

    def within(self, table: pd.DataFrame, env: str | None) -> pd.DataFrame:
        """The rows of one environment, family of `env_grid` or task, or all of them for None."""
        if env is None:
            return table
        envs = self.members["env"]
        if env not in (names := [*self.strata, *envs.unique(), *self.env_axes.families.values()]):
            raise unknown("environment", str(env), names)
        is_inside = table["member"].map(envs).isin(self.env_axes.named(env))
        return table[(table["stratum"] == env) | is_inside]

    def strata_within(self, env: str | None) -> list[str]:
        """Those of one environment or task, or all. A run that has no scores yet has them too."""
        envs = list(self.members["env"].unique())
        if (
            env
            and self.final.empty
            and (named := [x for x in self.env_axes.named(env) if x in envs])
        ):
            return named
        return list(self.within(self.final, env)["stratum"].unique()) or envs

    def best_member(self, env: str | None = None) -> int:
        """The index of the member that did best on the selection episodes.

        One without a score is chosen only if there is no other, and one that diverged last of
        all. A multi-task member is judged by its mean over tasks, unless `env` names a task.
        """
        meant = self._envs if env is None else self.env_axes.named(env)
        meant = [name for name in meant if name in self._envs]
        if len(meant) > 1:
            raise FnrlError(
                f"scores of different environments do not compare; pass env={meant[0]!r}"
            )
        selection = self.within(self.selection, env)
        if selection.empty:
            raise FnrlError("no member has a score yet; resume the run to its end")
        both = selection, self.within(self.final, env)
        failed = [member for table in both for member in table["member"][table["failed"]]]
        merit = selection.assign(
            healthy=selection["status"] != "diverged", scored=~selection["member"].isin(failed)
        )
        merit = merit.groupby("member")[["healthy", "scored", "score"]].mean()
        return int(merit.sort_values(list(merit), ascending=False).index[0])

    def estimates(self, positions: Sequence[int]) -> pd.DataFrame:
        """Final scores: configuration, stratum, seeds, diverged, failed, iqm, low, high.

        A row whose members have all failed has no IQM.
        """
        rows = self.final[self.final["configuration"].isin(positions)]
        groups = rows.assign(diverged=rows["status"] == "diverged").groupby(
            ["configuration", "stratum"], as_index=False
        )
        table = groups.agg(
            seeds=("score", "size"),
            diverged=("diverged", "sum"),
            failed=("failed", "sum"),
            counted=("score", "count"),
            scores=("score", list),
        ).assign(iqm=np.nan, low=np.nan, high=np.nan)
        # One bootstrap serves all the rows that have the same number of scores.
        for _, alike in table[table["failed"] < table["seeds"]].groupby("counted"):
            scores = np.array(np.concatenate(alike["scores"].tolist()), float)
            band = iqm_band(scores[~np.isnan(scores)].reshape(len(alike), -1))
            table.loc[alike.index, ["iqm", "low", "high"]] = np.column_stack(band)
        return table.drop(columns=["counted", "scores"])

    def notes(self, positions: Sequence[int], named: int = 10) -> list[str]:
        """What a reader of these configurations' results should know."""
        members = self.members[self.members["configuration"].isin(positions)]
        waiting, diverged = self.unscored(members), members["status"] == "diverged"
        failed = members.index.isin(self.final["member"][self.final["failed"]])
        left_out = f"The IQMs of {self.metric} leave them out."
        rule = _WORST_RULE if self.metric == RETURN else left_out
        rule = rule if self.final["score"].notna().any() else "No member has a score."
        kinds = [
            (diverged, "diverged", rule),
            (failed & ~diverged, "without a finite score", rule),
            (~waiting & (members["status"] == "stopped"), "stopped early", ""),
            (waiting, "without a score yet", "They are left out until the run is resumed."),
        ]
        return [*self._notes, *absences(members)] + [
            f"{which.sum()} of {len(members)} members {what}: "
            f"{self._name(members[which], named)}. {rule}".strip()
            for which, what, rule in kinds
            if which.any()
        ]

    def unscored(self, members: pd.DataFrame) -> np.ndarray:
        """Which of them were interrupted, or have not begun."""
        return ~members.index.isin(self._stored[0]["member"])

    def _name(self, members: pd.DataFrame, limit: int) -> str:
        envs = ", " + members["env"] if self._has_several_envs else [""] * len(members)
        rows = zip(members.index, members["label"], envs, members["seed"], strict=True)
        return listed([f"#{n} ({name}{env}, seed {seed})" for n, name, env, seed in rows], limit)

    @cached_property
    def _worst_episodes(self) -> dict[str, float]:
        return {stratum: worst_of(rows[RETURN]) for stratum, _, rows in self.episodes()}

    def _counted(self, stored: pd.DataFrame, metric: str) -> pd.DataFrame:
        tasks = stored["task"] if "task" in stored else [None] * len(stored)
        returns = stored["score"].astype(float)
        values = returns if metric == RETURN else stored[metric].astype(float)
        table = stored[["member", "status"]].assign(
            configuration=stored["member"].map(self.members["configuration"]),
            stratum=list(map(self._stratum_name, stored["env"], tasks)),
            stored=values,
            failed=~(np.isfinite(returns) & np.isfinite(values)),
        )
        score = values.mask(table["failed"])
        if metric == RETURN and table["failed"].any():
            worst = score.groupby(table["stratum"]).transform("min")
            # Episodes count too, since the worst score is perfect if every healthy member has won.
            episode = table["stratum"].map(self._worst_episodes).astype(float)
            score = score.fillna(worst.mask(episode < worst, episode))
        return table.assign(score=score)

    def _stratum_name(self, env: str, task: Any) -> str:
        """The environment's name, the task's, or both where one alone would be ambiguous."""
        if not isinstance(task, str):
            return env
        return f"{env}/{task}" if self._has_several_envs else task
