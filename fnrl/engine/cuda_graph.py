"""Replays a compiled step as a CUDA graph, whose kernels read and write fixed addresses."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fnrl.core.torch_private import copy_each

Work = Callable[[], Sequence[Tensor]]
MOVES_BEFORE_STAGING = 2


def capture_cuda(work: Work, device: torch.device) -> Work:
    """Records `work` without running it. The result runs it, into the same outputs each time."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=torch.cuda.Stream(device)):
        outputs = work()

    def replay() -> Sequence[Tensor]:
        graph.replay()
        return outputs

    return replay


class Replayed:
    """`step`, which overwrites the inputs listed in `written`, as one graph launch.

    An input that stays at one address, as a donated carry or a replay buffer does, is used where
    it is. One that keeps moving is staged through a buffer. Until that is known for each input,
    a move means capturing again, so the number of captures is bounded.
    """

    def __init__(
        self,
        step: Callable[..., Sequence[Tensor]],
        written: Sequence[int],
        capture: Callable[[Work, torch.device], Work] = capture_cuda,
    ) -> None:
        self._step, self._written, self._capture = step, set(written), capture
        self._addresses: dict[int, int] = {}
        self._moves: dict[int, int] = {}
        self._staged: dict[int, Tensor] = {}
        self._replay: Work | None = None

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        self._note_moves(inputs)
        if self._replay is None:
            fixed = [self._staged.get(slot, x) for slot, x in enumerate(inputs)]
            self._replay = self._capture(lambda: self._step(*fixed), inputs[0].device)
        copy_each(list(self._staged.values()), [inputs[slot] for slot in self._staged])
        outputs = self._replay()
        results = [torch.empty_like(output) for output in outputs]
        back = [slot for slot in self._staged if slot in self._written]
        copy_each(
            [*results, *(inputs[slot] for slot in back)],
            [*outputs, *(self._staged[slot] for slot in back)],
        )
        return results

    def _note_moves(self, inputs: Sequence[Tensor]) -> None:
        for slot, tensor in enumerate(inputs):
            address = tensor.data_ptr()
            if slot in self._staged or self._addresses.setdefault(slot, address) == address:
                continue
            self._addresses[slot], self._replay = address, None
            self._moves[slot] = self._moves.get(slot, 0) + 1
            if self._moves[slot] >= MOVES_BEFORE_STAGING:
                self._staged[slot] = torch.empty_like(tensor)
