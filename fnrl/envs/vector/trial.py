"""Tries a `Batched` environment before anything is compiled."""

import warnings
from collections.abc import Callable
from contextlib import closing
from typing import Any, NamedTuple

import torch
from gymnasium import Space
from torch import Tensor

from fnrl.core.spaces import Path
from fnrl.envs.masks.reading import needs_entry
from fnrl.envs.pilots import Pilot
from fnrl.envs.vector.batch import VectorBatch


class Trial(NamedTuple):
    """`obs`, `next_obs` and `restarted`, after a partial reset, are `[2, features]`."""

    name: str
    spaces: tuple[Space, Space]
    max_steps: int | None
    dtypes: dict[Path, str]
    obs: Tensor
    next_obs: Tensor
    restarted: Tensor


def try_batched(make: Callable[[list[int]], Any], pilot: Pilot) -> Trial:
    """It runs twice, and the second environment must not notice that the first's seed changed."""
    trial, other = (_trial(make, pilot, torch.tensor([key, 1])) for key in (0, 2))
    if not all(
        ours[1].equal(theirs[1]) for ours, theirs in zip(trial[-3:], other[-3:], strict=True)
    ):
        warnings.warn(
            f"the environments of {trial.name} do not each follow their own seed, so the members "
            "of a shard share one generator, and a member's results change with its neighbours; "
            "if it can, seed each environment from its entry of `seeds`",
            RuntimeWarning,
            stacklevel=1,
        )
    return trial


def _trial(make: Callable[[list[int]], Any], pilot: Pilot, keys: Tensor) -> Trial:
    with closing(VectorBatch(make, keys, 1)) as envs:
        obs, library = envs.observe().clone(), envs.library
        act, mask, _ = pilot(*envs.spaces)
        if mask and mask.is_added:
            raise needs_entry(library.name)
        next_obs = obs if (action := act(obs)) is None else envs.step(action, None).next_obs
        if not library.resets_itself:
            envs.restart(torch.tensor([False, True]))
        seen = (x[:, 0] for x in (obs, next_obs, envs.observe()))
        return Trial(library.name, envs.spaces, library.time_limit(), envs.dtypes, *seen)
