"""Actions of several parts. A policy's sample holds them flat: all the indices, then the reals."""

import math
from dataclasses import dataclass, field
from typing import Any

from gymnasium import spaces
from torch import Tensor

from fnrl.core.spaces import (
    Actions,
    check_action_space,
    choice_counts,
    describe_actions,
    is_real,
    nested,
    one_line,
    space_leaves,
)


@dataclass(frozen=True)
class Structured:
    """`described` stands for the space, which has no hash.

    Attributes:
        counts: the number of choices of each whole-number entry.
        reals: the number of other entries.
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


def describe_any_actions(space: spaces.Space) -> Actions | Structured:
    if isinstance(space, spaces.Discrete) or is_real(space):
        return describe_actions(space)
    check_action_space(space)
    reals = sum(math.prod(leaf.shape) for _, leaf in space_leaves(space) if is_real(leaf))
    return Structured(choice_counts(space), reals, one_line(space), space)
