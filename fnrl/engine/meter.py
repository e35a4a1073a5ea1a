"""A `Call` that measures the memory of each phase, and computes nothing."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule

from fnrl.core.call import Scattering
from fnrl.core.torch_private import storage_id
from fnrl.core.tree import leaves
from fnrl.engine.compiled import CompiledCall
from fnrl.engine.inductor import Stepwise, fake_trace, in_place_step, output_forms, with_mask
from fnrl.engine.phase import Compilation, Phase


class MemoryMeter(CompiledCall):
    """Every phase keeps its carry and outputs zeros.

    Attributes:
        total: the bytes that the phases so far need beside their inputs. They add up, since the
            outputs of one are still alive during the next.
    """

    def __init__(self) -> None:
        super().__init__(self._measure, torch.device("cpu"))
        self.total = 0

    def any(self, flag: Tensor) -> bool:
        return False  # a loop that waits for a value would never end

    def _measure(self, phase: Phase, examples: Sequence[Tensor], masked: bool) -> Stepwise:
        graph = fake_trace(in_place_step(phase, masked), with_mask(examples, masked), self._device)
        if not isinstance(phase.function, Scattering):  # the copy in its graph is never made
            self.total += peak_bytes(graph)
        zeros = [torch.zeros(shape, dtype=dtype) for shape, dtype in output_forms(graph)]
        record = Compilation(phase.name, "meter", 0, 0, False, 0)
        return Stepwise(phase, lambda *_: zeros, record)


def peak_bytes(graph: GraphModule) -> int:
    """The most that is alive at once if no operators are fused, leaving out the inputs."""
    nodes = list(graph.graph.nodes)
    times = {node: time for time, node in enumerate(nodes)}
    lives: dict[int, list[int]] = {}  # by storage: its bytes, its first time and its last
    for time, node in enumerate(nodes):
        for tensor in leaves(node.meta.get("val")):
            if isinstance(tensor, Tensor):
                size = tensor.untyped_storage().nbytes() * (node.op != "placeholder")
                life = lives.setdefault(storage_id(tensor), [size, time, time])
                life[2] = max([life[2], *(times[user] for user in node.users)])
    changes = torch.zeros(len(nodes) + 1, dtype=torch.int64)
    for size, first, last in lives.values():
        changes[first] += size
        changes[last + 1] -= size
    return int(changes.cumsum(0).max())
