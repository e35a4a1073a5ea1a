"""Adds the mask of `info`, or of an `action_masks` method, to the end of each observation."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper
from torch import Tensor

from fnrl.core.errors import FnrlError
from fnrl.core.masks import ENTRY
from fnrl.core.spaces import Path, choice_counts, is_real, one_line, space_leaves
from fnrl.envs.codecs import part_at
from fnrl.envs.gymnasium.maker import close_env
from fnrl.envs.tensor.env import TensorEnv

METHOD = "action_masks"
NO_MASK = (
    f"action_mask=True, but the environment gives no mask; give one as info[{ENTRY!r}] in reset "
    f"and step, as the entry {ENTRY!r} of a Dict observation, or by a method {METHOD}()"
)


def flat_mask(mask: Any, space: spaces.Space, batch_axes: int = 0) -> Any:
    """`[..., choices]` flags. `mask` is flat, or has a part for each part or entry of the action.

    They are tensors if `mask` holds those, and otherwise NumPy arrays.
    """
    size = sum(choice_counts(space))
    try:
        pieces = _pieces(mask, space)
        join: Any = torch.cat if isinstance(pieces[0], Tensor) else np.concatenate
        flat = join([x.reshape(*x.shape[:batch_axes], -1) != 0 for x in pieces], -1)
    except (TypeError, ValueError, LookupError):
        flat = None
    if flat is None or flat.shape[-1] != size:
        raise FnrlError(
            f"an action mask needs {size} flags, one for each choice of {one_line(space):.200} "
            f"(two for a binary entry); got {one_line(mask):.120}"
        )
    return flat


def _pieces(mask: Any, space: spaces.Space | None = None) -> list[Any]:
    if isinstance(mask, Mapping) and space is not None:
        discrete = (path for path, leaf in space_leaves(space) if not is_real(leaf))
        return [piece for path in discrete for piece in _pieces(part_at(mask, path))]
    if isinstance(mask, list | tuple) and not all(map(np.isscalar, mask)):
        is_tuple = isinstance(space, spaces.Tuple) and len(space) == len(mask)
        subspaces: Any = space if is_tuple else [None] * len(mask)
        parts = zip(mask, subspaces, strict=True)
        return [piece for part in parts if part[0] is not None for piece in _pieces(*part)]
    if isinstance(mask, Tensor):
        return [mask]
    values = np.asarray(mask, float)
    if not values.min() >= 0:  # as in a mask that is meant to be added to the logits
        raise FnrlError("an action mask must hold 1 for a legal choice and 0 for an illegal one")
    return [values]


def _with_flags(observation_space: spaces.Space, action_space: spaces.Space) -> spaces.Tuple:
    return spaces.Tuple([observation_space, spaces.MultiBinary(sum(choice_counts(action_space)))])


def make_masked(make: Callable[[], Any]) -> Any:
    env = make()
    if not isinstance(env, VectorEnv):
        return _Single(env)
    if isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
        return _Vector(env)
    close_env(env)
    raise needs_entry(type(env.unwrapped).__name__)


def unwrapped_paths(by_path: Mapping[Path, str]) -> dict[Path, str]:
    """From the parts of a masked observation, to those of the user's own."""
    return {path[1:]: value for path, value in by_path.items() if path[0] == 0}


def needs_entry(name: str) -> FnrlError:
    return FnrlError(
        f"{name} steps many environments at once, so it must give its action mask as the entry "
        f"{ENTRY!r} of a Dict observation"
    )


class _Single(gym.Wrapper):
    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.observation_space = _with_flags(env.observation_space, env.action_space)
        self._method = env.get_wrapper_attr(METHOD) if env.has_wrapper_attr(METHOD) else None
        self._all = np.ones(sum(choice_counts(env.action_space)), bool)

    def reset(self, **how: Any) -> Any:
        obs, info = self.env.reset(**how)
        return (obs, self._mask(info)), info

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        is_needless = terminated or (truncated and not self._method and ENTRY not in info)
        mask = self._all if is_needless else self._mask(info)
        return (obs, mask), reward, terminated, truncated, info

    def _mask(self, info: Any) -> np.ndarray:
        mask = self._method() if self._method else info.get(ENTRY)
        if mask is None:
            raise FnrlError(NO_MASK)
        if type(mask) is np.ndarray and mask.shape == self._all.shape and mask.dtype.kind in "bu":
            return mask != 0
        return flat_mask(mask, self.action_space)


class _Vector(VectorWrapper):
    """Of Gymnasium's own kind, whose `info` covers only the environments that a call has moved."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        given = env.single_observation_space, env.single_action_space
        self.single_observation_space = _with_flags(*given)
        self._has_method = all(env.unwrapped.call("has_wrapper_attr", METHOD))
        self._masks = np.ones((env.num_envs, sum(choice_counts(env.single_action_space))), bool)

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        moved = (options or {}).get("reset_mask", np.ones(self.num_envs, bool))
        obs, info = self.env.reset(seed=seed, options=options)
        return (obs, self._read(info, moved, moved)), info

    def step(self, actions: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(actions)
        self._masks[:] = True
        masks = self._read(info, ~terminated, ~terminated & ~truncated)
        return (obs, masks), reward, terminated, truncated, info

    def _read(self, info: Any, wanted: np.ndarray, needed: np.ndarray) -> np.ndarray:
        base: Any = self.env.unwrapped
        given = base.call(METHOD) if self._has_method else info.get(ENTRY)
        present = wanted & (self._has_method or info.get(f"_{ENTRY}", False))
        if (needed & ~present).any():
            raise FnrlError(NO_MASK)
        for index in np.flatnonzero(present).tolist():
            self._masks[index] = flat_mask(_row(given, index), self.single_action_space)
        return self._masks


def _row(batch: Any, index: int) -> Any:
    if isinstance(batch, dict):
        return {name: _row(part, index) for name, part in batch.items()}
    return batch[index]


@dataclass(frozen=True)
class MaskedTensorEnv(TensorEnv):
    """For one with a method `action_masks(state)`."""

    env: Any

    def __post_init__(self) -> None:
        if not hasattr(self.env, METHOD):
            raise FnrlError(
                f"action_mask=True, but {type(self.env).__name__} gives no mask; give one as the "
                f"entry {ENTRY!r} of a Dict observation, or by a method {METHOD}(state)"
            )
        given = self.env.observation_space, self.env.action_space
        vars(self).update(
            observation_space=_with_flags(*given),
            action_space=given[1],
            max_steps=self.env.max_steps,
        )

    def reset(self, key: Tensor) -> Any:
        return self.env.reset(key)

    def observe(self, state: Any) -> Any:
        return self.env.observe(state), flat_mask(self.env.action_masks(state), self.action_space)

    def step(self, state: Any, action: Any, key: Tensor) -> Any:
        return self.env.step(state, action, key)

    def _info(self, state: Any) -> Any:
        return self.env._info(state)
