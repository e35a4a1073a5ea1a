"""A tree of sums: drawing a leaf in proportion to its value, and changing one, cost O(log n).

A tree is its levels from the root down, each `[nodes + 1, WIDTH]`. A row holds the totals of one
node's children, and the spare last row takes masked writes. A total is always summed afresh from
its children, so rounding errors do not build up.
"""

import math

import torch
from torch import Tensor

from fnrl.core import random
from fnrl.data.replay import Put

BITS = 4
WIDTH = 2**BITS
Tree = tuple[Tensor, ...]


def empty_tree(leaves: int, most_leaves: int) -> Tree:
    """Its depth suits `most_leaves`, so that a wider one can continue from it."""
    depth = max(1, math.ceil((most_leaves - 1).bit_length() / BITS))
    nodes = (math.ceil(leaves / WIDTH**height) for height in range(depth, 0, -1))
    return tuple(torch.zeros(count + 1, WIDTH) for count in nodes)


def total(tree: Tree) -> Tensor:
    return tree[0][0].sum()


def with_values(tree: Tree, leaf: Tensor, value: Tensor, where: Tensor, put: Put) -> Tree:
    """With `value` `[N]` at each `leaf` `[N]` that has `where` set. Those must all differ."""
    levels = []
    for level in reversed(tree):
        node = torch.where(where, leaf >> BITS, len(level) - 1)
        levels.append(put(level, (node, leaf & WIDTH - 1), torch.where(where, value, 0.0)))
        leaf, value = node, levels[-1][node].sum(-1)
    return tuple(reversed(levels))


def draw(tree: Tree, key: Tensor, count: int, filled: Tensor) -> tuple[Tensor, Tensor]:
    """`[count]` independent leaves among the first `filled`, and their values.

    Each level has a uniform number of its own, since float32 cannot tell a million leaves apart.
    """
    uniform = random.uniform(key, (len(tree), count))
    node, children = key.new_zeros(count), torch.arange(WIDTH, device=key.device)
    earlier = (children[:, None] <= children).to(uniform.dtype)  # a product is quicker than cumsum
    for depth, level in enumerate(tree):
        running = (level[node] if depth else level[:1]) @ earlier
        child = (running < (uniform[depth] * running[:, -1])[:, None]).to(uniform.dtype).sum(-1)
        last = (filled - 1) >> BITS * (len(tree) - 1 - depth)
        node = (node * WIDTH + child.long()).minimum(last)
    return node, tree[-1][node >> BITS, node & WIDTH - 1]
