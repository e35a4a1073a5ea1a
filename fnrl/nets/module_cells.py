"""A user's `nn.Module` as a cell. It is called as `nn.GRUCell` or `nn.LSTMCell` is."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from fnrl.core.errors import FnrlError
from fnrl.core.spaces import one_line
from fnrl.core.tree import leaves
from fnrl.nets.cells import Cell, gru_step, lstm_step
from fnrl.nets.module import TRIAL_ROWS, FromModule, ModuleFactory, seeded
from fnrl.nets.module_trials import refuse_known_layers
from fnrl.nets.net import Weights

NEEDS_FACTORY = (
    "memory must be 'gru', 'lstm', or a function of (inputs, size) that builds an nn.Module whose "
    "forward(x, memory) gives the next memory: a tensor [batch, size], or a pair of them"
)


@dataclass(frozen=True)
class ModuleCell(Cell):
    body: FromModule

    @property
    def memory_size(self) -> int:
        return self.body.outputs

    def init(self, key: Tensor) -> Weights:
        return self.body.init(key)

    def advance(self, weights: Weights, projected: Tensor, memory: Tensor) -> Tensor:
        return self.body.apply(weights, torch.cat([projected, memory], -1))


def users_cell(factory: ModuleFactory, inputs: int, size: int) -> ModuleCell:
    """A trial finds whether its memory is one tensor or two."""
    if isinstance(factory, nn.Module):
        raise FnrlError(f"{NEEDS_FACTORY}; got a {type(factory).__name__} that is built already")
    faults, zeros = [], torch.zeros(TRIAL_ROWS, size)
    for parts, memory in ((1, zeros), (2, (zeros, zeros))):
        try:
            with seeded(0):
                refuse_known_layers(module := factory(inputs, size))
                out = module(torch.zeros(TRIAL_ROWS, inputs), memory)
            if (shapes := [list(x.shape) for x in leaves(out)]) == [list(zeros.shape)] * parts:
                break
            faults.append(f"for a batch of {TRIAL_ROWS} and a size of {size} it gave {shapes}")
        except (RuntimeError, TypeError, ValueError, LookupError, AttributeError) as error:
            faults.append(f"it raised {one_line(error):.200}")
    else:
        raise FnrlError(f"{NEEDS_FACTORY}; {faults[0]}")
    body = FromModule(_Building(factory, size), inputs + parts * size, parts * size)
    if layer := body.template.impure_layer:
        raise FnrlError(f"{layer} cannot run inside a cell; put it in the encoder or the networks")
    return ModuleCell(inputs, size, body)


@dataclass(frozen=True)
class _Building:
    factory: ModuleFactory
    size: int

    def __call__(self, inputs: int, outputs: int) -> nn.Module:
        return _OnFlatRows(self.factory(inputs - outputs, self.size), inputs - outputs, self.size)


class _OnFlatRows(nn.Module):
    def __init__(self, cell: nn.Module, inputs: int, size: int) -> None:
        super().__init__()
        self.cell, self._inputs, self._size = cell, inputs, size

    def forward(self, rows: Tensor) -> Tensor:
        memory = rows[:, self._inputs :].split(self._size, 1)
        with _PureCells():
            out = self.cell(rows[:, : self._inputs], memory if len(memory) > 1 else memory[0])
        return torch.cat(leaves(out), 1)


class _PureCells(TorchFunctionMode):
    """torch's own cells are fused operators, which `vmap` cannot batch."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (torch.gru_cell, torch.lstm_cell, torch.rnn_tanh_cell, torch.rnn_relu_cell):
            return func(*args, **(kwargs or {}))
        x, memory, weight_ih, weight_hh, bias_ih, bias_hh = args
        of_input = linear(x, weight_ih, bias_ih)
        if func is torch.lstm_cell:
            return lstm_step(of_input + linear(memory[0], weight_hh, bias_hh), memory[1])
        of_memory = linear(memory, weight_hh, bias_hh)
        if func is torch.gru_cell:
            return gru_step(of_input, of_memory, memory)
        return (torch.tanh if func is torch.rnn_tanh_cell else torch.relu)(of_input + of_memory)
