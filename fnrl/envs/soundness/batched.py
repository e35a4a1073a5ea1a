"""Tries a `Batched` environment: each of its environments should follow its own seed alone.

A sound one is made twice. The second time, all but one have other seeds, and then other actions.
If no episode ends, and a shared place or a generator is suspect, a whole episode is played.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import numpy as np
from gymnasium.vector import SyncVectorEnv, VectorEnv

from fnrl.core.errors import FnrlError
from fnrl.envs.generators import watched
from fnrl.envs.soundness.bounds import keeps_to_space
from fnrl.envs.soundness.bridged import try_bridged
from fnrl.envs.soundness.causes import FOLLOWS, NEIGHBOURS, NOT_REPEATABLE, ROUNDS, SAME_DRAWS
from fnrl.envs.soundness.findings import Finding, Findings, cost, ending_of, flaw
from fnrl.envs.soundness.instances import Subject
from fnrl.envs.soundness.places import Place, own_places, shared_places
from fnrl.envs.soundness.reseeding import hard_coded_seed
from fnrl.envs.soundness.snapshots import Snapshot, disturb, generator_states
from fnrl.envs.soundness.traces import (
    LEAST_STEPS,
    has_seen_an_end,
    has_seen_enough,
    parting,
    same,
    same_but_for_rounding,
)
from fnrl.envs.soundness.vector_plays import Play, play
from fnrl.envs.trial_policies import TrialPolicyFactory

KEYS, OTHER_KEYS = (0, 1), (2, 1, 3)
WIDE = 10  # as in an evaluation, so any `max_envs` allows it
WIDE_STEPS, WIDE_SECONDS = 200, 1.0  # for a game that starts with a still picture
_SEED_IT = "seed each environment from its entry of `seeds`, as with EnvPool's seed=seeds"
_APART = Finding(True, "the seeds and actions of the others changed nothing")
_ONE_GENERATOR = cost(
    "its environments do not each follow their own seed, as when they share one generator, so a "
    f"member's results change with its neighbours; if it can, {_SEED_IT}"
)


def try_batched(
    make: Callable[[list[int]], Any], make_policy: TrialPolicyFactory
) -> tuple[Play, Findings]:
    """The first play, and the findings."""
    return _Trial(make, make_policy).run()


@dataclass(frozen=True)
class _Trial:
    make: Callable[[list[int]], Any]
    make_policy: TrialPolicyFactory

    def run(self, to_an_end: bool = False) -> tuple[Play, Findings]:
        starts: list[dict[str, set[bytes]]] = []
        changed: list[bool] = []

        def noting(env: Any) -> None:
            starts.append(generator_states(own_places(env)))

        def watching(env: Any) -> None:
            noting(env)
            if is_cut:
                _note_changes(env, shared_places(env, first.env), changed)

        first = self._play(KEYS, _is_whole if to_an_end else _is_enough, noting)
        half, is_cut = (first.steps + 1) // 2, not (np.any(first.ended) or to_an_end)
        other = self._play(OTHER_KEYS, first.steps, watching, strays_from=half)
        ends = [generator_states(own_places(each.env)) for each in (first, other)]
        alike = _alike(*starts) | _alike(*ends)
        if is_cut and first.steps and (alike or any(changed)):
            return self.run(to_an_end=True)
        is_apart = same_but_for_rounding(first.of(1), other.of(1))
        heeds_seed = not same_but_for_rounding(first.of(0)[: half + 1], other.of(0)[: half + 1])
        findings = Findings(FOLLOWS, _APART)
        if not is_apart:
            findings = self._of_neighbours(first)
        if findings.seed.ok and findings.independence.harm != "results":
            seed = self._fixed(first, alike)
            if not seed and not (is_apart and heeds_seed):
                seed = self._unheeded(first)
            findings = findings._replace(seed=seed or FOLLOWS)
        return first, findings._replace(
            spaces=keeps_to_space(first.spaces[0], np.concatenate(first.seen + other.seen)),
            ending=ending_of(first.max_steps, int(np.sum(first.ended)), first.steps),
        )

    def _of_neighbours(self, first: Play) -> Findings:
        """An environment gave other results the second time."""
        alone = self._one_alone(first)
        if alone.independence.harm == "results" and not alone.shares_generator:
            return Findings(FOLLOWS, alone.independence)
        again = self._play(KEYS, first.steps)
        if not same_but_for_rounding(again.given, first.given):
            if alone.independence.harm:
                return Findings(independence=alone.independence)
            why = "it ignores its seeds: the same seeds and actions gave different results"
            return Findings(flaw(f"{why}, {NOT_REPEATABLE}; {_SEED_IT}"))
        if not same(again.given, first.given):
            return Findings(ROUNDS)
        if not self._is_coupled(first):
            return Findings(FOLLOWS, _ONE_GENERATOR)
        why = f"its environments share state, {NEIGHBOURS}: one's actions changed another's results"
        return Findings(FOLLOWS, flaw(f"{why}; keep a row of all state for each environment"))

    def _one_alone(self, first: Play) -> Findings:
        """The environments of a SyncVectorEnv can be tried as any other is."""
        if subject := _one_of(first):
            with suppress(FnrlError):  # its functions may give the closed ones again
                return try_bridged(subject, None).findings
        return Findings()

    def _is_coupled(self, first: Play) -> bool:
        """Whether one's actions reach another, before any reset and not through a generator."""
        strayed = self._play(KEYS, first.steps, strays_from=0)
        if same_but_for_rounding(strayed.of(1), first.of(1)):
            return False
        steps, drawn = parting(strayed.of(1), first.of(1)) or 0, set[str]()
        if np.any(first.ended[:steps]) or np.any(strayed.ended[:steps]):
            return False

        def watching(env: Any) -> None:
            def step(action: Any, step: Any = env.step) -> Any:
                result, used = watched(step, action)
                drawn.update(used)
                return result

            env.step = step

        plays = (self._play(KEYS, steps, watching, strays_from=at) for at in (0, steps))
        one, other = (generator_states(own_places(each.env)) for each in plays)
        return one == other and not drawn

    def _fixed(self, first: Play, alike: set[str]) -> Finding | None:
        """`alike` names the generators that were in the same state for other seeds."""

        def disturbing(name: str, env: Any) -> None:
            def move() -> None:
                for place in own_places(env):
                    if place.name == name:
                        disturb(place)

            def reset(*args: Any, _reset: Any = env.reset, **how: Any) -> Any:
                move()
                result = _reset(*args, **how)
                move()
                return result

            env.reset = reset

        for name in sorted(alike):
            if not same(
                self._play(KEYS, first.steps, partial(disturbing, name)).given, first.given
            ):
                why = f"it ignores its seeds: it draws from {name}, a generator with a fixed seed"
                return flaw(f"{why}, {SAME_DRAWS}; {_SEED_IT}")
        return None

    def _unheeded(self, first: Play) -> Finding | None:
        """If its environments differ, though they act alike, their seeds must be the cause."""

        def is_enough(found: Play, seconds: float) -> bool:
            is_long = found.steps >= WIDE_STEPS or seconds > WIDE_SECONDS
            return found.steps >= first.steps and (is_long or _vary(found.given[-1]))

        wide = self._play(range(WIDE), is_enough)
        if not any(map(_vary, wide.given)):
            if subject := _one_of(first):
                with suppress(FnrlError):
                    return hard_coded_seed(subject, subject.drawn_actions())
            return None
        for start in (WIDE, 2 * WIDE):  # twice, since a few coins may fall alike
            other = self._play(range(start, start + WIDE), wide.steps)
            if not same_but_for_rounding(other.given, wide.given):
                return None
        return flaw(
            "it ignores its seeds: its environments differ from one another, but in the same way "
            f"for any seeds, so members in different shards repeat each other's draws; {_SEED_IT}"
        )

    def _play(
        self, keys: Any, steps: Any, prepare: Callable[[Any], None] | None = None, **how: int
    ) -> Play:
        """`prepare` gets the vector before its first reset."""

        def make(seeds: list[int]) -> Any:
            env = self.make(seeds)
            if prepare and isinstance(env, VectorEnv):
                prepare(env)
            return env

        return play(make, self.make_policy, keys, steps, **how)


def _is_enough(found: Play, seconds: float) -> bool:
    return has_seen_enough(found.steps, found.episodes(), seconds)


def _note_changes(env: Any, places: list[Place], changed: list[bool]) -> None:
    """After each of the first steps, and no later, since a reset may undo them."""
    before, numbers = list(map(Snapshot, places)), count()

    def step(*args: Any, _step: Any = env.step, **how: Any) -> Any:
        result = _step(*args, **how)
        if next(numbers) < LEAST_STEPS:
            changed.extend(snapshot.has_changed_for_all() for snapshot in before)
        return result

    env.step = step


def _is_whole(found: Play, seconds: float) -> bool:
    return has_seen_an_end(found.seen, found.episodes(), seconds)


def _alike(one: dict[str, set[bytes]], other: dict[str, set[bytes]]) -> set[str]:
    return {name for name, states in one.items() if states <= other.get(name, set())}


def _one_of(found: Play) -> Subject | None:
    if not isinstance(base := found.env.unwrapped, SyncVectorEnv):
        return None
    return Subject(base.env_fns[0], 1, found.spaces, None, found.trial_policy)


def _vary(rows: np.ndarray) -> bool:
    return not same_but_for_rounding([rows], [np.broadcast_to(rows[0], rows.shape)])
