"""Repeats a recorded iteration as one CUDA graph, whose kernels use fixed addresses.

Destroying a graph frees its stream's cuBLAS workspace even if another graph uses that (pytorch
issue 193402), and destroying one during a capture breaks the capture (issue 161037). So graphs are
kept here, out of the garbage collector's reach, and go together once no recording needs any.
"""

import weakref
from collections.abc import Callable
from functools import cache

import torch

from fnrl.engine.compiled import CompiledCall
from fnrl.engine.phase import Iteration

Work = Callable[[], None]
_graphs: list[object] = []
_recordings: weakref.WeakSet["GraphRecording"] = weakref.WeakSet()


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """One for the whole process, since each stream has a workspace, and they repeat after 32."""
    return torch.cuda.Stream(device)


def capture(work: Work, device: torch.device) -> torch.cuda.CUDAGraph:
    """Records `work` without running it."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=_stream(device)):
        work()
    return graph


def destroy_unused_graphs() -> None:
    if not _recordings:
        _graphs.clear()


class GraphRecording:
    """Each launch also writes its log at a position that the graph itself advances."""

    def __init__(self, _call: CompiledCall, iteration: Iteration) -> None:
        device, self._history = iteration.phases[0].inputs[0].device, iteration.history
        self._cursor, self._position = torch.zeros(1, dtype=torch.int64, device=device), 0

        def work() -> None:
            self.log = iteration.again()
            for kept, x in zip(self._history, self.log, strict=True):
                kept.index_copy_(1, self._cursor, x[:, None])
            self._cursor += 1

        destroy_unused_graphs()
        graph = capture(work, device)
        _graphs.append(graph)
        _recordings.add(self)
        self._graph = weakref.proxy(graph)

    def repeat(self, count: int, position: int) -> None:
        if self._history and position != self._position:
            self._cursor.fill_(position)
        for _ in range(count):
            self._graph.replay()
        self._position = position + count
