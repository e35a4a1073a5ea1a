"""The uncompiled `Call`s."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fnrl.core.call import Call, Carry, Out, Step, Where, direct, overwriting
from fnrl.core.torch_private import storage_id
from fnrl.core.tree import flatten, leaves, tree_map
from fnrl.engine.phase import Compilation


def vmapped(function: Callable[..., Out], *args: Any) -> Out:
    """`function` for every member of `args`, through `torch.func.vmap`."""
    inputs, input_structure = flatten(args)
    structures: list[Any] = []

    def on_leaves(*member: Tensor) -> list[Tensor]:
        outputs, structure = flatten(function(*input_structure.unflatten(member)))
        structures.append(structure)
        return outputs

    outputs = torch.func.vmap(on_leaves)(*inputs)
    return structures[0].unflatten(outputs)


def _apart_from(arguments: Any, result: Out) -> Out:
    """`result`, with copies for any views of `arguments`, which the caller may overwrite."""
    given = {storage_id(x) for x in leaves(arguments) if isinstance(x, Tensor)}
    return tree_map(lambda x: x.clone() if storage_id(x) in given else x, result)


class Eager(Call):
    """Runs each phase under `vmap`, one torch operation at a time."""

    compilations: Sequence[Compilation] = ()

    def __call__(self, phase: Callable[..., Out], *args: Any) -> Out:
        return tree_map(torch.clone, vmapped(phase, *args))

    def step(
        self, phase: Step[Carry, Out], carry: Carry, *args: Any, where: Where = None
    ) -> tuple[Carry, Out]:
        phase = overwriting(phase, where)
        result = vmapped(lambda c, a, w: direct.step(phase, c, *a, where=w), carry, args, where)
        return _apart_from(args, result)

    def scan(
        self, phase: Step[Carry, Out], carry: Carry, xs: Any, *args: Any, where: Where = None
    ) -> tuple[Carry, Out]:
        phase = overwriting(phase, where)

        def member(carry: Carry, rows: Any, args: Any, where: Where) -> tuple[Carry, Out]:
            return direct.scan(phase, carry, xs if rows is None else rows, *args, where=where)

        rows = None if isinstance(xs, int) else xs
        return _apart_from((rows, args), vmapped(member, carry, rows, args, where))


class Alone(Call):
    """Runs a shard of one member with no `vmap`, for a profile to compare with.

    Attributes:
        overhead: the seconds spent removing and adding the member axis.
    """

    def __init__(self) -> None:
        self.overhead = 0.0

    def __call__(self, phase: Callable[..., Any], *args: Any) -> Any:
        return tree_map(torch.clone, self._run(direct, phase, args))

    def step(self, phase: Callable[..., Any], *args: Any, where: Where = None) -> Any:
        result = self._run(direct.step, overwriting(phase, where), args, where)
        return _apart_from(args[1:], result)

    def scan(self, phase: Callable[..., Any], *args: Any, where: Where = None) -> Any:
        return _apart_from(args[1:], self._run(direct.scan, phase, args, where))

    def _run(self, method: Any, phase: Any, args: Any, where: Where = None) -> Any:
        mask = {} if where is None or where.all() else {"where": where[0]}
        began = time.process_time()
        member = tree_map(lambda x: x[0] if isinstance(x, Tensor) else x, args)
        entered = time.process_time()
        result = method(phase, *member, **mask)
        left = time.process_time()
        result = tree_map(lambda x: x[None], result)
        self.overhead += entered - began + time.process_time() - left
        return result
