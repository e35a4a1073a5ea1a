"""Has Inductor write its code for an H100, with a CUDA build of torch and no GPU.

Only `torch.compile` is replaced: a graph goes straight to Inductor, with fake `cuda` inputs. The
code that comes back makes its tensors on another device, and each kernel is handed to `launch`.
"""

import re
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import config
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.compile_fx import compile_fx
from torch._inductor.fx_passes.joint_graph import UniformValueConstantFolder
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.overrides import TorchFunctionMode
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from fnrl.core.torch_private import fake_mode
from fnrl.core.tree import tree_map
from fnrl.engine import inductor
from tests.engine.rehearsal import CUDA, contiguous, move_to_cuda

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
SETTINGS = {"use_static_cuda_launcher": False, "force_disable_caches": True, "compile_threads": 1}
_built = {}  # Algorithms share many phases, and building is most of a test's time.


@contextmanager
def compiling_for_an_h100(launch, host="cpu", edit=str, **settings):
    """Meanwhile `compile_with_inductor` gives an H100's code, which runs on tensors of `host`.

    Args:
        launch: is called with Inductor's kernel and its arguments.
        edit: may change the generated source.
        settings: more of Inductor's.
    """
    trace, compiled_graph = inductor.fake_trace, inductor.compiled_graph

    def traced_on_a_cpu(step, examples, _device):
        return trace(step, examples, torch.device("cpu"))

    def compiled_for_cuda(graph, _device):
        def compile(_forward, options, **_):
            built = cache(partial(_build, graph, options | SETTINGS | settings, host, edit))
            return lambda *tensors: built()(*tensors)

        with patch.object(torch, "compile", compile):
            return compiled_graph(graph, CUDA)

    with (
        patch.multiple(inductor, fake_trace=traced_on_a_cpu, compiled_graph=compiled_for_cuda),
        patch.object(CachingAutotuner, "run", lambda kernel, *args, stream: launch(kernel, args)),
    ):
        yield


def assemble(kernel):
    """Has Triton build a kernel for sm_90, as it would before the first launch."""
    with _pretending_to_have_an_h100(), config.patch(SETTINGS):
        binary = kernel._precompile_config(kernel.configs[0]).kernel
    assert binary.asm["cubin"] and ".target sm_90" in binary.asm["ptx"]


def _build(graph, options, host, edit):
    nodes = graph.graph.find_nodes(op="placeholder")
    examples = [node.meta["val"] for node in nodes]
    constants = [x.to(host) for x in _constants_as_inputs(graph)]
    with fake_mode(), patch.object(torch.Tensor, "contiguous", contiguous):
        move_to_cuda(graph)
        inputs = [torch.empty(x.shape, dtype=x.dtype, device=CUDA) for x in examples + constants]
    load = GraphLowering._compile_to_module_lines

    def load_for_host(lowering, source):
        source.value = edit(_on(host, source.value))
        return load(lowering, source)

    plain = [item for item in options.items() if not callable(item[1])]
    key = graph.code, *((x.shape, x.dtype) for x in inputs), *plain, host, edit
    if key not in _built:
        with (
            _pretending_to_have_an_h100(),
            patch.object(GraphLowering, "_compile_to_module_lines", load_for_host),
            patch.object(TritonScheduling, "codegen_comment", lambda *_, **__: None),
            patch("torch._inductor.codegen.triton.get_kernel_metadata", lambda *_: ("", "")),
            config.patch(SETTINGS),
        ):
            _built[key] = compile_fx(graph, inputs, config_patches=options)
    return lambda *tensors: _built[key](*tensors, *constants)


def _constants_as_inputs(graph):
    """As Dynamo makes them."""
    constants = []
    for node in graph.graph.find_nodes(op="get_attr"):
        constants.append(getattr(graph, node.target))
        with graph.graph.inserting_after(graph.graph.find_nodes(op="placeholder")[-1]):
            node.replace_all_uses_with(graph.graph.placeholder(f"constant{len(constants)}"))
        graph.graph.erase_node(node)
    return constants


def _on(host, source):
    """The kernels stay as they are. Only the Python that calls them is changed."""
    kernels, mark, calls = source.rpartition("async_compile.wait(globals())")
    work = re.sub("#.*", "", source[source.index("AsyncCompile()") :])
    assert not re.search(r"cpp_fused|empty_strided_cpu|\.item\(", work), "work on the host"
    kernels = re.sub(r"from torch._C import _cuda_getCurrentRawStream.*", "", kernels)
    for old, new in {
        "with torch.cuda._DeviceGuard(0):": "if True:",
        "torch.cuda.set_device(0)": "pass",
        "get_raw_stream(0)": "0",
        "device(type='cuda', index=0)": f"device('{host}')",
    }.items():
        calls = calls.replace(old, new)
    # Torch's own operators lay their results out in other ways on a CPU.
    calls = re.sub(r"assert_size_stride\((buf\d+), (.*), 'torch.*", r"\1 = laid_out(\1, \2)", calls)
    allocation = (
        f"\nfrom {__name__} import laid_out, unwritten"
        f"\nempty_strided_cuda = lambda *form: unwritten(*form, '{host}')"
    )
    return kernels + mark + allocation + calls


def laid_out(x, shape, strides):
    assert x.shape == shape
    return x if x.stride() == strides else x.new_empty_strided(shape, strides).copy_(x)


def unwritten(shape, strides, dtype, device):
    """New memory, filled so that reading it before writing it shows."""
    x = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    if not x.is_meta:
        x.untyped_storage().fill_(1 if dtype == torch.bool else 255)  # NaN, or -1
    return x


@contextmanager
def _pretending_to_have_an_h100():
    """Answers Inductor's questions about the device, and stops it short of loading any code."""
    target = SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 90, 32))
    folder = UniformValueConstantFolder
    with ExitStack() as stack:
        for owner, name, value in [
            (torch.cuda, "get_device_properties", lambda *_: H100),
            (torch.cuda, "current_device", lambda: 0),
            (CudaInterface, "get_device_properties", lambda *_: H100),
            (CudaInterface, "get_compute_capability", lambda *_: 90),
            (CudaInterface, "is_available", lambda: True),
            (CudaInterface.Worker, "get_device_properties", lambda *_: H100),
            (type(driver), "active", target),
            (triton_helpers, "set_driver_to_gpu", lambda: None),
            (CachingAutotuner, "precompile", lambda *_, **__: None),
            (folder, "run", _on_the_cpu(folder.run)),
            (folder, "_add_peephole_patterns", _on_the_cpu(folder._add_peephole_patterns)),
        ]:
            stack.enter_context(patch.object(owner, name, value))
        yield


def _on_the_cpu(method):
    """Folding constants computes real values."""

    def run(*args):
        with _CudaIsCpu():
            return method(*args)

    return run


class _CudaIsCpu(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        def moved(x):
            return torch.device("cpu") if isinstance(x, torch.device) else x

        return func(*tree_map(moved, args), **tree_map(moved, kwargs or {}))
