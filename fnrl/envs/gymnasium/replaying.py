"""Brings one member's environments back to where they were, by repeating their episodes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fnrl.envs.gymnasium.groups import Destination, Group, SameStepVector


def repeat_episodes(
    group: Group,
    rows: Destination,
    seeds: Sequence[int],
    length: np.ndarray,
    actions: Sequence[Any],
    *,
    is_shaped: bool,
    mid_step: bool,
) -> np.ndarray:
    """Repeat episodes of `length` `[E]` steps, and say which ones ended too soon.

    A vector steps all its environments together. So shorter episodes begin later, and all
    arrive on the last step; what an environment does before it begins is discarded.

    Args:
        actions: as many steps as the longest episode has.
        is_shaped: whether an ending may be only that of a life.
        mid_step: leave out the resets that follow the last step.
    """
    if isinstance(group, SameStepVector):
        return np.ones_like(rows.terminated)
    lost = np.zeros_like(rows.terminated)
    group.reset(dict(enumerate(seeds)), rows)
    for remaining, action in zip(reversed(range(len(actions))), actions, strict=True):
        group.step(action, rows)
        if mid_step and not remaining:
            break
        done, has_begun = rows.terminated | rows.truncated, length > remaining
        lives = np.zeros_like(done)
        for index in np.flatnonzero(done & has_begun).tolist() if is_shaped else ():
            lives[index] = not group.task_episode(index)[1]
        lost |= done & has_begun & ~lives
        if again := np.flatnonzero(done & ~lives | (length == remaining)).tolist():
            group.reset({index: seeds[index] for index in again}, rows)
        if lives.any():
            group.reset(dict.fromkeys(np.flatnonzero(lives).tolist()), rows)
    return lost
