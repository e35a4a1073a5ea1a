"""What an algorithm needs to know of Gymnasium spaces.

Algorithms see an observation as one flat float vector. They give a discrete action as an index
from 0, and a continuous one as a flat vector in [-1, 1]. Other actions are nested as their space
is, with a flat vector of indices for an array of whole numbers. `fnrl.envs` does the translating.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from torch import Tensor

from fnrl.core.errors import FnrlError

LARGEST_BOUND = 1e18  # wider bounds stand for "unbounded", and their range overflows when squared
LEAST_SIDE = 8
MOST_CHOICES = 65_536  # of all the arrays of whole numbers in an action together
LEAF_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)

Path = tuple[str | int, ...]


class Actions(NamedTuple):
    """`size` is the number of choices if `discrete`, and otherwise of entries."""

    size: int
    discrete: bool

    @property
    def reals(self) -> int:
        return 0 if self.discrete else self.size


@dataclass(frozen=True)
class Structured:
    """Actions of several parts. A policy's sample holds them flat: all the indices, then the reals.

    Attributes:
        counts: the number of choices of each whole-number entry.
        reals: the number of other entries.
        described: stands for the space, which has no hash.
    """

    counts: tuple[int, ...]
    reals: int
    described: str
    space: spaces.Space = field(compare=False)

    @property
    def size(self) -> int:
        """A logit for each choice, and a mean for each real."""
        return sum(self.counts) + self.reals

    @property
    def discrete(self) -> bool:
        return not self.reals

    def nested(self, indices: Tensor, reals: Tensor) -> Any:
        """The action as algorithms give it, from `[..., len(counts)]` and `[..., reals]`."""
        parts, rest = {}, {False: indices, True: reals}
        for path, leaf in space_leaves(self.space):
            kind, size = is_real(leaf), math.prod(leaf.shape)
            entries, rest[kind] = rest[kind][..., :size], rest[kind][..., size:]
            parts[path] = entries[..., 0] if isinstance(leaf, spaces.Discrete) else entries
        return nested(self.space, parts)


def one_line(value: object) -> str:
    """`str(value)` without line breaks, which NumPy puts into the bounds of a large space."""
    return " ".join(str(value).split())


def describe_place(path: Path) -> str:
    """A part of an observation as a user would index it: `observation['inner'][0]`."""
    return "observation" + "".join(f"[{name!r}]" for name in path)


def space_leaves(space: spaces.Space, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The parts of a nested space with their paths, in the order of the space."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for name, part in parts:
            yield from space_leaves(part, (*path, name))
    else:
        yield path, space


def nested(space: spaces.Space, values: Mapping[Path, Any], path: Path = ()) -> Any:
    """A value for each of those parts, in dicts and tuples as `space` has them."""
    if isinstance(space, spaces.Dict):
        return {name: nested(part, values, (*path, name)) for name, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(nested(part, values, (*path, i)) for i, part in enumerate(space.spaces))
    return values[path]


def observation_leaves(space: spaces.Space) -> Iterator[tuple[Path, spaces.Space]]:
    """The parts of an observation, in the order of the flat vector."""
    for path, leaf in space_leaves(space):
        if not isinstance(leaf, LEAF_SPACES):
            raise FnrlError(
                f"{describe_place(path)} is a {type(leaf).__name__} space, which has no fixed-size "
                "encoding; wrap the environment to give Box, Discrete, MultiDiscrete or "
                "MultiBinary values"
            )
        yield path, leaf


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


def is_real(leaf: spaces.Space) -> bool:
    return isinstance(leaf, spaces.Box) and np.issubdtype(leaf.dtype, np.floating)


def choice_ranges(leaf: Any) -> list[tuple[int, int]]:
    """For each whole-number entry of a part of an action: its lowest value, and how many it has."""
    if is_real(leaf):
        return []
    if isinstance(leaf, spaces.MultiBinary):
        return [(0, 2)] * math.prod(leaf.shape)
    if isinstance(leaf, spaces.Box):
        lows, highs = (map(int, bound.ravel().tolist()) for bound in (leaf.low, leaf.high))
        return [(low, high - low + 1) for low, high in zip(lows, highs, strict=True)]
    counts = leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec
    return list(zip(np.ravel(leaf.start).tolist(), np.ravel(counts).tolist(), strict=True))


def choice_counts(space: spaces.Space) -> tuple[int, ...]:
    """How many values each whole-number entry of an action has, in the order of the space."""
    return tuple(count for _, leaf in space_leaves(space) for _, count in choice_ranges(leaf))


def describe_actions(space: spaces.Space) -> Actions:
    """The kind and size of a Discrete or bounded Box action space. Others are refused."""
    if isinstance(space, spaces.Discrete):
        return Actions(int(space.n), discrete=True)
    if not is_real(space):
        raise FnrlError(
            f"the action space {one_line(space):.200} is neither Discrete nor a floating-point "
            "Box; use PPO or TRPO, which also take MultiDiscrete, MultiBinary, an integer Box, "
            "and a Tuple or Dict"
        )
    assert isinstance(space, spaces.Box)
    if not np.all(np.abs(np.array([space.low, space.high], np.float64)) < LARGEST_BOUND):
        raise FnrlError(
            f"the action space {one_line(space)} is unbounded, but actions are scaled from "
            "[-1, 1] to its bounds; give the environment finite bounds"
        )
    return Actions(math.prod(space.shape), discrete=False)


def describe_any_actions(space: spaces.Space) -> Actions | Structured:
    if isinstance(space, spaces.Discrete) or is_real(space):
        return describe_actions(space)
    check_action_space(space)
    reals = sum(math.prod(leaf.shape) for _, leaf in space_leaves(space) if is_real(leaf))
    return Structured(choice_counts(space), reals, one_line(space), space)


def check_action_space(space: spaces.Space) -> None:
    parts = [leaf for _, leaf in space_leaves(space)]
    if not parts or not all(isinstance(p, LEAF_SPACES) and all(p.shape or ()) for p in parts):
        raise FnrlError(
            f"the action space {one_line(space):.200} is not supported; wrap the environment to "
            "take Discrete, Box, MultiDiscrete or MultiBinary actions, or a Tuple or Dict of those"
        )
    for part in filter(is_real, parts):
        describe_actions(part)
    arrays = (part for part in parts if not isinstance(part, spaces.Discrete))
    if (choices := sum(sum(choice_counts(part)) for part in arrays)) > MOST_CHOICES:
        raise FnrlError(
            f"the entries of the action space {one_line(space):.200} have {choices:,} values in "
            f"all, and a policy has an output for each; keep within {MOST_CHOICES:,}, or use a "
            "floating-point Box"
        )


def check_spaces(observation_space: spaces.Space, action_space: spaces.Space) -> None:
    """Refuse spaces that no algorithm can use."""
    if observation_size(observation_space) == 0:
        raise FnrlError("the observation space is empty; give it at least one entry")
    check_action_space(action_space)
