"""What an algorithm needs to know of Gymnasium spaces.

Algorithms see an observation as one flat float vector. They give a discrete action as an index
from 0, and a continuous one as a flat vector in [-1, 1]. `fnrl.envs` does the translating.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from fnrl.core.errors import FnrlError

LARGEST_BOUND = 1e18  # wider bounds stand for "unbounded", and their range overflows when squared
LEAST_SIDE = 8
LEAF_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)

Path = tuple[str | int, ...]


class Actions(NamedTuple):
    """`size` is the number of choices if `discrete`, and otherwise of entries."""

    size: int
    discrete: bool


def one_line(value: object) -> str:
    """`str(value)` without line breaks, which NumPy puts into the bounds of a large space."""
    return " ".join(str(value).split())


def describe_place(path: Path) -> str:
    """A part of an observation as a user would index it: `observation['inner'][0]`."""
    return "observation" + "".join(f"[{name!r}]" for name in path)


def observation_leaves(space: spaces.Space, path: Path = ()) -> Iterator[tuple[Path, spaces.Space]]:
    """The parts of a nested space with their paths, in the order of the flat vector."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for name, part in parts:
            yield from observation_leaves(part, (*path, name))
    elif isinstance(space, LEAF_SPACES):
        yield path, space
    else:
        raise FnrlError(
            f"{describe_place(path)} is a {type(space).__name__} space, which has no fixed-size "
            "encoding; wrap the environment to give Box, Discrete, MultiDiscrete or MultiBinary "
            "values"
        )


def observation_spans(space: spaces.Space) -> Iterator[tuple[Path, Any, slice]]:
    """Those parts again, each with its place in the flat vector."""
    start = 0
    for path, leaf in observation_leaves(space):
        yield path, leaf, slice(start, start := start + int(spaces.flatdim(leaf)))


def is_image(leaf: Any) -> bool:
    """An array of three or four axes; or of two, if it holds bytes or is no small table."""
    if not isinstance(leaf, spaces.Box | spaces.MultiBinary) or 0 in leaf.shape:
        return False
    if len(leaf.shape) == 2:
        return np.dtype(leaf.dtype).itemsize == 1 or min(leaf.shape) >= LEAST_SIDE
    return len(leaf.shape) in (3, 4)


def observation_size(space: spaces.Space) -> int:
    """The length of the flat vector: Box entries as they are, and discrete values one-hot."""
    return sum(int(spaces.flatdim(leaf)) for _, leaf in observation_leaves(space))


def describe_actions(space: spaces.Space) -> Actions:
    """The kind and size of a Discrete or bounded Box action space. Others are refused."""
    if isinstance(space, spaces.Discrete):
        return Actions(int(space.n), discrete=True)
    if not isinstance(space, spaces.Box) or not np.issubdtype(space.dtype, np.floating):
        raise FnrlError(
            f"the action space {one_line(space)} is not supported; "
            "wrap the environment to take Discrete or floating-point Box actions"
        )
    if not np.all(np.abs(np.array([space.low, space.high], np.float64)) < LARGEST_BOUND):
        raise FnrlError(
            f"the action space {one_line(space)} is unbounded, but actions are scaled from "
            "[-1, 1] to its bounds; give the environment finite bounds, and drop any ClipAction"
        )
    return Actions(math.prod(space.shape), discrete=False)


def check_spaces(observation_space: spaces.Space, action_space: spaces.Space) -> None:
    """Refuse spaces that no algorithm can use. A Dict of actions suits multi-stage tasks."""
    if observation_size(observation_space) == 0:
        raise FnrlError("the observation space is empty; give it at least one entry")
    is_dict = isinstance(action_space, spaces.Dict) and len(action_space) > 0
    for part in action_space.values() if is_dict else [action_space]:  # type: ignore[attr-defined]
        describe_actions(part)
