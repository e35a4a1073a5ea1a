"""A stand-in for CUDA graphs that runs on a CPU, and a count of what a GPU would be asked to do.

It shows that the recording uses the right buffers. It shows nothing of CUDA itself.
"""

from collections import Counter

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from fnrl.core.torch_private import DispatchMode, is_view, written_arguments
from fnrl.core.tree import leaves
from fnrl.engine.compiled import CompiledCall
from fnrl.engine.cuda.graphs import GraphRecording
from fnrl.engine.inductor import Stepwise, in_place_step
from fnrl.engine.phase import Compilation

aten = torch.ops.aten
WAITING = (aten._local_scalar_dense.default, aten.nonzero.default)


def uncompiled(phase, examples, masked):
    phase.run(*(x.clone() for x in examples))  # so that it knows the form of its output
    record = Compilation(phase.name, "stand-in", 0, 0, False, 0)
    return Stepwise(phase, in_place_step(phase, masked), record)


def graphed_call():
    """The `Call` of a GPU, with its phases left uncompiled."""
    return CompiledCall(uncompiled, torch.device("cpu"), GraphRecording)


class Graph(DispatchMode):
    """Like a CUDA graph, a capture changes nothing, and a replay runs no Python of the caller's."""

    launches = 0

    def __init__(self, work, device):
        super().__init__()
        self._operators, self._overwritten = [], []
        with self:
            work()
        for tensor, before in reversed(self._overwritten):
            tensor.copy_(before)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func not in WAITING, "a capture cannot wait for the device"
        written = written_arguments(func, args, kwargs or {})
        self._overwritten += [(tensor, tensor.clone()) for tensor in written]
        result = func(*args, **(kwargs or {}))
        if not is_view(func) and torch.Tag.inplace_view not in func.tags:
            # Views of their own, since a later operator may change a tensor's shape in place.
            given = [x.detach() if isinstance(x, Tensor) else x for x in args]
            kept = [] if written else [x.detach() for x in leaves(result) if isinstance(x, Tensor)]
            self._operators.append((func, given, kwargs or {}, kept))
        return result

    def replay(self):
        Graph.launches += 1
        with _disable_current_modes():
            for func, args, kwargs, kept in self._operators:
                for target, value in zip(kept, leaves(func(*args, **kwargs)), strict=False):
                    target.copy_(value)


class Launches(DispatchMode):
    """Counts graphs, the operators outside them that do any work, and those that wait."""

    def __enter__(self):
        self.counts, self._before = Counter(), Graph.launches
        return super().__enter__()

    def __exit__(self, *error):
        self.counts["graphs"] = Graph.launches - self._before
        return super().__exit__(*error)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not is_view(func):
            self.counts["waits" if func in WAITING else "operators"] += 1
        return func(*args, **(kwargs or {}))
