"""Compiles a vmapped phase with `torch.compile`: for GPUs, and for what the CPU kernel lacks."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg
from torch.utils.flop_counter import flop_registry

from fnrl.core.call import skipped
from fnrl.core.torch_private import fake_mode, inductor_cache_hits, storage_id
from fnrl.core.tree import select
from fnrl.engine.cpu.build import find_compiler
from fnrl.engine.cpu.graph import dense_strides
from fnrl.engine.cuda_graph import Replayed
from fnrl.engine.phase import Compilation, Phase, Purity, Runner

InPlaceStep = Callable[..., Sequence[Tensor]]
"""Takes the inputs, then any mask. Overwrites the carry and returns the outputs."""


aten = torch.ops.aten
_dense_strides = cache(dense_strides)


def in_place_step(phase: Phase, masked: bool) -> InPlaceStep:
    def step(*tensors: Tensor) -> list[Tensor]:
        inputs = tensors[:-1] if masked else tensors
        with Purity(inputs):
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

    def __init__(self, phase: Phase, step: InPlaceStep, record: Compilation) -> None:
        self.record = record
        self._phase, self._step = phase, step

    def bind(self, inputs: Sequence[Tensor], where: Tensor | None, steps: int | None) -> Runner:
        phase = self._phase

        def run(inputs: list[Tensor], where: Tensor | None) -> tuple[list[Tensor], list[Tensor]]:
            given = [x.detach() for x in (inputs if where is None else [*inputs, where])]
            rows = {slot: _dense(given[slot].transpose(0, 1)) for slot in phase.scanned}
            tensors = [rows[i] if i in rows else _dense(x) for i, x in enumerate(given)]
            sharers = Counter(map(storage_id, tensors))
            for slot in phase.written:
                if sharers[storage_id(tensors[slot])] > 1:
                    tensors[slot] = tensors[slot].clone()
            if steps is None:
                return tensors[: phase.carried], list(self._step(*tensors))
            history = []
            for t in range(steps):
                history.append(
                    self._step(*(x[t] if i in rows else x for i, x in enumerate(tensors)))
                )
            return tensors[: phase.carried], [torch.stack(x, 1) for x in zip(*history, strict=True)]

        return run


def compile_with_inductor(phase: Phase, examples: Sequence[Tensor], masked: bool) -> Stepwise:
    device, start = examples[0].device, time.perf_counter()
    if device.type == "cpu":
        find_compiler()
    tensors = with_mask([_dense(x.detach()) for x in examples], masked)
    graph = fake_trace(in_place_step(phase, masked), tensors, device)
    options = _allow_for_hashes(graph)
    traced, hits = time.perf_counter(), inductor_cache_hits()
    # Each graph's `forward` is a new code object, so Dynamo's limit on recompiles never applies.
    step = torch.compile(graph.forward, fullgraph=True, dynamic=False, options=options)
    step = torch.no_grad()(step)
    step(
        *(torch.zeros_like(x) if i in phase.written else x.detach() for i, x in enumerate(tensors))
    )
    record = Compilation(
        phase.name,
        "inductor",
        traced - start,
        time.perf_counter() - traced,
        inductor_cache_hits() > hits,
        matmul_flops(graph) // len(examples[0]),
    )
    return Stepwise(phase, Replayed(step, phase.written) if device.type == "cuda" else step, record)


def _dense(x: Tensor) -> Tensor:
    """Row-major, even along axes of size one: Dynamo would compile again for other strides."""
    strides = _dense_strides(x.shape)
    return x if x.stride() == strides else x.contiguous().as_strided(x.shape, strides)


def _allow_for_hashes(graph: GraphModule) -> dict[str, Any]:
    """Adapts a graph that draws random numbers, and gives the options to compile it with.

    Inductor folds `arange * constant` into index arithmetic, which must not wrap, so ranges
    become tensors. It also inlines a value once for each use, which is exponential in the rounds
    of a hash unless values are stored often.
    """
    if not any(node.target is aten.bitwise_xor.Tensor for node in graph.graph.nodes):
        return {}
    for node in list(graph.graph.nodes):
        if getattr(node.target, "overloadpacket", None) is aten.arange:
            graph.register_buffer(node.name, node.target(*node.args, **node.kwargs))
            with graph.graph.inserting_before(node):
                node.replace_all_uses_with(graph.graph.get_attr(node.name), propagate_meta=True)
            graph.graph.erase_node(node)
    graph.recompile()
    return {"realize_opcount_threshold": 12}


def with_mask(inputs: Sequence[Tensor], masked: bool) -> list[Tensor]:
    mask = [inputs[0].new_ones(len(inputs[0]), dtype=torch.bool)] if masked else []
    return [*inputs, *mask]


def fake_trace(step: InPlaceStep, examples: Sequence[Tensor], device: torch.device) -> GraphModule:
    """The aten graph of `step`, from tensors on `device` that have the shapes but no data."""
    with fake_mode():
        fakes = [torch.empty(x.shape, dtype=x.dtype, device=device) for x in examples]
        graph = make_fx(step)(*fakes)
    graph.graph.eliminate_dead_code()
    # Constants made from Python data move now, since a CUDA graph cannot copy from the host.
    for node in graph.graph.find_nodes(op="get_attr"):
        setattr(graph, node.target, getattr(graph, node.target).to(device))
    graph.recompile()
    return graph


def matmul_flops(graph: GraphModule) -> int:
    total = 0
    for node in graph.graph.nodes:
        if formula := flop_registry.get(getattr(node.target, "overloadpacket", None)):
            args, kwargs = map_arg((node.args, node.kwargs), lambda arg: arg.meta["val"])
            total += formula(*args, **kwargs, out_val=node.meta["val"])
    return total
