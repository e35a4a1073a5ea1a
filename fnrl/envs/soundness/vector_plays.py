"""Plays a `Batched` environment before anything is compiled. One vector is open at a time."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor

from fnrl.core import random
from fnrl.core.spaces import Path
from fnrl.core.tree import take, tree_map
from fnrl.envs.codecs import random_action
from fnrl.envs.masks.reading import needs_entry
from fnrl.envs.soundness.traces import MOST_STEPS, Trace
from fnrl.envs.trial_policies import TrialPolicy, TrialPolicyFactory
from fnrl.envs.vector.batch import VectorBatch

Enough = Callable[["Play", float], bool]  # also takes the seconds since the first step


class Play(NamedTuple):
    """What a vector gave, with one environment for each key.

    Attributes:
        env: the vector itself, closed by now.
        seen: the observations that were acted on, each `[environments, features]`.
        given: all that it gave at the start and in each step, with a row for each environment.
        ended: for each step, whether each environment's episode ended.
        first_step: the observations before and after it.
    """

    name: str
    env: Any
    spaces: tuple[Space, Space]
    trial_policy: TrialPolicy
    max_steps: int | None
    dtypes: dict[Path, str]
    seen: list[np.ndarray]
    given: list[np.ndarray]
    ended: list[np.ndarray]
    first_step: list[np.ndarray]

    @property
    def steps(self) -> int:
        return len(self.ended)

    def of(self, index: int) -> Trace:
        return [rows[index] for rows in self.given]

    def episodes(self) -> int:
        """Those of the first environment."""
        return sum(int(ended[0]) for ended in self.ended)


def play(
    make: Callable[[list[int]], Any],
    make_policy: TrialPolicyFactory,
    keys: Sequence[int],
    steps: int | Enough,
    strays_from: float = math.inf,
) -> Play:
    """All act alike, but for the first environment from the step `strays_from` on."""
    with closing(VectorBatch(make, torch.tensor(keys), 1)) as envs:
        library, trial_policy, obs = envs.library, make_policy(*envs.spaces), _rows(envs.observe())
        if trial_policy.mask and trial_policy.mask.is_added:
            raise needs_entry(library.name)
        about = (
            library.name,
            library.env,
            envs.spaces,
            trial_policy,
            library.time_limit(),
            envs.dtypes,
        )
        found = Play(*about, [obs], [obs], [], [obs, obs])
        drawn, began = random_action(envs.spaces[1], (MOST_STEPS, 2, 1), random.key(0)), 0.0
        while not (
            found.steps >= steps
            if isinstance(steps, int)
            else found.steps and steps(found, time.monotonic() - began)
        ):
            if trial_policy.is_free and found.steps:
                which = [int(found.steps >= strays_from)] + [0] * (len(keys) - 1)
                both = take(drawn, found.steps % MOST_STEPS)
                action = tree_map(lambda x, which=which: x[which], both)
            elif (action := trial_policy.act(envs.observe())) is None:
                break
            _step(envs, action, found)
            began = began or time.monotonic()  # the first may have had to warm up
        if not library.resets_itself and len(keys) > 1:
            envs.restart(torch.arange(len(keys)) == 1)
        return found


def _step(envs: VectorBatch, action: Any, found: Play) -> None:
    next_obs, reward, terminated, truncated = map(_rows, envs.step(action, None))
    if not found.steps:
        found.first_step[1] = next_obs
    found.seen.append(obs := _rows(envs.observe()))
    found.given.append(np.column_stack([obs, reward, terminated, truncated]))
    found.ended.append(terminated | truncated)


def _rows(values: Tensor) -> np.ndarray:
    return values[:, 0].numpy(force=True).copy()
