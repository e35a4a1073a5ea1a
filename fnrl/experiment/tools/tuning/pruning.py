"""Which trials of a batch go on to the next rung."""

import math
from collections.abc import Mapping, Sequence

from fnrl.algorithms.base import Algorithm
from fnrl.experiment.analysis.contest import unequal_steps
from fnrl.experiment.run import Run, scoreboard
from fnrl.experiment.tools.tuning.journal import Grade, trial_name
from fnrl.experiment.tools.tuning.rungs import THINNING, warm_up


def survivors(grades: Mapping[int, Grade], spared: Sequence[int]) -> list[int]:
    """The `spared`, and the best third of the others with any that tie with them.

    If more than a third share the lead, as when none has learned yet, all go on.
    """
    ranked = sorted(
        (grade for number, grade in grades.items() if number not in spared), reverse=True
    )
    kept = math.ceil(len(ranked) / THINNING)
    if kept == len(ranked) or ranked[kept] == ranked[0]:
        return sorted(grades)
    return sorted(n for n, grade in grades.items() if n in spared or grade >= ranked[kept - 1])


def too_early(run: Run, algos: Mapping[int, Algorithm], last: Mapping[str, int]) -> list[int]:
    """The trials that cannot be judged yet: all if their steps differ, or those yet to update."""
    board = scoreboard(run)
    members = board.members[board.members["variant"].isin(map(trial_name, algos))]
    if unequal_steps(members):
        return list(algos)
    is_episodic = any(algo.loop == "episodic" for algo in algos.values())
    episodes, found = run.episodes() if is_episodic else None, []
    for number, algo in algos.items():
        alive = members[
            (members["variant"] == trial_name(number)) & (members["status"] != "diverged")
        ]
        alive = alive[alive["env"].map(last) > warm_up(algo)]  # the others have nothing to wait for
        waits = alive["steps"] <= warm_up(algo)
        if episodes is not None and algo.loop == "episodic":
            ended = episodes["member"][episodes["step"] > warm_up(algo)].value_counts()
            waits = ended.reindex(alive.index, fill_value=0) < algo.settings()["train_freq"]
        if waits.any():
            found.append(number)
    return found
