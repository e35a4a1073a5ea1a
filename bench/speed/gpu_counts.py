"""Counts what an H100 would be asked to do in an iteration: kernels, bytes moved and waits.

    python -m bench.speed.gpu_counts [ppo | sac] [--rows 20]

It needs a CUDA build of torch, and no GPU. Inductor's code is generated at full size, and called
with tensors that hold no data. A kernel's bytes are those of its inputs and outputs, each counted
once, so nothing is taken off for the cache. A call of cuBLAS or of torch counts as one kernel.
"""

import argparse
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from bench.speed.fnrl_worker import algorithm
from bench.speed.workloads import EVERY_WORKLOAD
from fnrl.core.torch_private import DispatchMode, is_view, without_dispatch_modes
from fnrl.core.tree import leaves
from fnrl.engine import inductor
from fnrl.engine.compiled import CompiledCall
from fnrl.engine.cuda import graphs
from fnrl.engine.phase import Phase
from fnrl.training.logbook import REVIEW_STEPS
from tests.engine.triton.h100 import compiling_for_an_h100
from tests.support import advanced, new_trainer

aten = torch.ops.aten
# The workload, its members, and the steps between two reports.
JOBS = {"ppo": ("ppo-cartpole", 2048, 19 * 512), "sac": ("sac-256", 256, REVIEW_STEPS)}
_FREE = (aten.empty, aten.empty_strided, aten.new_empty, aten.empty_like, aten.detach)
_LOOKUPS = (aten.index, aten.index_copy_)


class Count(DispatchMode):
    """`kernels` and `bytes` are by phase and kernel. What Python reads from the device is zero."""

    def __init__(self) -> None:
        super().__init__()
        self.kernels, self.bytes = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
        self.waits, self.phase = 0, ""

    def note(self, name: str, size: float) -> None:
        self.kernels[self.phase, name] += 1
        self.bytes[self.phase, name] += round(size)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = [x for x in leaves(args) if isinstance(x, Tensor) and x.is_meta]
        if given and (answer := _read(func, given[0], kwargs)) is not None:
            self.waits += 1
            return answer
        result = func(*args, **kwargs)
        made = [x for x in leaves(result) if isinstance(x, Tensor) and x.is_meta]
        is_work = not (is_view(func) or func.overloadpacket in _FREE or func.namespace != "aten")
        if made and is_work:
            if func.overloadpacket in _LOOKUPS:
                given = made = [min(given[-1], made[0], key=Tensor.numel)]
            shapes = " ".join(str(list(x.shape)) for x in given[:2])
            self.note(f"{func.overloadpacket.__name__} {shapes}", sum(map(_size, given + made)))
        return result


def _read(operator: Any, x: Tensor, kwargs: dict[str, Any]) -> Any:
    if operator is aten._local_scalar_dense.default:
        return torch.zeros((), dtype=x.dtype).item()
    if operator is aten.nonzero.default:
        return x.new_empty(0, x.ndim, dtype=torch.int64)
    if kwargs.get("device") == torch.device("cpu"):
        return torch.zeros(x.shape, dtype=x.dtype)
    return None


def _size(x: Tensor) -> int:
    return min(x.nbytes, x.untyped_storage().nbytes())


def count(job: str) -> tuple[Count, int]:
    """From one report to the next, and how many iterations that is."""
    name, members, steps = JOBS[job]
    workload, counts = EVERY_WORKLOAD[name], [Count()]

    class Graph:
        def __init__(self, work: Callable[[], None], _device: torch.device) -> None:
            counts.append(Count())
            with without_dispatch_modes(), counts[-1]:
                work()
            self._count = counts.pop()

        def replay(self) -> None:
            counts[-1].kernels += self._count.kernels
            counts[-1].bytes += self._count.bytes

    def launch(kernel: Any, _arguments: Any) -> None:
        meta = kernel.inductor_meta
        counts[-1].note(meta["kernel_name"], meta["kernel_num_gb"] * 1e9)

    def backend(phase: Phase, examples: Sequence[Tensor], masked: bool) -> inductor.Stepwise:
        compiled = inductor.compile_with_inductor(phase, examples, masked)
        step = compiled.step

        def named(*tensors: Tensor) -> Sequence[Tensor]:
            counts[-1].phase = phase.name
            outputs = step(*tensors)
            counts[-1].phase = ""
            return outputs

        compiled.step = named
        return compiled

    algo = algorithm(workload).replace(schedule_steps=10**6)
    with (
        compiling_for_an_h100(launch, "meta", benchmark_kernel=True),
        patch.object(graphs, "capture", Graph),
        patch.object(torch, "segment_reduce", lambda x, _, lengths, **__: x[: len(lengths)] * 1),
    ):
        call = CompiledCall(backend, torch.device("meta"), graphs.GraphRecording)
        trainer = new_trainer([algo] * members, range(members), workload.env, call, "meta")
        with patch.object(trainer, "_log"), patch.object(trainer.collectors[None], "check"):
            advanced(trainer, 4 * REVIEW_STEPS)
        for work in trainer._stages.values():
            work.repeated.take_logs()
            work.starts.clear()
        start, counts[0] = trainer.steps, Count()
        with counts[0]:
            advanced(trainer, start + steps).drain()
    return counts[0], (trainer.steps - start) // trainer.loop.iteration_steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=[*JOBS], metavar="JOB")
    parser.add_argument("--rows", type=int, default=0, help="list the kernels that move the most")
    given = parser.parse_args()
    warnings.filterwarnings("ignore", r"\s*Online softmax")
    for job in given.jobs:
        found, iterations = count(job)
        print(f"\n{job}: {found.waits} waits in {iterations} iterations. In each iteration:")
        print("| Phase | Kernels | MB |\n|---|--:|--:|")
        for phase in [*dict.fromkeys(phase for phase, _ in found.kernels), "all"]:
            keys = [key for key in found.kernels if phase in (key[0], "all")]
            kernels, size = (
                sum(each[key] for key in keys) for each in (found.kernels, found.bytes)
            )
            row = f"{kernels / iterations:,.0f} | {size / iterations / 1e6:,.0f}"
            print(f"| {phase or 'between phases'} | {row} |")
        for key, size in found.bytes.most_common(given.rows):
            launches = found.kernels[key]
            print(f"{launches / iterations:5.0f} x {size / launches / 1e6:7.1f} MB", *key)


if __name__ == "__main__":
    main()
