"""The multi-layer perceptron."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from fnrl.core import random
from fnrl.nets.net import Weights

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "relu": torch.relu,
    "elu": functional.elu,
    "silu": functional.silu,
}


def orthogonal(key: Tensor, rows: int, columns: int) -> Tensor:
    """A random `[rows, columns]` matrix whose rows or columns, the fewer, are orthonormal."""
    q, r = torch.linalg.qr(random.normal(key, (max(rows, columns), min(rows, columns))))
    q = q * r.diagonal().sign()
    return (q if rows > columns else q.T).contiguous()


@dataclass(frozen=True)
class MLP:
    """Layers `x @ weight.T + bias`, named `0.weight`, `0.bias`, `1.weight` and so on.

    Attributes:
        sizes: inputs, hidden widths, outputs.
        activation: follows every layer but the last.
        output_gain: if given, weights start orthogonal, scaled by sqrt(2) and in the last layer
            by this, and biases at zero. Otherwise all start uniform within 1 / sqrt(inputs).
    """

    sizes: tuple[int, ...]
    activation: str = "tanh"
    output_gain: float | None = None

    def init(self, key: Tensor) -> Weights:
        weights: Weights = {}
        for layer, (inputs, outputs) in enumerate(pairwise(self.sizes)):
            layer_key = random.fold_in(key, layer)
            if self.output_gain is None:
                both = random.uniform(layer_key, (outputs, inputs + 1), -1, 1) / math.sqrt(inputs)
                weight, bias = both[:, 1:].contiguous(), both[:, 0].contiguous()
            else:
                gain = self.output_gain if layer == len(self.sizes) - 2 else math.sqrt(2)
                weight = gain * orthogonal(layer_key, outputs, inputs)
                bias = weight.new_zeros(outputs)
            weights |= {f"{layer}.weight": weight, f"{layer}.bias": bias}
        return weights

    def features(self, weights: Weights, x: Tensor) -> Tensor:
        """The last hidden activation, `[..., sizes[-2]]`."""
        for layer in range(len(self.sizes) - 2):
            x = ACTIVATIONS[self.activation](_linear(weights, layer, x))
        return x

    def apply(self, weights: Weights, x: Tensor) -> Tensor:
        return _linear(weights, len(self.sizes) - 2, self.features(weights, x))


def _linear(weights: Weights, layer: int, x: Tensor) -> Tensor:
    return functional.linear(x, weights[f"{layer}.weight"], weights[f"{layer}.bias"])
