"""Hypothesis strategies. Their floats are finite and bounded, so that tolerances mean something."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from torch import Tensor

from fnrl.core.tree import flatten
from fnrl.data.transition import Transition

Size = int | st.SearchStrategy[int]
SOME_ROWS = st.integers(1, 12)
A_FEW = st.integers(1, 3)


def tensors(
    shape: Sequence[int] | st.SearchStrategy[tuple[int, ...]],
    low: float = -10.0,
    high: float = 10.0,
    dtype: torch.dtype = torch.float64,
) -> st.SearchStrategy[Tensor]:
    """Tensors with entries from `low` to `high`."""
    shape = shape if isinstance(shape, st.SearchStrategy) else tuple(shape)
    entries = arrays(np.float64, shape, elements=st.floats(low, high, allow_subnormal=False))
    return entries.map(lambda array: torch.tensor(array, dtype=dtype))


@st.composite
def batches(
    draw: st.DrawFn,
    features: int = 3,
    actions: int = 2,
    *,
    discrete: bool = False,
    rows: Size = SOME_ROWS,
    dtype: torch.dtype = torch.float64,
) -> Transition:
    """Unrelated transitions `[rows, ...]`, as replay gives them.

    `actions` is the number of choices if `discrete`, and otherwise the size of an action.
    """
    return _transitions(draw, (_size(draw, rows),), features, actions, discrete, dtype)


@st.composite
def trajectories(
    draw: st.DrawFn,
    features: int = 3,
    actions: int = 2,
    *,
    discrete: bool = False,
    steps: Size = SOME_ROWS,
    num_envs: Size = A_FEW,
    dtype: torch.dtype = torch.float64,
) -> Transition:
    """Rollouts `[steps, num_envs, ...]`: within an episode, `next_obs` is the following `obs`."""
    shape = _size(draw, steps), _size(draw, num_envs)
    rollout = _transitions(draw, shape, features, actions, discrete, dtype)
    ended = (rollout.terminated | rollout.truncated)[:-1, :, None]
    later = torch.where(ended, rollout.obs[1:], rollout.next_obs[:-1])
    return rollout._replace(obs=torch.cat([rollout.obs[:1], later]))


@st.composite
def parameter_trees(
    draw: st.DrawFn, like: Any = None, *, dtype: torch.dtype = torch.float64
) -> Any:
    """Nested dicts and tuples of tensors; or, given `like`, other values for that tree."""
    if like is not None:
        parts, structure = flatten(like)
        return structure.unflatten([draw(tensors(part.shape, dtype=part.dtype)) for part in parts])
    leaf = tensors(array_shapes(min_dims=0, max_dims=2, max_side=4), dtype=dtype)
    branch = leaf | st.tuples(leaf, leaf) | st.fixed_dictionaries({"weight": leaf, "bias": leaf})
    return draw(st.dictionaries(st.sampled_from("abc"), branch, min_size=1))


def _size(draw: st.DrawFn, size: Size) -> int:
    return size if isinstance(size, int) else draw(size)


def _transitions(
    draw: st.DrawFn,
    shape: tuple[int, ...],
    features: int,
    actions: int,
    discrete: bool,
    dtype: torch.dtype,
) -> Transition:
    choices = arrays(np.int64, shape, elements=st.integers(0, actions - 1)).map(torch.tensor)
    flags = arrays(np.bool_, shape).map(torch.tensor)
    observations = tensors((*shape, features), dtype=dtype)
    return Transition(
        obs=draw(observations),
        action=draw(choices if discrete else tensors((*shape, actions), -1, 1, dtype)),
        reward=draw(tensors(shape, dtype=dtype)),
        next_obs=draw(observations),
        terminated=draw(flags),
        truncated=draw(flags),
        extras={},
    )
