"""Networks for several tasks, in which each pair of tasks shares a block of layers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from fnrl.core import random
from fnrl.core.tree import stack
from fnrl.nets.mlp import ACTIVATIONS, MLP
from fnrl.nets.net import Net, Weights

Parts = dict[str, dict[str, Net]]
"""`first`, `private` and `top` by task; and, if there are several tasks, `shared` by pair."""


@dataclass(frozen=True)
class Block:
    """Parallel MLPs on one input, each ending in the activation, with their outputs joined.

    Weights are named as an MLP's, and lead with `[heads]`.
    """

    sizes: tuple[int, ...]
    activation: str
    heads: int = 1

    @property
    def outputs(self) -> int:
        return self.heads * self.sizes[-1]

    def init(self, key: Tensor) -> Weights:
        return stack([self._head.init(random.fold_in(key, head)) for head in range(self.heads)])

    def apply(self, weights: Weights, x: Tensor) -> Tensor:
        out = torch.func.vmap(self._head.apply, in_dims=(0, None))(weights, x)
        return ACTIVATIONS[self.activation](out).movedim(0, -2).flatten(-2)

    @property
    def _head(self) -> MLP:
        return MLP(self.sizes, self.activation, output_gain=math.sqrt(2))


def init_parts(
    key: Tensor, features: Mapping[str, int], block: Block, tops: dict[str, Net]
) -> Parts:
    """New layers beneath `tops`, each of which reads the outputs of `len(tops)` blocks."""

    def new(architecture: Block, part: str, name: str) -> Net:
        return Net.init(architecture, random.fold_in(random.fold_in(key, part), name))

    parts = {
        "first": {
            task: new(Block((inputs, block.sizes[0]), block.activation), "first", task)
            for task, inputs in features.items()
        },
        "private": {task: new(block, "private", task) for task in features},
        "top": tops,
    }
    pairs = [_pair(*indices) for indices in combinations(range(len(tops)), 2)]
    shared = {pair: new(block, "shared", pair) for pair in pairs}
    return parts | {"shared": shared} if shared else parts


def apply_parts(parts: Parts, task: str, obs: Tensor) -> Any:
    """One task's output for `obs` `[..., features]`. Tasks are numbered in order of name.

    x = first(obs),    out = top(private(x), shared[task, other](x) for each other task)
    """
    number = sorted(parts["top"]).index(task)
    others = (other for other in range(len(parts["top"])) if other != number)
    blocks = [parts["private"][task], *(parts["shared"][_pair(number, other)] for other in others)]
    x = parts["first"][task](obs)
    return parts["top"][task](*(block(x) for block in blocks))


def _pair(one: int, other: int) -> str:
    return f"{min(one, other)}-{max(one, other)}"
