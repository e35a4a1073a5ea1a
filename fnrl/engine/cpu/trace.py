"""Runs a phase once, on one member's real tensors, and records it as a graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fnrl.core.torch_private import decompose, is_view, schema_arguments
from fnrl.engine.cpu.graph import Graph, Node, Unsupported, View
from fnrl.engine.cpu.lower import LOWERINGS, Op
from fnrl.engine.cpu.storages import Storages, flat
from fnrl.engine.phase import Phase, Purity

_INDEXED = {"index", "index_select", "gather", "scatter", "scatter_add", "index_put"}
_NO_RESULT = {"_local_scalar_dense", "equal", "is_same_size", "_has_same_storage_numel"}


@dataclass(frozen=True)
class Trace:
    """Slots number the inputs, then `tables`, then the outputs that are not carried."""

    inputs: list[View]
    tables: list[Tensor]
    outputs: list[View]


def trace(phase: Phase, examples: Sequence[Tensor]) -> Trace:
    """`examples` have a member axis of one, so `vmap` allows here what it allows anywhere."""
    # Through NumPy, each input gets a storage of its own without a copy.
    tensors = [torch.from_numpy(_supported(x).detach().contiguous().numpy()) for x in examples]
    recorder = _Recorder(tensors)
    inputs = []
    for slot, tensor in enumerate(tensors):
        inputs.append(
            flat(Node("input", slot, (tensor.numel(),), tensor.dtype), tuple(tensor.shape))
        )
        recorder.storages.bind(tensor, inputs[-1])
    with recorder:
        results = phase.run(*tensors)
    outputs = [recorder.storages.read(result) for result in results]
    return Trace(inputs, recorder.storages.tables, outputs)


def _supported(x: Tensor) -> Tensor:
    if x.dtype == torch.bfloat16:
        raise Unsupported(str(x.dtype))
    return x


class _Recorder(Purity):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__(inputs)
        self.graph = Graph()
        self.storages = Storages(self.graph, first_table_slot=len(inputs))
        self._decomposing: list[Any] = []

    def dispatch(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = operator.overloadpacket.__name__
        if "out" in kwargs:
            raise Unsupported(f"{operator} with out=")
        if torch.Tag.inplace_view in operator.tags or name in _NO_RESULT:
            return operator(*args, **kwargs)  # vmap has refused any that reads a member's data
        if name.endswith("_") and not name.endswith("__"):
            return self._in_place(name[:-1], args, kwargs)
        if name in LOWERINGS and operator.namespace == "aten" and not _composite(operator):
            return self._lower(operator, name, args, kwargs)
        if operator not in self._decomposing:
            self._decomposing.append(operator)
            try:
                with self:
                    result = decompose(operator, args, kwargs)
            finally:
                self._decomposing.pop()
            if result is not NotImplemented:
                return result
        if is_view(operator):
            return operator(*args, **kwargs)
        raise Unsupported(str(operator))

    def _in_place(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        target = args[0]
        if not hasattr(torch.ops.aten, name):
            raise Unsupported(f"aten.{name}_")
        with self:
            result = getattr(torch.ops.aten, name)(*args, **kwargs)
        self.storages.write(target, self.graph.cast(self.storages.read(result), target.dtype))
        return target.copy_(result)

    def _lower(self, operator: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            result = operator(*args, **kwargs)
        except (IndexError, RuntimeError):
            if name not in _INDEXED:
                raise
            # The example may be a diverged member, whose indices are wild.
            result = operator(args[0], *map(_zeroed, args[1:]), **kwargs)
        if name == "copy":
            result = result.clone()  # it has the strides of its target, gaps included
        results = result if isinstance(result, tuple) else (result,)
        if results[0].is_meta:
            return result  # forward-mode autograd works out the shapes of its zeros this way
        arguments = schema_arguments(operator, args, kwargs)
        op = Op(
            self.graph,
            name,
            tuple(results[0].shape),
            results[0].dtype,
            lambda: torch.result_type(arguments[0], arguments[-1]),
        )
        lowered = LOWERINGS[name](op, *map(self._symbolic, arguments))
        for tensor, value in zip(
            results, [lowered] if isinstance(lowered, View) else lowered, strict=True
        ):
            self.storages.bind(tensor, value)
        return result

    def _symbolic(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [self._symbolic(item) for item in argument]
        return self.storages.read(argument) if isinstance(argument, Tensor) else argument


def _composite(operator: Any) -> bool:
    return operator.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)


def _zeroed(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return [_zeroed(item) for item in argument]
    return torch.zeros_like(argument) if isinstance(argument, Tensor) else argument
