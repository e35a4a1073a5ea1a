"""Tries a Gymnasium environment: the same seed again, beside another instance, and in that one.

A sound one needs two instances and a fifth of a second, or else ten steps.
"""

import time
from contextlib import ExitStack, closing
from typing import NamedTuple

import numpy as np

from fnrl.core.spaces import Path
from fnrl.envs.soundness.bounds import keeps_to_space
from fnrl.envs.soundness.causes import APART, FOLLOWS, ONLY_ONE, Diagnosis
from fnrl.envs.soundness.findings import Findings, ending_of
from fnrl.envs.soundness.instances import Instance, Subject
from fnrl.envs.soundness.traces import has_seen_enough, same


class Tried(NamedTuple):
    """`obs` and `next_obs` are of each instance's first step: `[instances, size, features]`."""

    findings: Findings
    obs: np.ndarray
    next_obs: np.ndarray
    dtypes: dict[Path, str]


def try_bridged(subject: Subject, most: int | None) -> Tried:
    """`most` caps the environments that are open at once."""
    drawn, has_room = subject.drawn_actions(), most is None or most >= 2 * subject.size
    with ExitStack() as stack:
        first = stack.enter_context(closing(Instance(subject, drawn)))
        steps, began = 0, time.monotonic()
        while not has_seen_enough(steps, first.episodes, time.monotonic() - began) and first.step():
            steps += 1
        if not steps:
            return Tried(Findings(), first.seen[0], first.seen[0], first.dtypes)
        expected, pairs, seen = first.trace, [first.first_step], first.seen
        ending = ending_of(subject.max_steps, first.episodes, steps)
        is_sound = same(first.restart().played(steps), expected)
        if is_sound and has_room:
            first.restart()
            second = stack.enter_context(closing(Instance(subject, drawn)))
            is_sound = same(first.played_beside(second, steps), expected)
            pairs.append(second.first_step)
            seen = seen + second.seen
            is_sound = is_sound and same(second.restart().played(steps), expected)
    if is_sound:
        findings = Findings(FOLLOWS, APART if has_room else ONLY_ONE)
    else:
        findings = Diagnosis(subject, drawn, expected, first.env, has_room).findings()
    inside = keeps_to_space(subject.spaces[0], np.stack(seen))
    obs, next_obs = map(np.concatenate, zip(*pairs, strict=True))
    return Tried(findings._replace(spaces=inside, ending=ending), obs, next_obs, first.dtypes)
