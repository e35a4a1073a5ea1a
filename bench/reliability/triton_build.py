"""Has Inductor write the Triton code of every phase, and builds it for an H100, with no GPU.

    python -m bench.reliability.triton_build [ALGORITHM ...]

It needs a CUDA build of torch, with Triton. Nothing is run, so it shows that the code can be
generated and assembled for sm_90, and not that its results are right or that it can be captured.
"""

import re
import sys
from collections import Counter
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch._dynamo.device_interface import CudaInterface
from torch._inductor.compile_fx import compile_fx
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.utils import fresh_cache
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from fnrl.engine.inductor import OPTIONS
from fnrl.engine.inductor_repairs import repaired
from fnrl.training.evaluation import Evaluator
from fnrl.training.sources import by_task
from tests.engine.rehearsal import rehearsal
from tests.support import EVERY_FORM, advanced, new_trainer, tiny

NEEDS_A_DEVICE = dict.fromkeys(
    ["joint_graph_constant_folding", "use_static_cuda_launcher", "fx_graph_cache"], False
)
H100 = SimpleNamespace(
    name="NVIDIA H100",
    gcnArchName="NVIDIA H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    warp_size=32,
    total_memory=80 * 2**30,
    L2_cache_size=50 * 2**20,
)


def pretend_to_have_an_h100(stack: ExitStack, counts: Counter[str]) -> None:
    """Answers Inductor's questions about the device, and stops it short of loading any code."""

    def build_only(kernel: CachingAutotuner, *_: object, **__: object) -> None:
        binary = kernel._precompile_config(kernel.configs[0])
        assert binary.kernel.asm["cubin"] and ".target sm_90" in binary.kernel.asm["ptx"]
        counts["kernels"] += 1
        counts["with atomics"] += bool(re.search(r"tl\.atomic_", kernel.fn.src))
        counts["reductions left to timing"] += (
            "reduction" in kernel.heuristic_type.name.lower() and len(kernel.configs) > 1
        )

    target = SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 90, 32))
    for owner, name, value in [
        (torch.cuda, "get_device_properties", lambda *_: H100),
        (torch.cuda, "current_device", lambda: 0),
        (CudaInterface, "get_device_properties", lambda *_: H100),
        (CudaInterface, "get_compute_capability", lambda *_: 90),
        (CudaInterface, "is_available", lambda: True),
        (CudaInterface.Worker, "get_device_properties", lambda *_: H100),
        (type(driver), "active", target),
        (torch._inductor.runtime.triton_helpers, "set_driver_to_gpu", lambda: None),
        (CachingAutotuner, "precompile", build_only),
    ]:
        stack.enter_context(patch.object(owner, name, value))


def constants_as_inputs(graph: torch.fx.GraphModule) -> list[torch.Tensor]:
    """Inductor would read their values, which fake tensors lack."""
    constants = []
    for node in graph.graph.find_nodes(op="get_attr"):
        constants.append(getattr(graph, node.target))
        with graph.graph.inserting_after(graph.graph.find_nodes(op="placeholder")[-1]):
            node.replace_all_uses_with(graph.graph.placeholder(f"constant{len(constants)}"))
        graph.graph.erase_node(node)
    graph.recompile()
    return constants


def build_every_phase(name: str) -> Counter[str]:
    counts = Counter[str]()

    def build(_phase: object, graph: torch.fx.GraphModule, inputs: list[torch.Tensor]) -> None:
        with ExitStack() as stack:
            pretend_to_have_an_h100(stack, counts)
            stack.enter_context(torch.no_grad())
            with inputs[0].fake_mode:
                options = repaired(graph) | OPTIONS | NEEDS_A_DEVICE
            compile_fx(graph, [*inputs, *constants_as_inputs(graph)], config_patches=options)
        counts["phases"] += 1

    (algo, env), call = tiny(name), rehearsal(then=build)
    trainer = advanced(new_trainer([algo] * 2, [0, 1], env, call), 32)
    for task, source in by_task(trainer.env).items():
        Evaluator(algo.for_task(task), source, 2, call).play(trainer.state, [0, 1], "final")
    return counts


def main() -> None:
    torch.set_num_threads(1)
    torch._inductor.config.compile_threads = 1
    total = Counter[str]()
    with fresh_cache():
        for name in sys.argv[1:] or EVERY_FORM:
            counts = build_every_phase(name)
            print(name, dict(counts), flush=True)
            total.update(counts)
    print(f"torch {torch.__version__}", dict(total))


if __name__ == "__main__":
    main()
