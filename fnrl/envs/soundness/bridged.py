"""Tries a Gymnasium environment: the same seed again, beside another instance, and in that one.

A sound one needs two instances and a fifth of a second, or else ten steps. If no episode ends
in that time, and something is suspect, it is all done again with a whole episode. Suspects are a
shared place that changed, and a generator whose state after a reset does not follow the seed.
"""

from contextlib import ExitStack, closing
from typing import NamedTuple

import numpy as np
from gymnasium import Space

from fnrl.core.spaces import Path
from fnrl.envs.soundness.bounds import keeps_to_space
from fnrl.envs.soundness.causes import APART, FOLLOWS, ONLY_ONE, Diagnosis
from fnrl.envs.soundness.findings import Findings, ending_of
from fnrl.envs.soundness.instances import Instance, States, Subject
from fnrl.envs.soundness.places import own_places, shared_places
from fnrl.envs.soundness.reseeding import hard_coded_seed
from fnrl.envs.soundness.snapshots import Snapshot
from fnrl.envs.soundness.traces import same


class Tried(NamedTuple):
    """`obs` and `next_obs` are of each instance's first step: `[instances, size, features]`."""

    findings: Findings
    obs: np.ndarray
    next_obs: np.ndarray
    dtypes: dict[Path, str]


def try_bridged(subject: Subject, most: int | None, to_an_end: bool = False) -> Tried:
    """`most` caps the environments that are open at once."""
    drawn, has_room = subject.drawn_actions(), most is None or most >= 2 * subject.size
    with ExitStack() as stack:
        first = last = stack.enter_context(closing(Instance(subject, drawn)))
        start = first.generator_states()
        expected = first.played_enough(to_an_end)
        if not (steps := len(expected) - 1):
            return Tried(Findings(), first.seen[0], first.seen[0], first.dtypes)
        pairs, seen, is_cut = [first.first_step], first.seen, not (first.episodes or to_an_end)
        ending = ending_of(subject.max_steps, first.episodes, steps)
        is_sound, has_suspect = same(first.restart().played(steps), expected), False
        if is_sound and has_room:
            first.restart()
            last = stack.enter_context(closing(Instance(subject, drawn)))
            shared = list(map(Snapshot, shared_places(last.env, first.env))) if is_cut else []
            is_sound = same(first.played_beside(last, steps), expected)
            has_suspect = any(snapshot.has_changed_for_all() for snapshot in shared)
            pairs.append(last.first_step)
            seen = seen + last.seen
            is_sound = is_sound and same(last.restart().played(steps), expected)
        elif is_sound:
            first.stray()
        has_fixed = bool(start.items() & last.strayed.items())
        if is_sound and is_cut:
            has_suspect = has_suspect or has_fixed or _has_unseeded(last.restart(), start)
    if is_sound:
        findings = Findings(FOLLOWS, APART if has_room else ONLY_ONE)
    else:
        findings = Diagnosis(subject, drawn, expected, first.env, has_room).findings()
    if findings.worst_first()[0].harm != "results":
        if is_cut and has_suspect:
            return try_bridged(subject, most, to_an_end=True)
        if has_fixed or not is_sound:
            findings = findings._replace(seed=hard_coded_seed(subject, drawn) or findings.seed)
    inside = keeps_to_space(subject.spaces[0], np.stack(seen))
    obs, next_obs = map(np.concatenate, zip(*pairs, strict=True))
    return Tried(findings._replace(spaces=inside, ending=ending), obs, next_obs, first.dtypes)


def _has_unseeded(restarted: Instance, start: States) -> bool:
    """A space does not count, since many have an unseeded generator that is never used."""
    spaces = {place.name for place in own_places(restarted.env) if isinstance(place.value, Space)}
    differing = restarted.generator_states().items() ^ start.items()
    return any(name not in spaces for (name, _), _ in differing)
