"""Asks Optuna for the next batch of trials. Its study is built anew from the journal each time."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.exceptions import ExperimentalWarning
from optuna.trial import TrialState

from fnrl.experiment.tools.tuning.journal import Journal
from fnrl.experiment.tools.tuning.space import Draw, Range, Space

_RANDOM_TRIES = 2000  # for a new and valid draw, before the space counts as used up
_DIGITS = 4


def propose(space: Space, journal: Journal, count: int) -> list[Draw]:
    """Up to `count` valid draws that no trial has. The first batch is uniform; then TPE."""
    taken, seed = [trial.draw for trial in journal.trials], len(journal.trials)
    generator = np.random.default_rng(seed)
    axes = {key: _distribution(axis) for key, axis in space.axes.items()}

    def is_usable(draw: Draw) -> bool:
        return draw not in taken and not space.objection(draw)

    with _quiet():
        sampler = optuna.samplers.TPESampler(
            seed=seed, n_startup_trials=max(seed, 1), multivariate=True, constant_liar=True
        )
        study = optuna.create_study(direction="maximize", sampler=sampler)
        study.add_trials(_told(journal, axes))
        for _ in range(count):
            draw: Draw | None = _rounded(space, study.ask(axes).params)
            if not (draw and is_usable(draw)):
                others = (_rounded(space, space.random(generator)) for _ in range(_RANDOM_TRIES))
                draw = next(filter(is_usable, others), None)
            if draw is None:
                break
            taken.append(draw)
    return taken[seed:]


def _told(journal: Journal, axes: dict[str, Any]) -> Iterator[optuna.trial.FrozenTrial]:
    """TPE ranks a pruned trial below the whole ones, by how far it came and then by its score."""
    for trial, merits in zip(journal.trials, journal.merits(), strict=True):
        is_whole = len(merits) == len(journal.terms["rungs"])
        yield optuna.trial.create_trial(
            state=TrialState.COMPLETE if is_whole else TrialState.PRUNED,
            value=merits[-1],
            params=trial.draw,
            distributions=axes,
            intermediate_values=dict(enumerate(merits)),
        )


def _distribution(axis: Range | list[Any]) -> Any:
    if not isinstance(axis, Range):
        return CategoricalDistribution(range(len(axis)))
    kind: Any = IntDistribution if isinstance(axis.low, int) else FloatDistribution
    return kind(axis.low, axis.high, log=axis.log)


def _rounded(space: Space, draw: Draw) -> Draw:
    """So that the values which are shown are the ones that were trained."""

    def short(axis: Any, value: Any) -> Any:
        if not isinstance(value, float):
            return value
        scale = abs(value) if axis.log else axis.high - axis.low
        digits = _DIGITS - 1 - int(np.floor(np.log10(scale)))
        return min(max(round(value, digits), axis.low), axis.high)

    return {key: short(axis, draw[key]) for key, axis in space.axes.items()}


@contextmanager
def _quiet() -> Iterator[None]:
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=ExperimentalWarning):
            yield
    finally:
        optuna.logging.set_verbosity(before)
