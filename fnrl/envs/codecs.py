"""Translation between an environment's raw values and the flat ones that algorithms use.

The same code serves tensors and NumPy arrays, with any leading batch axes.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from fnrl.core import random
from fnrl.core.errors import FnrlError
from fnrl.core.spaces import (
    MOST_CHOICES,
    Path,
    check_action_space,
    choice_counts,
    choice_ranges,
    describe_place,
    is_real,
    nested,
    observation_leaves,
    space_leaves,
)
from fnrl.core.tree import tree_map

Codec = Callable[[Any], Any]
_ARRAYS = np.ndarray, Tensor, np.lib.mixins.NDArrayOperatorsMixin


def observation_encoder(space: spaces.Space, dtype: torch.dtype | None = None) -> Codec:
    """From values nested as `space` is, to `[..., features]` in `dtype` or else torch's default.

    Box and MultiBinary entries are flattened, and discrete values become one-hot. Parts are joined
    in the order of the space. The result shares no memory with the observation.
    """
    parts = [(path, _leaf_encoder(path, leaf)) for path, leaf in observation_leaves(space)]
    return lambda obs: _join([encode(part_at(obs, path)) for path, encode in parts], dtype)


def action_decoder(space: spaces.Space) -> Codec:
    """From indices `[...]` or vectors `[..., size]`, to members of `space`, `[..., *shape]`.

    Whole numbers:  index + the lowest value
    Real numbers:   clip((low + high) / 2 + action * (high - low) / 2, low, high)
    """
    check_action_space(space)
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = {path: action_decoder(leaf) for path, leaf in space_leaves(space)}
        return lambda action: nested(space, {p: f(part_at(action, p)) for p, f in parts.items()})
    if isinstance(space, spaces.Discrete):
        start, dtype = int(space.start), np.dtype(space.dtype)
        return lambda index: _cast(_array(index) + start, dtype)
    if isinstance(space, spaces.Box) and is_real(space):
        return _BoxDecoder(space)
    return partial(_whole_numbers, space, [start for start, _ in choice_ranges(space)])


def _whole_numbers(space: Any, starts: list[int], indices: Any) -> Any:
    is_tensor = isinstance(indices, Tensor)
    values = indices + (torch.tensor(starts, device=indices.device) if is_tensor else starts)
    return _cast(values.reshape((*values.shape[:-1], *space.shape)), np.dtype(space.dtype))


def part_at(obs: Any, path: Path) -> Any:
    """The leaf of a nested observation that `path` names."""
    for name in path:
        obs = obs[name]
    return obs


def given_dtypes(space: spaces.Space, obs: Any) -> dict[Path, str]:
    """The name of the dtype in which each part of `obs` really came."""
    parts = {path: _array(part_at(obs, path)) for path, _ in observation_leaves(space)}
    return {path: str(part.dtype).removeprefix("torch.") for path, part in parts.items()}


def numpy_float(dtype: torch.dtype | None = None) -> type[np.floating]:
    """The NumPy type for `dtype`, or else for torch's default."""
    return np.float64 if (dtype or torch.get_default_dtype()) == torch.float64 else np.float32


def all_finite(values: np.ndarray) -> bool:
    return 0 not in np.isfinite(values).tobytes()  # much quicker than `.all()`


def neutral_if_not_finite(action: Any) -> Any:
    """A diverged member's arrays, as actions that any environment takes."""
    if not isinstance(action, np.ndarray):
        return tree_map(neutral_if_not_finite, action)
    if action.dtype.kind != "f" or all_finite(action):
        return action
    return np.where(np.isfinite(action), action, 0)


class _BoxDecoder:
    """The bridge calls this on every step, so it spends as few array operations as it can."""

    def __init__(self, space: spaces.Box) -> None:
        low, high = space.low.astype(np.float64), space.high.astype(np.float64)
        terms = np.array([(low + high) / 2, (high - low) / 2, low, high], space.dtype)
        self.shape, self.dtype = space.shape, terms.dtype
        self.rescales = not (np.all(low == -1) and np.all(high == 1))
        self.uniform = len(np.unique(low)) == len(np.unique(high)) == 1
        if self.uniform:
            terms = terms.reshape(4, -1)[:, 0]
        self.numbers, self.arrays = terms.tolist(), [np.asarray(term) for term in terms]

    def __call__(self, action: Any) -> Any:
        raw = _cast(_array(action), self.dtype)
        if len(self.shape) != 1:
            raw = raw.reshape((*raw.shape[:-1], *self.shape))
        centre, radius, low, high = self._terms(raw)
        if self.rescales:
            raw = raw * radius + centre
        if isinstance(raw, Tensor):
            return raw.clamp(low, high)
        return _array(np.minimum(np.maximum(raw, low), high))

    def _terms(self, beside: Any) -> Any:
        if not isinstance(beside, Tensor):
            return self.arrays
        if self.uniform:
            return self.numbers
        return torch.tensor(self.numbers, dtype=beside.dtype, device=beside.device).unbind()


def _leaf_encoder(path: Path, leaf: Any) -> Codec:
    shape, size = tuple(leaf.shape), math.prod(leaf.shape)

    def flat(value: Any) -> Any:
        value = _array(value)
        batch_axes = value.ndim - len(shape)
        if batch_axes < 0 or tuple(value.shape[batch_axes:]) != shape:
            raise FnrlError(
                f"{describe_place(path)} has shape {tuple(value.shape)}, but its space has {shape}"
            )
        return value if len(shape) == 1 else value.reshape((*value.shape[:batch_axes], size))

    if isinstance(leaf, spaces.Box | spaces.MultiBinary):
        return flat
    ranges = choice_ranges(leaf)

    def one_hot(value: Any) -> Any:
        value = flat(value)
        arange: Any = np.arange
        if isinstance(value, Tensor):
            arange = partial(torch.arange, device=value.device)
        choices = (arange(start, start + n) for start, n in ranges)
        return _join([value[..., i : i + 1] == each for i, each in enumerate(choices)])

    return one_hot


def _array(value: Any) -> Any:
    return value if isinstance(value, _ARRAYS) else np.asarray(value)


def _cast(value: Any, dtype: np.dtype) -> Any:
    if isinstance(value, Tensor):
        return value.to(getattr(torch, dtype.name))
    return value.astype(dtype, copy=False)


def _join(parts: Sequence[Any], dtype: torch.dtype | None = None) -> Any:
    if isinstance(parts[0], Tensor):
        return torch.cat([part.to(dtype or torch.get_default_dtype()) for part in parts], -1)
    if len(parts) == 1:
        return parts[0].astype(numpy_float(dtype), order="C")
    return np.concatenate(parts, -1, dtype=numpy_float(dtype))


def constant_action(space: spaces.Space, batch: tuple[int, ...]) -> Any:
    """A batch of valid actions in the algorithms' form: the first choice, or a Box's centre."""
    return tree_map(torch.zeros_like, random_action(space, batch, random.key(0)))


def random_action(space: spaces.Space, batch: tuple[int, ...], key: Tensor) -> Any:
    """A batch of uniform actions in the algorithms' form."""

    def drawn(leaf: Any, key: Tensor) -> Tensor:
        if isinstance(leaf, spaces.Discrete):
            return random.randint(key, batch, int(leaf.n))
        if is_real(leaf):
            return random.uniform(key, (*batch, math.prod(leaf.shape)), -1)
        counts = torch.tensor(choice_counts(leaf))
        return random.randint(key, (*batch, len(counts)), MOST_CHOICES) % counts

    keys = {path: random.fold_in(key, ".".join(map(str, path))) for path, _ in space_leaves(space)}
    return nested(space, {path: drawn(leaf, keys[path]) for path, leaf in space_leaves(space)})
