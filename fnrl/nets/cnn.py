"""`encoder="cnn"`: a convolutional network for each image, sized to suit it."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor
from torch.nn import functional

from fnrl.core import random
from fnrl.core.errors import FnrlError
from fnrl.core.spaces import is_image, is_real, observation_spans, one_line
from fnrl.core.tree import under
from fnrl.nets.mlp import MLP
from fnrl.nets.net import Weights


class Layer(NamedTuple):
    filters: int
    kernel: int
    stride: int


# By the least side that each takes: its convolutions, and the width of its dense layer.
DESIGNS = {
    36: ((Layer(32, 8, 4), Layer(64, 4, 2), Layer(64, 3, 1)), 512),  # Mnih et al. 2015
    16: ((Layer(32, 4, 2), Layer(64, 3, 2)), 256),
    1: ((Layer(16, 3, 1),), 128),  # Young and Tian 2019
}
LARGEST_SCALE = 2**16  # a higher bound stands for "unbounded"
HALVING, LARGEST_MAP = Layer(64, 3, 2), 256  # it is added while the map has more places than this


@dataclass(frozen=True)
class Tower:
    """One image's layers, each with a ReLU: convolutions without padding, and a dense one.

    The dense layer reads the last map by row, column and then channel. Convolutions leave it so
    in memory, and stored weights depend on that order.

    Attributes:
        start: of the image in the flat observation.
        shape: `[stack, height, width, channels]` if `channels_last`, or else `[1, channels, ...]`.
        scale: by which its values are divided.
        keeps_scale: whether that is among its weights, where it is never trained.
    """

    start: int
    shape: tuple[int, ...]
    channels_last: bool
    scale: float
    keeps_scale: bool

    @classmethod
    def of(cls, leaf: Any, start: int) -> "Tower":
        stack, a, b, c = {2: (1, *leaf.shape, 1), 3: (1, *leaf.shape)}.get(
            len(leaf.shape), leaf.shape
        )
        # The sides are the two equal axes, if there are two. Otherwise channels are the fewer.
        is_last = len(leaf.shape) == 2 or a == b or (b != c and c <= a)
        shape = (stack, a, b, c) if is_last else (1, stack * a, b, c)
        high = float(np.max(getattr(leaf, "high", 1)))
        scale = high if 1 < high <= LARGEST_SCALE else 1.0
        return cls(start, shape, is_last, scale, keeps_scale=scale > 1 and is_real(leaf))

    @property
    def design(self) -> tuple[list[Layer], int, int]:
        """The convolutions, the entries that they give, and the dense layer's outputs."""
        sides = self.shape[1:3] if self.channels_last else self.shape[2:]
        planned, outputs = next(d for least, d in DESIGNS.items() if min(sides) >= least)
        layers: list[Layer] = []
        while len(layers) < len(planned) or math.prod(sides) > LARGEST_MAP:
            layer = planned[len(layers)] if len(layers) < len(planned) else HALVING
            layers.append(layer := layer._replace(kernel=min(layer.kernel, *sides)))
            sides = tuple((side - layer.kernel) // layer.stride + 1 for side in sides)
        return layers, layers[-1].filters * math.prod(sides), outputs

    def init(self, key: Tensor, gain: float | None) -> Weights:
        layers, entries, outputs = self.design
        channels = self.shape[0] * self.shape[3] if self.channels_last else self.shape[1]
        shapes = []
        for filters, kernel, _ in layers:
            shapes.append((filters, channels, kernel, kernel))
            channels = filters
        weights = {"scale": torch.tensor(self.scale)} if self.keeps_scale else {}
        for index, shape in enumerate([*shapes, (outputs, entries)]):
            dense = MLP((math.prod(shape[1:]), shape[0]), output_gain=gain)
            drawn = dense.init(random.fold_in(key, index))
            weights[f"{index}.weight"] = drawn["0.weight"].view(shape)
            weights[f"{index}.bias"] = drawn["0.bias"]
        return weights

    def apply(self, weights: Weights, obs: Tensor) -> Tensor:
        """From flat observations `[B, features]`."""
        x = obs[:, self.start : self.start + math.prod(self.shape)]
        scale = weights["scale"].detach() if self.keeps_scale else self.scale
        x = (x if self.scale == 1 else x * (1 / scale)).unflatten(1, self.shape)
        x = (x.movedim(-1, 2) if self.channels_last else x).flatten(1, -3)
        layers = self.design[0]
        *kernels, dense = (
            (weights[f"{index}.weight"], weights[f"{index}.bias"])
            for index in range(len(layers) + 1)
        )
        for index, (layer, kernel) in enumerate(zip(layers, kernels, strict=True)):
            x = functional.conv2d(x.relu() if index else x, *kernel, layer.stride)
        # With this ReLU after the flattening, its gradient fuses with the dense layer's.
        return functional.linear(x.movedim(1, -1).flatten(1).relu(), *dense).relu()


@dataclass(frozen=True)
class CNN:
    """The towers' outputs, then the rest of the observation as it is.

    Attributes:
        gain: as `MLP.output_gain`, for every layer.
    """

    towers: tuple[Tower, ...]
    vectors: tuple[tuple[int, int], ...]
    gain: float | None

    @classmethod
    def of(cls, space: Space, gain: float | None) -> "CNN":
        parts = [(leaf, span) for _, leaf, span in observation_spans(space)]
        towers = tuple(Tower.of(leaf, span.start) for leaf, span in parts if is_image(leaf))
        if not towers:
            raise FnrlError(
                f"encoder='cnn' needs an image, but the observation is {one_line(space):.200}; "
                "leave out the encoder, or pass a function that builds your own"
            )
        vectors = tuple((span.start, span.stop) for leaf, span in parts if not is_image(leaf))
        return cls(towers, vectors, gain)

    @property
    def outputs(self) -> int:
        return sum(tower.design[2] for tower in self.towers) + sum(b - a for a, b in self.vectors)

    def init(self, key: Tensor) -> Weights:
        return {
            f"image{index}.{name}": weight
            for index, tower in enumerate(self.towers)
            for name, weight in tower.init(random.fold_in(key, index), self.gain).items()
        }

    def fixed_names(self) -> set[str]:
        return {f"image{i}.scale" for i, tower in enumerate(self.towers) if tower.keeps_scale}

    def apply(self, weights: Weights, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        parts = [
            tower.apply(under(f"image{index}", weights), rows)
            for index, tower in enumerate(self.towers)
        ]
        joined = torch.cat([*parts, *(rows[:, a:b] for a, b in self.vectors)], 1)
        return joined.reshape(*x.shape[:-1], self.outputs)
