"""Successive halving (Jamieson and Talwalkar 2016), over batches of trials in one growing run."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fnrl.experiment.plan.options import Options
from fnrl.experiment.plan.sweep import Configuration, Sweep, scheduled
from fnrl.experiment.run import Run, scoreboard
from fnrl.experiment.running.display import say
from fnrl.experiment.running.executors.local import LocalWorkers
from fnrl.experiment.text import counted, label, steps_text
from fnrl.experiment.tools.tuning.journal import SEARCH, Journal, Trial, trial_name
from fnrl.experiment.tools.tuning.space import Space
from fnrl.experiment.train import train_sweep
from fnrl.training.sources import Sources

RUNGS = 3
THINNING = 3  # each rung keeps one trial in this many, for this many times the steps
LEAST_BATCH, MOST_BATCHES = 16, 8


def rungs_of(steps: Mapping[str, int]) -> list[dict[str, int]]:
    """Each environment's steps at each rung."""
    shares = (THINNING**power for power in reversed(range(RUNGS)))
    return [{env: math.ceil(own / share) for env, own in steps.items()} for share in shares]


@dataclass(frozen=True)
class Search:
    """Every step writes the journal, so a search that is killed goes on where it was."""

    space: Space
    envs: dict[str, Sources]
    options: Options
    directory: Path
    journal: Journal
    workers: LocalWorkers

    def run(self, trials: int) -> None:
        from fnrl.experiment.tools.tuning.proposals import propose

        journal = self.journal
        batches = min(MOST_BATCHES, max(1, round(trials / LEAST_BATCH)))
        batch = journal.trials[-1].batch if journal.trials else -1
        self._halve(batch, trials)
        while count := max(0, min(trials - len(journal.trials), math.ceil(trials / batches))):
            draws, batch = propose(self.space, journal, count), batch + 1
            journal.trials += [Trial(batch, draw) for draw in draws]
            journal.write(self.directory)
            self._halve(batch, trials)
            if len(draws) < count:
                self._say(f"the space has only {counted(len(journal.trials), 'valid point')}")
                return

    def _halve(self, batch: int, trials: int) -> None:
        journal = self.journal
        own = [number for number, trial in enumerate(journal.trials) if trial.batch == batch]
        going = own
        for rung, steps in enumerate(journal.terms["rungs"] if own else ()):
            if reached := [n for n in own if len(journal.trials[n].scores) > rung]:
                going = reached
                continue
            if rung:
                ranked = [number for number in journal.standings() if number in going]
                going = sorted(ranked[: math.ceil(len(going) / THINNING)])
            run = train_sweep(self._sweep(going), self._options(steps), None, self.workers)
            for number, scores in zip(going, _mean_scores(run, going), strict=True):
                journal.trials[number].scores.append(scores)
            journal.write(self.directory)
            best = next(number for number in journal.standings() if number in going)
            self._say(
                f"trials {own[0]} to {own[-1]} of {trials}: {len(going)} trained to "
                f"{steps_text(steps.values())} steps; "
                f"{label(trial_name(best), journal.point(best))} "
                f"leads with {journal.merits()[best][-1]:.4g}"
            )

    def _sweep(self, numbers: Sequence[int]) -> Sweep:
        """Schedules span the last rung, so a trial's early steps are those of a whole run."""
        configurations = []
        for number in numbers:
            point = self.space.point(self.journal.trials[number].draw)
            algo = self.space.algo.replace(**point)
            point = {key: algo.settings()[key] for key in point}
            configurations += [
                Configuration(trial_name(number), env, point, scheduled(algo, steps))
                for env, steps in self.journal.terms["rungs"][-1].items()
            ]
        return Sweep(configurations, self.envs)

    def _options(self, steps: dict[str, int]) -> Options:
        seeds = self.journal.terms["seeds"]
        return replace(self.options, steps=steps, seeds=seeds, dir=self.directory / SEARCH)

    def _say(self, message: str) -> None:
        if self.options.progress:
            say(message)


def _mean_scores(run: Run, numbers: Sequence[int]) -> list[dict[str, float | None]]:
    """Over seeds and both sets of episodes. A mean, unlike an IQM, notices one failure in four."""
    import pandas as pd

    board = scoreboard(run)
    rows = pd.concat([board.final, board.selection])
    means = rows.groupby([rows["member"].map(board.members["variant"]), "stratum"])["score"].mean()
    found = (means[trial_name(number)].items() for number in numbers)
    return [{name: None if math.isnan(x) else float(x) for name, x in own} for own in found]
