"""Whether an extra loss reaches every network that it depends on."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fnrl.core.tree import flatten, leaves
from fnrl.nets.modes import training_of
from fnrl.optim.learner import named_learners


class ExtraReach:
    """By their paths: the learners that the loss `needs`, and those `stepped` down it."""

    def __init__(self) -> None:
        self.needs: set[str] = set()
        self.stepped: set[str] = set()

    def follow(self, extra_term: Callable[..., Any], state: Any, *others: Any) -> Any:
        """In place of `algo.extra_term`."""
        learners = named_learners(state)
        self.stepped |= {path for path, x in learners.items() if training_of(leaves(x.params))}
        owners = {x: path for path, learner in learners.items() for x in leaves(learner.params)}
        owners = {x: path for x, path in owners.items() if x.is_floating_point()}
        tensors, structure = flatten(state)

        def probe(weights: list[Tensor]) -> Tensor:
            traced = dict(zip(owners, weights, strict=True))
            value, _ = extra_term(structure.unflatten([traced.get(x, x) for x in tensors]), *others)
            if isinstance(value, Tensor) and value.requires_grad:
                grads = torch.autograd.grad(value, weights, allow_unused=True)
                pairs = zip(owners.values(), grads, strict=True)
                self.needs |= {path for path, grad in pairs if grad is not None}
            return weights[0].new_zeros(())

        torch.func.grad(probe)(list(owners))
        return extra_term(state, *others)
