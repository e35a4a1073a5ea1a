"""A run's stored scores, arranged by configuration and environment for the statistics."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from fnrl.core.errors import FnrlError, unknown
from fnrl.experiment.analysis.normalizing import Normalize, normalized
from fnrl.experiment.analysis.statistics import iqm, iqm_band
from fnrl.experiment.analysis.unevenness import unevenness
from fnrl.experiment.text import label

if TYPE_CHECKING:
    import pandas as pd

RETURN = "return"
_WORST_RULE = "A score that is not finite counts as the worst return seen in its environment."


@dataclass(frozen=True)
class VariantPoint:
    """A variant at one grid point. Its members differ only in seed and environment."""

    label: str
    variant: str
    point: Mapping[str, Any] = field(hash=False)


def worst_of(returns: ArrayLike) -> float:
    """The lowest finite value, or NaN if there is none."""
    values = np.asarray(returns, dtype=float)
    finite = values[np.isfinite(values)]
    return float(finite.min()) if finite.size else np.nan


class Scoreboard:
    """Everything that comparisons, figures and reports know of a run's members.

    A *stratum* is an environment or, in a multi-task run, a task.

    Attributes:
        configurations: in the order of their first members. Tables refer to them by position.
        members: indexed by member; configuration, variant, env, seed, status, steps, and
            `target`, the steps that were asked for.
        settings: each member's, in the order of `members`.
        final, selection: member, configuration, stratum, status, `stored` (the score as it was
            measured) and `score` (as it counts; see `_WORST_RULE`).
    """

    def __init__(
        self,
        members: pd.DataFrame,
        final: pd.DataFrame,
        selection: pd.DataFrame,
        read_episodes: Callable[[], pd.DataFrame],
        read_metrics: Callable[[], pd.DataFrame],
        notes: Sequence[str] = (),
        logged: Sequence[str] = (),
        metric: str = RETURN,
    ) -> None:
        """The tables may have other columns too. Scores and episodes may have a `task`.

        Args:
            members: member, variant, env, seed, status, steps, target, point and settings.
            final, selection: member, env, status, score.
            read_episodes: gives member, step, return. That table is large, and not always needed.
            read_metrics: gives member, step, and a column for each metric.
            notes: what differs between the run's directories.
            logged: the columns that `log_info` adds to scores and episodes.
            metric: one of those, to stand for the final score. Selection is always by return.
        """
        if metric not in (RETURN, *logged):
            raise unknown("metric", str(metric), (RETURN, *logged), "; log_info records others")
        self.logged, self.metric = logged, metric
        positions: dict[VariantPoint, int] = {}
        own = [
            positions.setdefault(
                VariantPoint(label(variant, point), variant, point), len(positions)
            )
            for variant, point in zip(members["variant"], members["point"], strict=True)
        ]
        columns = ["configuration", "variant", "env", "seed", "status", "steps", "target"]
        self._notes = notes
        self._read_episodes, self.read_metrics = cache(read_episodes), cache(read_metrics)
        self.configurations = list(positions)
        self.members = members.assign(configuration=own).set_index("member")[columns]
        self.settings: list[Mapping[str, Any]] = list(members["settings"])
        self.variants: list[str] = list(self.members["variant"].unique())
        if metric != RETURN:
            has_it = final[metric].notna().groupby(final["env"]).transform("any")
            final = final.assign(score=final[metric])[has_it]
        self.final = self._counted(final, metric)
        self.selection = self._counted(selection, RETURN)
        self.strata: list[str] = list(self.final["stratum"].unique())

    def episodes(self, column: str = RETURN) -> Iterator[tuple[str, pd.DataFrame, pd.DataFrame]]:
        """The name, members and training episodes of each stratum that has any, in that column."""
        episodes = self._read_episodes()
        for env, members in self.members.groupby("env", sort=False):
            rows = episodes[episodes["member"].isin(members.index)]
            tasks = rows.groupby("task", sort=False, dropna=False) if "task" in rows else None
            for task, own in tasks or [(None, rows)]:
                if len(own) and (column == RETURN or own[column].notna().any()):
                    yield self._stratum_name(env, task), members, own

    def metric_rows(self, name: str) -> Iterator[tuple[str, pd.DataFrame, pd.DataFrame]]:
        """Likewise member, step and `value`, where it is finite. A task's is named `name/task`."""
        table = self.read_metrics()
        for env, members in self.members.groupby("env", sort=False):
            rows = table[table["member"].isin(members.index)]
            for column in (c for c in table if c == name or c.startswith(f"{name}/")):
                own = rows[["member", "step"]].assign(value=rows[column].astype(float))
                if len(own := own[np.isfinite(own["value"])]):
                    yield self._stratum_name(env, column[len(name) + 1 :] or None), members, own

    def metric_names(self) -> list[str]:
        """The metrics of updates and evaluations, with and without any task."""
        columns = list(self.read_metrics())
        own = columns[columns.index("step") + 1 :]
        return list(dict.fromkeys(name for c in own for name in (c.partition("/")[0], c)))

    def scores(
        self, table: pd.DataFrame, normalize: Normalize = None
    ) -> dict[int, dict[str, np.ndarray]]:
        """The rows of `table` as `{configuration: {stratum: scores}}`.

        A stratum with no finite score or training return has no statistics, and is absent.
        """
        table = table.dropna(subset="score")
        values = np.full(len(table), np.nan)
        for stratum, rows in table.groupby("stratum").indices.items():
            values[rows] = normalized(table["score"].to_numpy(float)[rows], stratum, normalize)
        arranged: dict[int, dict[str, np.ndarray]] = {}
        for (position, stratum), rows in table.groupby(
            ["configuration", "stratum"]
        ).indices.items():
            arranged.setdefault(int(position), {})[stratum] = values[rows]
        return arranged

    @cached_property
    def ranking(self) -> list[int]:
        """All configurations, best first, by the IQM of their min-max scaled selection scores.

        Those that lack an environment follow the others, and those whose members have all
        diverged come last. A tie goes to the one with fewer diverged members.
        """
        return self.rank(self.selection)

    def rank(self, selection: pd.DataFrame) -> list[int]:
        """As `ranking`, on some rows of `self.selection`."""
        scores = self.scores(selection, "minmax")
        diverged = (self.members["status"] == "diverged").groupby(self.members["configuration"])
        shares = diverged.mean().to_numpy()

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
        """The rows of one environment or task, or all of them for None."""
        if env is None:
            return table
        envs = self.members["env"]
        if env not in (names := [*self.strata, *envs.unique()]):
            raise unknown("environment", str(env), names)
        return table[(table["stratum"] == env) | (table["member"].map(envs) == env)]

    def strata_within(self, env: str | None) -> list[str]:
        """Those of one environment or task, or all. A run that has no scores yet has them too."""
        envs = list(self.members["env"].unique())
        if env and env in envs and self.final.empty:
            return [env]
        return list(self.within(self.final, env)["stratum"].unique()) or envs

    def best_member(self, env: str | None = None) -> int:
        """The index of the member that did best on the selection episodes.

        A diverged member is chosen only if there is no other. A multi-task member is judged by
        its mean over tasks, unless `env` names a task.
        """
        if env is None and self._has_several_envs:
            first = self.members["env"].iloc[0]
            raise FnrlError(f"scores of different environments do not compare; pass env={first!r}")
        selection = self.within(self.selection, env)
        if selection.empty:
            raise FnrlError("no member has a score yet; resume the run to its end")
        merit = selection.assign(
            healthy=selection["status"] != "diverged",
            finite=selection["score"] == selection["stored"],
        )
        merit = merit.groupby("member")[["healthy", "finite", "score"]].mean()
        return int(merit.sort_values(list(merit), ascending=False).index[0])

    def estimates(self, positions: Sequence[int]) -> pd.DataFrame:
        """Final scores: configuration, stratum, seeds, diverged, iqm, low, high."""
        rows = self.final[self.final["configuration"].isin(positions)]
        groups = rows.assign(diverged=rows["status"] == "diverged").groupby(
            ["configuration", "stratum"], as_index=False
        )
        table = groups.agg(
            seeds=("score", "size"), diverged=("diverged", "sum"), scores=("score", list)
        ).assign(iqm=np.nan, low=np.nan, high=np.nan)
        finite = groups["score"].count()["score"] > 0
        # One bootstrap serves all the rows that have the same number of seeds.
        for _, alike in table[finite].groupby("seeds"):
            band = iqm_band(alike["scores"].tolist())
            table.loc[alike.index, ["iqm", "low", "high"]] = np.column_stack(band)
        return table.drop(columns="scores")

    def notes(self, positions: Sequence[int], named: int = 10) -> list[str]:
        """What a reader of these configurations' results should know."""
        members = self.members[self.members["configuration"].isin(positions)]
        return [*self._notes, *unevenness(members), *self._member_notes(members, named)]

    def _member_notes(self, members: pd.DataFrame, named: int) -> list[str]:
        """Sentences that name the diverged, stopped and unscored ones."""
        scored = members.index.isin(self.final["member"])
        diverged = members["status"] == "diverged"
        broken = members.index.isin(self.final["member"][~np.isfinite(self.final["stored"])])
        kinds = [
            (diverged, "diverged", f"They are not dropped. {_WORST_RULE}"),
            (broken & ~diverged, "without a finite score", _WORST_RULE),
            (scored & (members["status"] == "stopped"), "stopped early", "They count as they are."),
            (~scored, "without a score yet", "They are left out until the run is resumed."),
        ]
        return [
            f"{which.sum()} of {len(members)} members {what}: "
            f"{self._name(members[which], named)}. {rule}"
            for which, what, rule in kinds
            if which.any()
        ]

    def _name(self, members: pd.DataFrame, limit: int) -> str:
        names = []
        for m in members.head(limit).itertuples():
            env = f", {m.env}" if self._has_several_envs else ""
            name = self.configurations[m.configuration].label
            names.append(f"#{m.Index} ({name}{env}, seed {m.seed})")
        more = len(members) - len(names)
        return ", ".join(names) + (f" and {more} more" if more else "")

    @cached_property
    def _has_several_envs(self) -> bool:
        return self.members["env"].nunique() > 1

    def _counted(self, stored: pd.DataFrame, column: str) -> pd.DataFrame:
        tasks = stored["task"] if "task" in stored else [None] * len(stored)
        table = stored[["member", "status"]].assign(
            configuration=stored["member"].map(self.members["configuration"]),
            stratum=list(map(self._stratum_name, stored["env"], tasks)),
            stored=stored["score"].astype(float),
        )
        score = table["stored"].where(np.isfinite(table["stored"]))
        if score.isna().any():
            worst_score = score.groupby(table["stratum"]).transform("min")
            # Episodes count too, since the worst score is perfect if every healthy member has won.
            worst = {stratum: worst_of(rows[column]) for stratum, _, rows in self.episodes(column)}
            score = score.fillna(np.fmin(worst_score, table["stratum"].map(worst).astype(float)))
        return table.assign(score=score)

    def _stratum_name(self, env: str, task: Any) -> str:
        """The environment's name, the task's, or both where one alone would be ambiguous."""
        if not isinstance(task, str):
            return env
        return f"{env}/{task}" if self._has_several_envs else task
