"""Tries a Gymnasium environment: the same seed twice, and then again beside another instance.

A sound one needs two instances and about half a second, or else eight steps.
"""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space

from fnrl.core import random
from fnrl.core.spaces import Path
from fnrl.core.tree import take, tree_map
from fnrl.envs.codecs import random_action
from fnrl.envs.gymnasium.bridge import GymBatch
from fnrl.envs.gymnasium.wrappers import MAX_EPISODE_STEPS
from fnrl.envs.pilots import Steering
from fnrl.envs.soundness.bounds import keeps_to_space
from fnrl.envs.soundness.findings import Finding, Findings
from fnrl.envs.soundness.shared_state import changed_by, is_generator

PLAY_SECONDS, ENDING_SECONDS = 0.1, 1.0
LEAST_STEPS, USUAL_STEPS, MOST_STEPS = 2, 30, 1000
ENOUGH_EPISODES = 3
_OWN_GENERATOR = "call super().reset(seed=seed), and draw only from self.np_random"
_NOT_REPEATABLE = "so no result can be repeated, and no resume is exact"
_NEIGHBOURS = "so a member's results change with its neighbours and with eval_every"
_CARRIES_STATE = (
    "it or a wrapper carries state from one episode to the next, so a resume is not exact, and "
    "evaluation starts without that state; set it afresh in reset"
)
_FOLLOWS = Finding(True, "the same seed and actions gave the same results")
_APART = Finding(True, "a second instance changed nothing")


class Subject(NamedTuple):
    """What is tried. `size` is the number of environments that one call of `make` gives."""

    make: Callable[[], Any]
    size: int
    spaces: tuple[Space, Space]
    max_steps: int | None
    steering: Steering


class Tried(NamedTuple):
    """`obs` and `next_obs` are of each instance's first step: `[instances, size, features]`."""

    findings: Findings
    obs: np.ndarray
    next_obs: np.ndarray
    dtypes: dict[Path, str]


class _Instance:
    """Notes all that it gives. Its actions depend only on the step's number and the observation."""

    def __init__(self, subject: Subject, key: int, drawn: Any) -> None:
        self._steering, self._drawn = subject.steering, drawn
        self.envs = GymBatch(subject.make, torch.tensor([key]), subject.size)
        self.close, self.first_step = self.envs.close, [self.envs.obs.copy()] * 2
        self._begin()

    def _begin(self) -> None:
        self.seen, self.trace, self.episodes = [self.envs.obs.copy()], [self.envs.obs.tobytes()], 0

    def restart(self) -> None:
        self.envs.restart(None)
        self._begin()

    def step(self, note: bool = True) -> bool:
        """False if there is no action to take."""
        number, envs = len(self.trace) - 1, self.envs
        if self._steering.is_free and number:
            action = take(self._drawn, number % MOST_STEPS)
        elif (action := self._steering.act(torch.from_numpy(envs.obs))) is None:
            return False
        outcome = envs.step(tree_map(np.asarray, action))
        self.episodes += int((outcome.terminated | outcome.truncated).any())
        self.trace.append(b"".join(x.tobytes() for x in (*outcome, envs.obs)) if note else b"")
        if note:
            self.seen.append(envs.obs.copy())
        if not number:
            self.first_step = [self.seen[0], outcome.next_obs.copy()]
        return True

    def played(self, steps: int, beside: "_Instance | None" = None) -> list[bytes]:
        for _ in range(steps):
            self.step()
            if beside:
                beside.step()
        return self.trace


def try_bridged(subject: Subject, most: int | None) -> Tried:
    """`most` caps the environments that are open at once."""
    drawn = random_action(subject.spaces[1], (MOST_STEPS, 1, subject.size), random.key(0))
    drawn = tree_map(torch.Tensor.numpy, drawn)
    with ExitStack() as stack:

        def opened(key: int) -> _Instance:
            return stack.enter_context(closing(_Instance(subject, key, drawn)))

        first, began = opened(0), time.monotonic()
        while first.step() and not _has_seen_enough(first, time.monotonic() - began):
            pass
        steps, expected, pairs = len(first.trace) - 1, first.trace, [first.first_step]
        if not steps:
            return Tried(Findings(), first.seen[0], first.seen[0], first.envs.dtypes)
        inside = keeps_to_space(subject.spaces[0], np.stack(first.seen))
        ending = _ending(first, subject.max_steps)
        first.restart()
        findings = Findings(spaces=inside, ending=ending)
        if first.played(steps) != expected:
            findings = _unrepeatable(findings, first, opened, expected)
        elif most is not None and most < 2 * subject.size:
            alone = Finding(
                None, "it takes two instances at once to check, and max_envs allows one"
            )
            findings = findings._replace(seed=_FOLLOWS, independence=alone)
        else:
            first.restart()
            second = opened(1)
            findings = findings._replace(seed=_FOLLOWS, independence=_APART)
            if first.played(steps, beside=second) != expected:
                first.close()  # a new one shows whether the cause was this one's own past
                if opened(0).played(steps, beside=second) == expected:
                    findings = findings._replace(seed=Finding(False, _CARRIES_STATE))
                else:
                    findings = findings._replace(independence=_sharing(second))
            pairs.append(second.first_step)
    obs, next_obs = map(np.concatenate, zip(*pairs, strict=True))
    return Tried(findings, obs, next_obs, first.envs.dtypes)


def _has_seen_enough(instance: _Instance, seconds: float) -> bool:
    steps = len(instance.trace) - 1
    has_episodes = steps >= USUAL_STEPS and instance.episodes >= ENOUGH_EPISODES
    return has_episodes or steps >= MOST_STEPS or (steps >= LEAST_STEPS and seconds > PLAY_SECONDS)


def _ending(instance: _Instance, max_steps: int | None) -> Finding:
    if max_steps:
        return Finding(True, f"its time limit is {max_steps:,} steps")
    instance.trace, deadline = list(instance.trace), time.monotonic() + ENDING_SECONDS
    while not instance.episodes and len(instance.trace) <= MAX_EPISODE_STEPS:
        if time.monotonic() > deadline or not instance.step(note=False):
            steps = len(instance.trace) - 1
            return Finding(None, f"it has no TimeLimit, and no episode ended in {steps:,} steps")
    if instance.episodes:
        return Finding(True, "it has no TimeLimit, but an episode ended")
    return Finding(
        False,
        f"it has no time limit, and no episode ended in {MAX_EPISODE_STEPS:,} steps. Evaluation "
        "cuts episodes there, and training may log no return; wrap it in "
        "gymnasium.wrappers.TimeLimit",
    )


def _changed(instance: _Instance) -> list[str]:
    def move() -> None:
        instance.restart()
        instance.played(LEAST_STEPS)

    return changed_by(move, instance.envs.first)


def _sharing(instance: _Instance) -> Finding:
    shared = _changed(instance) or ["something outside them, such as a file, a server or a library"]
    remedy = _OWN_GENERATOR if is_generator(shared[0]) else "keep that on self"
    return Finding(
        False, f"its instances share {' and '.join(shared[:3])}, {_NEIGHBOURS}; {remedy}"
    )


def _unrepeatable(
    findings: Findings, first: _Instance, opened: Callable[[int], _Instance], expected: list[bytes]
) -> Findings:
    """Tells the causes apart by what it changes, and by what new instances do."""

    def fresh_one_repeats(key: int) -> bool:
        with closing(opened(key)) as instance:
            return instance.played(len(expected) - 1) == expected

    shared = _changed(first)
    first.close()
    if not any(map(is_generator, shared)) and fresh_one_repeats(0):
        if repeats := fresh_one_repeats(1):
            why = (
                "it ignores the seed of reset and carries state from one episode to the next, such "
                "as a generator, so every new instance plays the same episodes. All members train "
                f"on those, and intervals are too narrow; {_OWN_GENERATOR}"
            )
        else:
            why = _CARRIES_STATE
        return findings._replace(seed=Finding(False, why), repeats=repeats)
    if not shared:
        why = f"it ignores the seed of reset, {_NOT_REPEATABLE}; {_OWN_GENERATOR}"
    elif is_generator(shared[0]):
        why = (
            f"it draws from {shared[0]} and not from its seed, {_NOT_REPEATABLE}; {_OWN_GENERATOR}"
        )
    else:
        names, remedy = " and ".join(shared[:3]), "keep that on self, and set it in reset"
        why = f"its instances share {names}, {_NEIGHBOURS}; {remedy}"
    return findings._replace(seed=Finding(False, why))
