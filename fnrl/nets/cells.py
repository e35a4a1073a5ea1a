"""Recurrent cells. `net(x, memory)` gives the next memory, which is flat and starts as zeros."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import linear

from fnrl.core import random
from fnrl.nets.net import Net, Weights
from fnrl.nets.scan import scan


@dataclass(frozen=True)
class Cell(ABC):
    """A memory is `[..., memory_size]`. Its first `size` entries are the cell's output."""

    inputs: int
    size: int

    @property
    def memory_size(self) -> int:
        return self.size

    @abstractmethod
    def init(self, key: Tensor) -> Weights: ...

    def project(self, weights: Weights, x: Tensor) -> Tensor:
        """The work that needs no memory, and so is done for all the steps at once."""
        return x

    @abstractmethod
    def advance(self, weights: Weights, projected: Tensor, memory: Tensor) -> Tensor: ...

    def apply(self, weights: Weights, x: Tensor) -> Tensor:
        inputs, memory = x.split([self.inputs, self.memory_size], -1)
        return self.advance(weights, self.project(weights, inputs), memory)


class _Gated(Cell):
    """Its weights have the names, the layout and the first distribution of torch's."""

    gates: ClassVar[int]

    def init(self, key: Tensor) -> Weights:
        rows, bound = self.gates * self.size, 1 / math.sqrt(self.size)
        shapes = {"weight_ih": (rows, self.inputs), "weight_hh": (rows, self.size)}
        return {
            name: random.uniform(random.fold_in(key, name), shape, -bound, bound)
            for name, shape in (shapes | {"bias_ih": (rows,), "bias_hh": (rows,)}).items()
        }

    def project(self, weights: Weights, x: Tensor) -> Tensor:
        return linear(x, weights["weight_ih"], weights["bias_ih"])


class GRU(_Gated):
    """`torch.nn.GRUCell`."""

    gates = 3

    def advance(self, weights: Weights, projected: Tensor, memory: Tensor) -> Tensor:
        return gru_step(projected, linear(memory, weights["weight_hh"], weights["bias_hh"]), memory)


class LSTM(_Gated):
    """`torch.nn.LSTMCell`. Its memory is `h`, and then `c`."""

    gates = 4

    @property
    def memory_size(self) -> int:
        return 2 * self.size

    def advance(self, weights: Weights, projected: Tensor, memory: Tensor) -> Tensor:
        h, c = memory.chunk(2, -1)
        of_memory = linear(h, weights["weight_hh"], weights["bias_hh"])
        return torch.cat(lstm_step(projected + of_memory, c), -1)


def gru_step(of_input: Tensor, of_memory: Tensor, h: Tensor) -> Tensor:
    """From `[..., 3 size]` each (Cho et al. 2014).

    r, z = sigmoid(of_input + of_memory),   n = tanh(of_input + r of_memory),   h = (1 - z) n + z h
    """
    input_r, input_z, input_n = of_input.chunk(3, -1)
    memory_r, memory_z, memory_n = of_memory.chunk(3, -1)
    new = (input_n + (input_r + memory_r).sigmoid() * memory_n).tanh()
    return new + (input_z + memory_z).sigmoid() * (h - new)


def lstm_step(gates: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    """From the gates i, f, g and o, `[..., 4 size]` (Gers, Schmidhuber and Cummins 2000).

    c = sigmoid(f) c + sigmoid(i) tanh(g),    h = sigmoid(o) tanh(c)
    """
    i, f, g, o = gates.chunk(4, -1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def unrolled(cell: Net, memory: Tensor, xs: Tensor, ended: Tensor) -> Tensor:
    """The outputs `[T, B, size]` for `xs` `[T, B, inputs]`, from a first `memory` `[B, ...]`.

    The memory is zeros again after each step that has `ended` `[T, B]`.
    """
    projected = cell.architecture.project(cell.weights, xs)  # type: ignore[attr-defined]
    return scan(_step, memory, (projected, ended), cell)[1]


def _step(memory: Tensor, row: tuple[Tensor, Tensor], cell: Net) -> tuple[Tensor, Tensor]:
    form: Any = cell.architecture
    memory = form.advance(cell.weights, row[0], memory)
    return torch.where(row[1][:, None], 0.0, memory), memory[:, : form.size]
