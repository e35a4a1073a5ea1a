"""A network: a dict of weights, and a static architecture that applies them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from fnrl.core.tree import flatten, leaves, named_leaves, node

Weights = dict[str, Tensor]


class Architecture(Protocol):
    """A hashable init and apply pair. `apply` maps `[..., inputs]`, for any leading axes."""

    def init(self, key: Tensor) -> Weights: ...

    def apply(self, weights: Weights, x: Tensor) -> Any: ...


@node("architecture")
@dataclass(frozen=True)
class Net:
    """A pytree whose leaves are the weights, so its gradient and its target are `Net`s too."""

    weights: Weights
    architecture: Architecture

    @classmethod
    def init(cls, architecture: Architecture, key: Tensor) -> "Net":
        return cls(architecture.init(key), architecture)

    def __call__(self, *inputs: Tensor) -> Any:
        """Apply the network to the inputs, joined along their last axis."""
        x: Any = inputs
        if not getattr(self.architecture, "takes_arguments", False):
            x = inputs[0] if len(inputs) == 1 else torch.cat(inputs, -1)
        return self.architecture.apply(self.weights, x)


def layers_of(architecture: Any) -> Iterator[Any]:
    """An architecture, its `body`, that one's `body`, and so on."""
    while architecture is not None:
        yield architecture
        architecture = getattr(architecture, "body", None)


def first_real(tree: Any) -> Tensor:
    """A leaf with the dtype of the weights. A user's module may hold tensors of others too."""
    usual = torch.get_default_dtype()
    return min(leaves(tree), key=lambda x: (not x.is_floating_point(), x.dtype != usual))


def is_net(part: Any) -> bool:
    return isinstance(part, Net)


def nets_in(state: Any) -> list[Net]:
    """Every network in `state`. Naming them is too slow for each eager update."""
    return [part for part in flatten(state, is_net)[0] if isinstance(part, Net)]


def named_nets(state: Any) -> dict[str, Net]:
    """Every network in `state`, by its dotted path."""
    return {path: part for path, part in named_leaves(state, is_net).items() if is_net(part)}


def named_weights(state: Any) -> Weights:
    """The weights of every network in `state`, under names such as `actor.0.weight`."""
    return {
        ".".join([*(word for word in path.split(".") if word != "params"), name]): weight
        for path, net in named_nets(state).items()
        for name, weight in net.weights.items()
    }
