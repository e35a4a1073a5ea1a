"""`Study`: the trials of `fnrl.tune`, and the confirmation of their winner."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np

from fnrl.algorithms.base import Algorithm
from fnrl.core.errors import FnrlError
from fnrl.experiment.analysis.comparison import Comparison, compare
from fnrl.experiment.analysis.statistics import importance
from fnrl.experiment.run import Run, scoreboard
from fnrl.experiment.store.identity import HORIZON
from fnrl.experiment.text import counted, html_table, label, listed
from fnrl.experiment.tools.tuning.journal import (
    SEARCH,
    Journal,
    confirmation_directory,
    read_journal,
)

if TYPE_CHECKING:
    import pandas as pd

TUNED, UNTUNED = "tuned", "untuned"
_COLUMNS = ("trial", "rank", "steps", "score")
_NAMED = 20


@dataclass(eq=False, repr=False)
class Study:
    """What `tune` returns. Print it for the result.

    Attributes:
        best: the algorithm with the winner's settings.
        confirmation: a `Run` of the variants "tuned" and "untuned", on seeds that chose nothing.
        search: a `Run` with a variant for each trial. Its scores flatter the winner.
        dir: where it is stored, or None.
    """

    _journal: Journal
    _winner: int
    best: Algorithm
    confirmation: Run
    search: Run
    dir: Path | None

    @property
    def comparison(self) -> Comparison:
        """Of "tuned" against "untuned" in the confirmation. This is the result."""
        board = scoreboard(self.confirmation)
        if HORIZON in self._journal.terms["space"]:  # it is then swept, as in a grid
            board.members["horizon"] = np.nan
        return compare(board, TUNED, UNTUNED, normalize="minmax" if board.strata[1:] else None)

    @property
    def trials(self) -> "pd.DataFrame":
        """Best first: `trial`, `rank`, the `steps` that it reached, `score`, and its settings."""
        import pandas as pd

        journal, rows = self._journal, []
        merits, rungs = journal.merits(), journal.terms["rungs"]
        for rank, number in enumerate(journal.standings(), start=1):
            steps = max(rungs[len(merits[number]) - 1].values())
            point = journal.point(number).items()
            settings = {f"{key}_setting" if key in _COLUMNS else key: value for key, value in point}
            score = merits[number][-1] if journal.trials[number].has_score else np.nan
            values = number, rank, steps, score
            rows.append(dict(zip(_COLUMNS, values, strict=True)) | settings)
        return pd.DataFrame(rows)

    @property
    def importances(self) -> dict[str, float]:
        """The share of the variance in the trials' ranks that each setting explains by itself."""
        trials, axes = self.trials, self._journal.terms["space"]
        draws = [self._journal.trials[number].draw for number in trials["trial"]]
        # Trials that scored the same share a rank.
        by_result = trials.fillna({"score": -np.inf}).groupby(["steps", "score"])
        standing = by_result.ngroup().rank().to_numpy()
        found = {
            key: importance(np.array([d[key] for d in draws]), standing, isinstance(axis, list))
            for key, axis in axes.items()
        }
        return dict(sorted(found.items(), key=lambda pair: -pair[1]))

    def report(self, out_dir: str | Path | None = None) -> Path:
        """Write a page with the result, the trials and what mattered. Gives the page's path."""
        from fnrl.experiment.analysis.study_report import write_study_report

        if out_dir is None and self.dir is None:
            raise FnrlError("this study has no directory; say where the report should go")
        return write_study_report(
            Path(out_dir or f"{self.dir}/report").expanduser(),
            self.dir.name if self.dir else "study",
            self._facts(),
            self.trials,
            self.importances,
            scoreboard(self.confirmation),
            self.comparison,
        )

    def __repr__(self) -> str:
        facts = [f"{name}: {text}" for name, text in self._facts().items()]
        return "\n".join([*facts, repr(self.comparison)])

    def _repr_html_(self) -> str:
        return html_table("Study", (), self._facts().items()) + self.comparison._repr_html_()

    def _facts(self) -> dict[str, str]:
        journal = self._journal
        winner, seeds = self._winner, len(journal.terms["seeds"])
        full = len(journal.trials) * seeds * sum(journal.terms["rungs"][-1].values())
        spent = sum(member.steps for member in self.search.members)
        mattered = (f"{key} {x:.0%}" for key, x in self.importances.items())
        grades, failed = journal.grades(), [n for n, t in enumerate(journal.trials) if t.failed]
        ties = list(grades.values()).count(grades[winner]) - 1
        tied = f", tied with {counted(ties, 'other trial')}" if ties else ""
        named = listed([*map(str, failed)], _NAMED)
        return {
            "Winner": label(f"trial {winner},", journal.point(winner)) + tied,
            "Search": f"{len(journal.trials):,} trials of {seeds} seeds, in {spent:,} steps, "
            f"which is {spent / full:.0%} of a full search",
            "Variance in rank explained": ", ".join(mattered),
        } | ({"Trials with members that have no score": named} if failed else {})


def load_study(directory: Path) -> Study:
    """A finished one, for its report. It has no `best`, since no code is stored."""
    journal = read_journal(directory)
    standings, merits = journal.standings(), journal.merits()
    ends = {number: (len(merits[number]), merits[number][-1]) for number in standings}
    for winner in (number for number in standings if ends[number] == ends[standings[0]]):
        if (place := confirmation_directory(directory, winner)).is_dir():
            runs = Run([place]), Run([directory / SEARCH])
            return Study(journal, winner, cast(Algorithm, None), *runs, directory)
    raise FnrlError(f"the study in {directory} has no result yet; resume it")
