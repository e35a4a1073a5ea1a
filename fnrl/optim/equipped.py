"""A learner's state when plain Adam will not do: another optimiser, decay, or layers with modes."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fnrl.core.errors import FnrlError
from fnrl.core.losses import call_with_settings
from fnrl.core.tree import flatten, leaves, named_leaves, node, tree_map
from fnrl.nets.module import fixed_names
from fnrl.nets.net import Weights, named_nets
from fnrl.optim.clipping import clip_by_norm
from fnrl.optim.optimizers import Optimizer


@node("optimizer")
@dataclass(frozen=True)
class Equipped:
    """It holds all that a step needs, so code that calls `Learner.step` need not know of it.

    Attributes:
        inner: the optimiser's own state.
        settings: the swept settings of the optimiser, and any `weight_decay`.
        stream: a counter that gives each step a key, or `()`.
        owed: a gradient that the next step adds to its own, by weight; or empty if there never is.
    """

    steps: Tensor
    inner: Any
    settings: dict[str, Tensor]
    stream: Tensor | tuple[()]
    owed: Weights
    optimizer: Optimizer

    @classmethod
    def start(
        cls,
        params: Any,
        optimizer: Optimizer,
        settings: dict[str, Tensor],
        stream: Tensor | tuple[()] = (),
        may_owe: bool = False,
    ) -> "Equipped":
        own = learned(params, params)
        steps = leaves(params)[0].new_zeros((), dtype=torch.int64)
        owed = tree_map(torch.zeros_like, own) if may_owe else {}
        return cls(steps, optimizer.init(own), settings, stream, owed, optimizer)

    def restarted(self, params: Any) -> "Equipped":
        return self.start(params, self.optimizer, self.settings, self.stream, bool(self.owed))

    def step(
        self, params: Any, grads: Any, lr: Tensor | float, max_norm: Tensor | float | None
    ) -> tuple[Any, "Equipped", Tensor]:
        """Decay by `1 - lr weight_decay` (Loshchilov and Hutter 2019), and take the clipped step.

        A buffer moves by the whole of what `gradient` put in its place.
        """
        weights, slopes = learned(params, params), learned(params, grads)
        slopes = tree_map(torch.add, slopes, self.owed) if self.owed else slopes
        slopes, norm = clip_by_norm(slopes, max_norm)
        if "weight_decay" in self.settings or self.optimizer.weight_decay:
            keep = 1 - lr * self.settings.get("weight_decay", self.optimizer.weight_decay)
            weights = tree_map(lambda p: p * keep, weights)
        result = call_with_settings(
            self.optimizer.update, self.settings, weights, slopes, self.inner, lr
        )
        if not isinstance(result, tuple) or len(result) != 2 or not _alike(result[0], weights):
            raise FnrlError("an optimizer's update must return (params, state)")
        triples = zip(_names(params), leaves(params), leaves(grads), strict=True)
        moved = [result[0][name] if name in weights else p - g for name, p, g in triples]
        state = replace(
            self,
            steps=self.steps + 1,
            inner=result[1],
            stream=tree_map(lambda counter: counter + 1, self.stream),
            owed=tree_map(torch.zeros_like, self.owed),
        )
        return flatten(params)[1].unflatten(moved), state, norm


def learned(params: Any, tree: Any) -> Weights:
    """By name, the leaves of `tree` whose like in `params` are neither buffers nor frozen."""
    nets = named_nets(params).values()
    fixed = {net.weights[name] for net in nets for name in fixed_names(net.architecture)}
    triples = zip(_names(params), leaves(params), leaves(tree), strict=True)
    return {name: leaf for name, weight, leaf in triples if weight not in fixed}


def _names(params: Any) -> list[str]:
    return [path.removeprefix("weights.") for path in named_leaves(params)]


def _alike(tree: Any, other: Any) -> bool:
    return flatten(tree)[1] == flatten(other)[1]
