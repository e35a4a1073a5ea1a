"""Each environment of a `Batched` one should follow its own seed alone.

A sound one is made twice. The second time, all but one have other seeds, and then other actions.
One vector is open at a time.
"""

from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch
from gymnasium.vector import SyncVectorEnv

from fnrl.core.errors import FnrlError
from fnrl.envs.batch import episode_seed
from fnrl.envs.soundness.bridged import BridgedTrial
from fnrl.envs.soundness.causes import FOLLOWS, NEIGHBOURS, NOT_REPEATABLE, ROUNDS, SAME_DRAWS
from fnrl.envs.soundness.findings import Finding, Findings, cost, flaw
from fnrl.envs.soundness.places import intercept, note_draws, shared_places
from fnrl.envs.soundness.plays import (
    LEAST_STEPS,
    Play,
    Trace,
    episodes,
    first_difference,
    same,
    same_but_for_rounding,
)
from fnrl.envs.soundness.reseeding import hard_coded_seed
from fnrl.envs.soundness.snapshots import Snapshot, disturb, generator_states
from fnrl.envs.soundness.trial import EnvTrial, Subject
from fnrl.envs.trial_policies import TrialPolicy
from fnrl.envs.vector.batch import VectorBatch

KEYS, OTHER_KEYS = (0, 1), (2, 1, 3)
FIRST_SEEDS = [episode_seed(key, 0, 0) for key in KEYS]
WIDE = 10  # as in an evaluation, so any `max_envs` allows it
WIDE_STEPS, WIDE_SECONDS = 200, 1.0  # for a game that starts with a still picture
_SEED_IT = "seed each environment from its entry of `seeds`, as with EnvPool's seed=seeds"
_ONE_GENERATOR = cost(
    "its environments do not each follow their own seed, as when they share one generator, so a "
    f"member's results change with its neighbours; if it can, {_SEED_IT}"
)


class VectorPlay(Play):
    """Has one environment for each key. `prepare` gets the vector before its first reset.

    Attributes:
        start: the `generator_states` of the vector as it was made.
    """

    def __init__(
        self,
        make: Callable[[list[int]], Any],
        policy: TrialPolicy,
        keys: Sequence[int],
        prepare: Callable[[Any], None] = lambda env: None,
    ) -> None:
        def prepared(seeds: list[int]) -> Any:
            self.env = make(seeds)
            self.start = generator_states(self.env)
            prepare(self.env)
            return self.env

        self.batch = VectorBatch(prepared, torch.tensor(keys), 1)
        super().__init__(self.batch, policy)

    def of(self, index: int) -> Trace:
        return [given[index] for given in self.trace]

    def finish(self) -> None:
        """Try a partial reset, so that it does not fail only when an episode first ends."""
        with closing(self):
            if not self.batch.library.resets_itself:
                self.batch.restart(torch.arange(len(self.trace[0])) == 1)


class BatchedTrial(EnvTrial[VectorPlay]):
    """Its first call of `make` is with `FIRST_SEEDS`."""

    sound = Findings(FOLLOWS, Finding(True, "the seeds and actions of the others changed nothing"))

    def __init__(self, make: Callable[[list[int]], Any], subject: Subject) -> None:
        super().__init__(subject)
        self._opener = partial(VectorPlay, make, self.policy)

    def open(self) -> VectorPlay:
        first = self._opener(KEYS)
        self.dtypes = first.batch.dtypes
        return first

    def repeats(self) -> bool:
        first, half = self.first, (self.first.steps + 1) // 2
        first.finish()
        other = self._played(OTHER_KEYS, first.steps, half, prepare=self._note_changes)
        ends = generator_states(first.env), generator_states(other.env)
        self._alike = _alike(first.start, other.start) | _alike(*ends)
        self.has_suspect |= bool(self._alike)
        self._heeds_seed = not same_but_for_rounding(*(x.of(0)[: half + 1] for x in (first, other)))
        self.traces.append(other.trace)
        return same_but_for_rounding(first.of(1), other.of(1))

    def _note_changes(self, env: Any) -> None:
        """In shared places: after each of the first steps only, since a reset may undo them."""
        places, numbers = shared_places(env, self.first.env) if self.is_cut else [], count()
        before = [*map(Snapshot, places)]

        def step(call: Callable[[], Any]) -> Any:
            result = call()
            if next(numbers) < LEAST_STEPS:
                self.has_suspect |= any(snapshot.has_changed_for_all() for snapshot in before)
            return result

        intercept(env, "step", step)

    def diagnose(self) -> Findings:
        alone = Findings()
        if trial := self._of_one():
            with suppress(FnrlError):  # its functions may give the closed ones again
                alone = trial.run()
        if alone.independence.harm == "results" and not alone.shares_generator:
            return Findings(FOLLOWS, alone.independence)
        again = self._played(KEYS, self.first.steps).trace
        if not same_but_for_rounding(again, self.expected):
            if alone.independence.harm:
                return Findings(independence=alone.independence)
            why = "it ignores its seeds: the same seeds and actions gave different results"
            return Findings(flaw(f"{why}, {NOT_REPEATABLE}; {_SEED_IT}"))
        if not same(again, self.expected):
            return Findings(ROUNDS)
        if not self._is_coupled():
            return Findings(FOLLOWS, _ONE_GENERATOR)
        why = f"its environments share state, {NEIGHBOURS}: one's actions changed another's results"
        return Findings(FOLLOWS, flaw(f"{why}; keep a row of all state for each environment"))

    def _is_coupled(self) -> bool:
        """Whether one's actions reach another, before any reset and not through a generator."""
        first, strayed = self.first, self._played(KEYS, self.first.steps, 0)
        if same_but_for_rounding(strayed.of(1), first.of(1)):
            return False
        steps, draws = first_difference(strayed.of(1), first.of(1)) or 0, set[str]()
        if episodes(first.trace[: steps + 1]) or episodes(strayed.trace[: steps + 1]):
            return False
        one, other = (
            self._played(KEYS, steps, strays_from, prepare=lambda x: note_draws(x, draws, "step"))
            for strays_from in (0, steps)
        )
        return generator_states(one.env) == generator_states(other.env) and not draws

    def ignored_seed(self, findings: Findings) -> Finding | None:
        if not findings.seed.ok:
            return None
        for name in sorted(self._alike):
            moved = self._played(KEYS, self.first.steps, prepare=partial(_disturb_resets, name))
            if not same(moved.trace, self.expected):
                why = f"it ignores its seeds: it draws from {name}, a generator with a fixed seed"
                return flaw(f"{why}, {SAME_DRAWS}; {_SEED_IT}")
        return None if findings is self.sound and self._heeds_seed else self._unheeded()

    def _unheeded(self) -> Finding | None:
        """If its environments differ, though they act alike, their seeds must be the cause."""

        def is_enough(seconds: float) -> bool:
            is_long = wide.steps >= WIDE_STEPS or seconds > WIDE_SECONDS
            return wide.steps >= self.first.steps and (is_long or _vary(wide.trace[-1]))

        with closing(self._opener(range(WIDE))) as wide:
            wide.played_until(is_enough)
        if not any(map(_vary, wide.trace)):
            with suppress(FnrlError):
                return hard_coded_seed(trial.opener) if (trial := self._of_one()) else None
            return None
        for start in (WIDE, 2 * WIDE):  # twice, since a few coins may fall alike
            other = self._played(range(start, start + WIDE), wide.steps)
            if not same_but_for_rounding(other.trace, wide.trace):
                return None
        return flaw(
            "it ignores its seeds: its environments differ from one another, but in the same way "
            f"for any seeds, so members in different shards repeat each other's draws; {_SEED_IT}"
        )

    def _of_one(self) -> BridgedTrial | None:
        """The environments of a SyncVectorEnv can be tried as any other is."""
        if not isinstance(base := self.first.env.unwrapped, SyncVectorEnv):
            return None
        return BridgedTrial(base.env_fns[0], self.subject)

    def _played(
        self, keys: Sequence[int], steps: int, strays_from: int | None = None, **how: Any
    ) -> VectorPlay:
        with closing(self._opener(keys, **how)) as play:
            play.played(steps if strays_from is None else strays_from)
            play.strays = True
            play.played(steps)
            play.finish()
        return play


def _disturb_resets(name: str, env: Any) -> None:
    def reset(call: Callable[[], Any]) -> Any:
        disturb(env, name)
        result = call()
        disturb(env, name)
        return result

    intercept(env, "reset", reset)


def _alike(one: dict[str, list[bytes]], other: dict[str, list[bytes]]) -> set[str]:
    """The places whose generators were in the same state for other seeds."""
    return {name for name, states in one.items() if {*states} <= {*other.get(name, ())}}


def _vary(given: np.ndarray) -> bool:
    return not same_but_for_rounding([given], [np.broadcast_to(given[0], given.shape)])
