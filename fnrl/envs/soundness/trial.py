"""The trial that an environment of any kind gets before it is trained on.

It is played briefly, and then again in ways that must change nothing. If they do, the cause is
sought. If no episode ended and something is suspect, it is all done again with a whole episode.
Suspects are a shared place that changed, and a generator whose state does not follow the seed.
"""

from abc import ABC, abstractmethod
from contextlib import closing
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from gymnasium import Space

from fnrl.core.spaces import Path
from fnrl.data.frames import Image
from fnrl.envs.images import find_images
from fnrl.envs.masks.reading import unwrapped_paths
from fnrl.envs.soundness.bounds import keeps_to_space
from fnrl.envs.soundness.findings import Finding, Findings, ending_of
from fnrl.envs.soundness.plays import Play, Trace, episodes, observations
from fnrl.envs.trial_policies import TrialPolicy

KindOfPlay = TypeVar("KindOfPlay", bound=Play)


class Subject(NamedTuple):
    """What is known of an environment before its trial. `space` is that of its observations."""

    name: str
    space: Space
    max_steps: int | None
    policy: TrialPolicy


class EnvTrial(ABC, Generic[KindOfPlay]):
    """A subclass says how its kind is opened and played again, and what can be the cause.

    Attributes:
        first, expected: the first play, and its trace.
        traces: those whose observations must keep to their space.
        first_steps: the starts of those from which images are found.
        dtypes: in which the environment gave each part of an observation.
        sound: the findings if it repeats itself.
        is_cut: whether the first play was a brief one in which no episode ended.
        has_suspect: whether that is a reason to play a whole episode.
    """

    first: KindOfPlay
    dtypes: dict[Path, str]
    sound: Findings

    def __init__(self, subject: Subject) -> None:
        self.subject, self.policy = subject, subject.policy

    def run(self, to_an_end: bool = False) -> Findings:
        with closing(self.open()) as self.first:
            self.expected = expected = self.play_first(to_an_end)
            self.traces, self.first_steps = [expected], [expected[:2]]
            if not expected[1:]:
                return Findings()
            self.is_cut, self.has_suspect = not (episodes(expected) or to_an_end), False
            repeats = self.repeats()
        findings = self.sound if repeats else self.diagnose()
        if findings.worst_first()[0].harm != "results":
            if self.is_cut and self.has_suspect:
                return self.run(to_an_end=True)
            findings = findings._replace(seed=self.ignored_seed(findings) or findings.seed)
        seen = np.concatenate([observations(trace) for trace in self.traces])
        return findings._replace(
            spaces=keeps_to_space(self.subject.space, seen),
            ending=ending_of(self.subject.max_steps, episodes(expected), len(expected) - 1),
        )

    def images(self) -> tuple[Image, ...]:
        """After `run`."""
        size = self.expected[0].shape[-1]
        obs = np.concatenate([trace[0] for trace in self.first_steps])
        next_obs = np.concatenate([x[1][..., size:-3] if x[1:] else x[0] for x in self.first_steps])
        dtypes = unwrapped_paths(self.dtypes) if self.policy.adds_mask else self.dtypes
        return find_images(self.subject.space, obs, next_obs, dtypes)

    def play_first(self, to_an_end: bool) -> Trace:
        first = self.first
        return first.played_until(first.has_seen_an_end if to_an_end else first.has_seen_enough)

    @abstractmethod
    def open(self) -> KindOfPlay:
        """The first play. This sets `dtypes`."""

    @abstractmethod
    def repeats(self) -> bool:
        """Whether further plays give what is `expected`. `first` is still open."""

    @abstractmethod
    def diagnose(self) -> Findings:
        """Why they did not. Nothing is open by now."""

    def ignored_seed(self, findings: Findings) -> Finding | None:
        """A flaw that repeating cannot show: the same draws for any seed."""
        return None
