"""Checks, on a machine without a GPU, that phases would run on one.

Autograd refuses even fake `cuda` tensors where there is no GPU. So a phase is traced on `cpu:1`,
which tells its tensors from those that are made with no device, and the graph moves to `cuda`.
"""

import traceback
from functools import partial
from unittest.mock import patch

import torch
from torch import Tensor
from torch.fx import Interpreter

from fnrl import core, engine
from fnrl.core.errors import FnrlError
from fnrl.core.torch_private import DispatchMode, fake_mode
from fnrl.core.tree import leaves
from fnrl.engine.compiled import CompiledCall
from fnrl.engine.inductor import Stepwise, fake_trace, in_place_step, matmul_flops, with_mask
from fnrl.engine.phase import Compilation

ELSEWHERE, CUDA = torch.device("cpu:1"), torch.device("cuda:0")


def rehearsal(device="cpu", then=lambda phase, graph, inputs: None):
    """A `Call` that traces each phase as for a GPU, and runs the graph on fake `cuda` tensors.

    It refuses a phase that reads a value, or that makes or uses a CPU tensor. The results come
    from running the phase uncompiled on `device`: `"cpu"` gives real ones, and `"meta"` also makes
    any read of a value between the phases fail. `then` is given each graph and its fake inputs.
    """
    return CompiledCall(partial(_rehearse, then), torch.device(device))


def _rehearse(then, phase, examples, masked):
    step, examples = in_place_step(phase, masked), with_mask(examples, masked)

    def watched(*tensors):
        with _OneDevice(phase.name), patch.object(torch, "tensor", _placed_tensor):
            return step(*tensors)

    graph = fake_trace(watched, examples, ELSEWHERE)
    flops = matmul_flops(graph) // len(examples[0])
    with fake_mode(), patch.object(Tensor, "contiguous", contiguous):
        move_to_cuda(graph)
        inputs = [torch.empty(x.shape, dtype=x.dtype, device=CUDA) for x in examples]
        assert all(output.is_cuda for output in Interpreter(graph).run(*inputs))
    then(phase, graph, inputs)
    return Stepwise(phase, step, Compilation(phase.name, "rehearsal", 0, 0, False, flops))


def move_to_cuda(graph):
    for node in graph.graph.nodes:
        if node.kwargs.get("device"):
            node.update_kwarg("device", CUDA)
        if node.op == "get_attr":
            like = getattr(graph, node.target)
            setattr(graph, node.target, torch.empty(like.shape, dtype=like.dtype, device=CUDA))
    graph.recompile()


def contiguous(x, memory_format=torch.contiguous_format):
    """Torch's own method asks for the real device, even within a fake operator."""
    return torch.ops.aten.clone(x, memory_format=memory_format)


def _placed_tensor(*args, device=None, make=torch.tensor, **kwargs):
    """`torch.tensor` itself drops the index of a CPU device."""
    return make(*args, **kwargs).to(device)


class _OneDevice(DispatchMode):
    """A CPU tensor with axes either fails on a GPU or is copied there, which a graph cannot do."""

    def __init__(self, name):
        super().__init__()
        self._name, self._constants = name, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.lift_fresh.default:  # Python data, which moves at the trace
            self._constants.append(func(*args))
            return self._constants[-1]
        if func is torch.ops.aten._to_copy.default and any(args[0] is x for x in self._constants):
            return func(*args, **kwargs)
        tensors = (x for x in leaves((args, kwargs)) if isinstance(x, Tensor))
        if func is not torch.ops.prim.device.default and any(
            x.ndim and x.device != ELSEWHERE for x in tensors
        ):
            ours = (__file__, *core.__path__, *torch.__path__, *engine.__path__)
            *_, frame = (f for f in traceback.extract_stack() if not f.filename.startswith(ours))
            raise FnrlError(
                f"{frame.filename}:{frame.lineno}: {self._name} uses a CPU tensor; "
                "make it with device=x.device"
            )
        return func(*args, **(kwargs or {}))
