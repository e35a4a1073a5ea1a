"""A Gymnasium environment plays the same seed again, beside another instance, and in that one.

A sound one needs two instances and a fifth of a second, or else ten steps.
"""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

from gymnasium import Space

from fnrl.envs.soundness.causes import APART, FOLLOWS, ONLY_ONE, Diagnosis
from fnrl.envs.soundness.findings import Finding, Findings
from fnrl.envs.soundness.instances import Instance
from fnrl.envs.soundness.places import instance_places, shared_places
from fnrl.envs.soundness.plays import same
from fnrl.envs.soundness.reseeding import hard_coded_seed
from fnrl.envs.soundness.snapshots import Snapshot
from fnrl.envs.soundness.trial import EnvTrial, Subject


class BridgedTrial(EnvTrial[Instance]):
    """
    Args:
        size: the number of environments that one call of `make` gives.
        most: caps the environments that are open at once.

    Attributes:
        draws: the global generators that it used.
    """

    def __init__(
        self, make: Callable[[], Any], subject: Subject, size: int = 1, most: int | None = None
    ) -> None:
        super().__init__(subject)
        self.draws, self._has_room = set[str](), most is None or most >= 2 * size
        self.opener = partial(Instance, make, size, self.policy, self.draws)
        self.sound = Findings(FOLLOWS, APART if self._has_room else ONLY_ONE)

    def open(self) -> Instance:
        first = self.opener()
        self._start, self.dtypes = first.generator_states(), first.batch.dtypes
        self._has_fixed = False
        return first

    def repeats(self) -> bool:
        first, expected, steps = self.first, self.expected, self.first.steps
        if not same(first.restart().played(steps), expected):
            return False
        first.restart(strays=not self._has_room)
        if not self._has_room:
            self._look_at_generators(first)
            return True
        with closing(self.opener()) as other:
            shared = [*map(Snapshot, shared_places(other.env, first.env))] if self.is_cut else []
            is_apart = same(first.played_beside(other, steps), expected)
            self.has_suspect = any(snapshot.has_changed_for_all() for snapshot in shared)
            self.traces.append(other.trace)
            self.first_steps.append(other.trace[:2])
            if is_sound := is_apart and same(other.restart().played(steps), expected):
                self._look_at_generators(other)
            return is_sound

    def _look_at_generators(self, instance: Instance) -> None:
        """A space does not count as unseeded, since many have a generator that is never used."""
        self._has_fixed = bool(self._start.items() & instance.strayed.items())
        self.has_suspect |= self._has_fixed
        if self.is_cut and not self.has_suspect:
            differing = instance.restart().generator_states().items() ^ self._start.items()
            spaces = {x.name for x in instance_places(instance.env) if isinstance(x.value, Space)}
            self.has_suspect = any(name not in spaces for (name, _), _ in differing)

    def diagnose(self) -> Findings:
        return Diagnosis(self.opener, self.expected, self.first.env, self._has_room).findings()

    def ignored_seed(self, findings: Findings) -> Finding | None:
        is_clear = findings is self.sound and not self._has_fixed
        return None if is_clear else hard_coded_seed(self.opener)
