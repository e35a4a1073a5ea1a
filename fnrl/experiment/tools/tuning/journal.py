"""`study.json`: what a study is, and what its trials have scored so far."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fnrl.experiment.analysis.statistics import normalized
from fnrl.experiment.store import upgrade
from fnrl.experiment.store.files import read_record, write_record
from fnrl.experiment.store.identity import Json, from_json, readable
from fnrl.experiment.store.manifest import FORMAT

NAME = "study.json"
SEARCH = "search"

Grade = tuple[int, bool, float, int]  # the greater is the better trial


@dataclass
class Trial:
    """One point of the space.

    Attributes:
        scores: at each rung so far, each stratum's mean over seeds; None if no seed has a score.
        failed: how many of its members had no score at the last of those rungs.
        spared: whether it was too early to judge it there.
    """

    batch: int
    draw: Json
    scores: list[dict[str, float | None]] = field(default_factory=list)
    failed: int = 0
    spared: bool = False

    @property
    def has_score(self) -> bool:
        return any(score is not None for score in self.scores[-1].values())


@dataclass
class Journal:
    """`terms` may not change on resuming: `algo`, `space`, `seeds`, `steps` and `rungs`."""

    terms: Json
    command: Json = None
    trials: list[Trial] = field(default_factory=list)

    def write(self, directory: Path) -> None:
        write_record(directory / NAME, {"format": FORMAT, **vars(self)})

    def point(self, number: int) -> Json:
        """A trial's settings, with functions as their names."""
        draw, axes = self.trials[number].draw, self.terms["space"].items()
        return {k: readable(x[draw[k]]) if isinstance(x, list) else draw[k] for k, x in axes}

    def merits(self) -> list[list[float]]:
        """By trial and rung: its score, or with several strata their min-max scaled mean.

        One with no finite score gets the lowest that any has.
        """
        rows = [scores for trial in self.trials for scores in trial.scores]
        strata = list(dict.fromkeys(stratum for row in rows for stratum in row))
        total = np.zeros(len(rows))
        for stratum in strata:
            values = np.array([row.get(stratum) for row in rows], float)
            values = np.nan_to_num(values, nan=min(values[~np.isnan(values)], default=0.0))
            total += normalized(values, stratum, "minmax" if len(strata) > 1 else None)
        flat = iter((total / max(len(strata), 1)).tolist())
        return [[next(flat) for _ in trial.scores] for trial in self.trials]

    def grades(self) -> dict[int, Grade]:
        """Of the scored trials: how far each went, then its last score, then its failures."""
        pairs = enumerate(zip(self.trials, self.merits(), strict=True))
        return {
            n: (len(merits), t.has_score, merits[-1], -t.failed)
            for n, (t, merits) in pairs
            if merits
        }

    def standings(self) -> list[int]:
        """The scored trials, best first. Of equal grades, the better at earlier rungs is first."""
        grades, merits = self.grades(), self.merits()
        return sorted(grades, key=lambda n: (grades[n], merits[n][::-1]), reverse=True)


def holds_study(directory: Path) -> bool:
    return (directory / NAME).is_file()


def read_journal(directory: Path) -> Journal:
    def parsed(stored: Json) -> Journal:
        terms = from_json(upgrade.upgraded_terms(stored["terms"]))
        return Journal(terms, stored["command"], [Trial(**trial) for trial in stored["trials"]])

    return read_record(directory / NAME, FORMAT, parsed)


def trial_name(number: int) -> str:
    """Its variant in the run of the search."""
    return f"trial {number}"


def confirmation_directory(directory: Path, winner: int) -> Path:
    return directory / f"confirmation-{winner}"
