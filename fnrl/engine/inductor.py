"""Compiles a vmapped phase with `torch.compile`: for GPUs, and for what the CPU compiler lacks."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg
from torch.utils.flop_counter import flop_registry

from fnrl.core.call import Where, skipped
from fnrl.core.errors import FnrlError, causes
from fnrl.core.torch_private import (
    distributions_still_checked,
    fake_mode,
    inductor_build_errors,
    inductor_cache_hits,
    is_fake,
    storage_id,
    without_faulty_fusions,
)
from fnrl.core.tree import select
from fnrl.engine.cache.inductor import cpu_options, in_cache
from fnrl.engine.cpu.graph import dense_strides
from fnrl.engine.inductor_halves import use_bfloat16_units
from fnrl.engine.inductor_scans import Form, ScanningWatcher, scan_flops
from fnrl.engine.phase import Compilation, Phase, Runner
from fnrl.engine.toolchain import ZIG, find_compiler, first_error
from fnrl.nets.scan import CLOSES_OVER

InPlaceStep = Callable[..., Sequence[Tensor]]
"""Takes the inputs, then any mask. Overwrites the carry and returns the outputs."""

OPTIONS = {
    "deterministic": True,  # or a GPU's reductions are chosen by timing, and their bits vary
    "triton.autotune_pointwise": False,  # each timed launch would copy all that it overwrites
    "loop_ordering_after_fusion": False,  # it corrupts writes in place (pytorch issue 198280)
    "loop_index_inversion_in_fusion": False,  # it takes `repeat` for a permutation (see PR 190401)
}
_dense_strides = cache(dense_strides)


def in_place_step(phase: Phase, masked: bool) -> InPlaceStep:
    def step(*tensors: Tensor) -> list[Tensor]:
        inputs = tensors[:-1] if masked else tensors
        with ScanningWatcher(inputs, compile_with_inductor):
            results = phase.run(*inputs)
        old = [inputs[slot] for slot in phase.written]
        new, outputs = [results[slot] for slot in phase.written], results[phase.carried :]
        if masked:
            new, outputs = select(tensors[-1], (new, outputs), (old, skipped(outputs)))
        # A result may be a view of a carried tensor that is about to be overwritten.
        fresh = [x.clone(memory_format=torch.contiguous_format) for x in (*new, *outputs)]
        for target, value in zip(old, fresh, strict=False):
            target.copy_(value)
        return fresh[len(old) :]

    return step


class Stepwise:
    """Runs a step for a fixed number of members; a scan is a Python loop over it."""

    reusable = False

    def __init__(
        self, phase: Phase, step: InPlaceStep, record: Compilation, outputs: Sequence[Form] = ()
    ) -> None:
        """The forms of the `outputs` are for a scan within another phase."""
        self.record, self.outputs, self.step = record, outputs, step
        self._phase = phase

    def bind(self, inputs: Sequence[Tensor], where: Where, steps: int | None) -> Runner:
        phase = self._phase

        def run(inputs: list[Tensor], where: Where) -> tuple[list[Tensor], list[Tensor]]:
            given = [x.detach() for x in (inputs if where is None else [*inputs, where])]
            rows = {slot: _dense(given[slot].transpose(0, 1)) for slot in phase.scanned}
            tensors = [rows[i] if i in rows else _dense(x) for i, x in enumerate(given)]
            sharers = Counter(map(storage_id, tensors))
            for slot in phase.written:
                if sharers[storage_id(tensors[slot])] > 1:
                    tensors[slot] = tensors[slot].clone()
            if steps is None:
                return tensors[: phase.carried], list(self.step(*tensors))
            history = [
                self.step(*(x[t] if i in rows else x for i, x in enumerate(tensors)))
                for t in range(steps)
            ]
            return tensors[: phase.carried], [torch.stack(x, 1) for x in zip(*history, strict=True)]

        return run


def check_inductor(device: torch.device, need: str = "compile='inductor'") -> None:
    """Refuse a machine on which `torch.compile` cannot build for `device`."""
    if device.type == "cuda" and not find_spec("triton"):
        raise FnrlError(
            "compiling for a GPU needs Triton; install the release of triton that your torch "
            "requires, or pass compile=False"
        )
    if device.type == "cpu" and find_compiler(for_inductor=True).words == ZIG:
        raise FnrlError(
            f"{need} needs torch.compile, which cannot build with ziglang; install g++, "
            "or pass compile=False"
        )


def compiled_graph(graph: GraphModule, device: torch.device) -> InPlaceStep:
    """`graph` under `torch.compile`. It is built at its first call."""
    from fnrl.engine.inductor_products import fuse_thin_products
    from fnrl.engine.inductor_repairs import repaired

    options = repaired(graph) | OPTIONS
    if device.type == "cpu":
        options |= cpu_options(str(find_compiler(for_inductor=True).launcher()))
    else:
        fuse_thin_products(graph)
        use_bfloat16_units(graph)
    # Each graph's `forward` is a new code object, so Dynamo's limit on recompiles never applies.
    with distributions_still_checked():
        step = torch.compile(graph.forward, fullgraph=True, dynamic=False, options=options)
    return in_cache(torch.no_grad()(step), graph.code)


def compile_with_inductor(phase: Phase, examples: Sequence[Tensor], masked: bool) -> Stepwise:
    device, start = examples[0].device, time.perf_counter()
    graph = fake_trace(in_place_step(phase, masked), with_mask(examples, masked), device)
    flops = matmul_flops(graph) // len(examples[0])
    record = Compilation(phase.name, "inductor", time.perf_counter() - start, 0, False, flops)
    step = _built_at_first_call(compiled_graph(graph, device), record)
    return Stepwise(phase, step, record, output_forms(graph))


def _built_at_first_call(step: InPlaceStep, record: Compilation) -> InPlaceStep:
    """A trial run would need a copy of the carry, which may be all of replay."""

    def run(*tensors: Tensor) -> Sequence[Tensor]:
        if record.build_seconds:
            return step(*tensors)
        start, hits = time.perf_counter(), inductor_cache_hits()
        try:
            with without_faulty_fusions():
                outputs = step(*tensors)
        except Exception as error:
            for cause in causes(error):
                if isinstance(cause, inductor_build_errors()):
                    raise FnrlError(
                        "the C++ compiler failed under torch.compile "
                        f"({first_error(getattr(cause, 'output', str(cause)))}); "
                        "point CXX at a working g++, or pass compile=False"
                    ) from None
            raise
        record.build_seconds = time.perf_counter() - start
        record.cached = inductor_cache_hits() > hits
        return outputs

    return run


def _dense(x: Tensor) -> Tensor:
    """Row-major, even along axes of size one: Dynamo would compile again for other strides."""
    strides = _dense_strides(x.shape)
    return x if x.stride() == strides else x.contiguous().as_strided(x.shape, strides)


def with_mask(inputs: Sequence[Tensor], masked: bool) -> list[Tensor]:
    mask = [inputs[0].new_ones(len(inputs[0]), dtype=torch.bool)] if masked else []
    return [*inputs, *mask]


def fake_trace(step: InPlaceStep, examples: Sequence[Tensor], device: torch.device) -> GraphModule:
    """The aten graph of `step`, from tensors on `device` that have the shapes but no data."""
    # On CUDA, a scan's backward pass would be traced in another thread.
    with fake_mode(), torch.autograd.set_multithreading_enabled(False):
        fakes = [torch.empty(x.shape, dtype=x.dtype, device=device) for x in examples]
        graph = make_fx(step)(*fakes)
    graph.graph.eliminate_dead_code()
    # Constants made from Python data move now, since a CUDA graph cannot copy from the host.
    for node in graph.graph.find_nodes(op="get_attr"):
        if is_fake(getattr(graph, node.target)):
            raise FnrlError(CLOSES_OVER)
        setattr(graph, node.target, getattr(graph, node.target).to(device))
    for node in graph.graph.nodes:  # likewise for `torch.arange(n).to(x.device)`
        if node.kwargs.get("device") == torch.device("cpu"):
            node.update_kwarg("device", device)
    graph.recompile()
    return graph


def output_forms(graph: GraphModule) -> list[Form]:
    values = (node.meta["val"] for node in graph.graph.output_node().args[0])  # type: ignore[union-attr]
    return [(x.shape, x.dtype) for x in values]


def matmul_flops(graph: GraphModule) -> int:
    total = 0
    for node in graph.graph.nodes:
        if str(node.target) == "fnrl.scan.default":
            total += scan_flops(node.args[1])
        elif formula := flop_registry.get(getattr(node.target, "overloadpacket", None)):
            args, kwargs = map_arg((node.args, node.kwargs), lambda arg: arg.meta["val"])
            total += formula(*args, **kwargs, out_val=node.meta["val"])
    return total
