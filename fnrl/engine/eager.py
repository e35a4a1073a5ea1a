"""The uncompiled `Call`s."""

import time
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from fnrl.core.call import Call, Carry, Out, Step, Where, direct, overwriting
from fnrl.core.checks import Checks
from fnrl.core.guards import checked
from fnrl.core.torch_private import storage_id
from fnrl.core.tree import Structure, flatten, leaves, tree_map
from fnrl.engine import reuse
from fnrl.engine.faults import ledger_of, settled
from fnrl.engine.phase import Compilation, Phase, explained
from fnrl.engine.precision import current_precision, rounding


def vmapped(function: Callable[..., Out], *args: Any) -> Out:
    """`function` for every member of `args`, through `torch.func.vmap`."""
    checking = _Checking(function, args)
    result, codes = _vmapped(partial(checking.call, function), *args)
    return result if isinstance(codes, tuple) else settled(codes, checking.problems, args, result)


def _vmapped(function: Callable[..., Out], *args: Any) -> Out:
    inputs, input_structure = flatten(args)
    structures: list[Any] = []

    def on_leaves(*member: Tensor) -> list[Tensor]:
        outputs, structure = flatten(function(*input_structure.unflatten(member)))
        structures.append(structure)
        return outputs

    with explained("vmapped code"), rounding(current_precision()):
        outputs = torch.func.vmap(on_leaves)(*inputs)
    return structures[0].unflatten(outputs)


class _Checking:
    """Gives a phase one more output: the code of its checks, or `()` if it makes none."""

    def __init__(self, function: Callable[..., Any], arguments: Any) -> None:
        self._numbers: dict[str, int] = {}
        try:
            self._guarded = not _is_built_in(function, flatten(arguments)[1])
        except TypeError:  # something of the user's has no hash
            self._guarded = True

    @property
    def problems(self) -> tuple[str, ...]:
        return (*self._numbers,)

    def call(self, phase: Callable[..., Out], *args: Any) -> tuple[Out, Any]:
        result, code = checked(Checks(self._numbers, self._guarded), phase, *args)
        return result, () if code is None else code

    def step(self, phase: Step[Carry, Out], *args: Any) -> tuple[Carry, tuple[Out, Any]]:
        (carry, out), code = self.call(phase, *args)
        return carry, (out, code)


@lru_cache(maxsize=64)
def _is_built_in(function: Callable[..., Any], structure: Structure) -> bool:
    return bool(reuse.lasting_name(Phase(function, "call", structure)))


def _apart_from(arguments: Any, result: Out) -> Out:
    """`result`, with copies for any views of `arguments`, which the caller may overwrite."""
    given = {storage_id(x) for x in leaves(arguments) if isinstance(x, Tensor)}
    return tree_map(lambda x: x.clone() if storage_id(x) in given else x, result)


class Eager(Call):
    """Runs each phase under `vmap`, one torch operation at a time."""

    compilations: Sequence[Compilation] = ()

    def __call__(self, phase: Callable[..., Out], *args: Any) -> Out:
        checking = _Checking(phase, args)
        result, codes = _vmapped(partial(checking.call, phase), *args)
        return self.settle(codes, checking.problems, args, tree_map(torch.clone, result))

    def step(
        self, phase: Step[Carry, Out], carry: Carry, *args: Any, where: Where = None
    ) -> tuple[Carry, Out]:
        checking = _Checking(phase, (carry, args))
        step = partial(checking.step, overwriting(phase, where))
        result = _vmapped(lambda c, a, w: direct.step(step, c, *a, where=w), carry, args, where)
        carry, (out, codes) = _apart_from(args, result)
        return self.settle(codes, checking.problems, (carry, args), (carry, out))

    def scan(
        self, phase: Step[Carry, Out], carry: Carry, xs: Any, *args: Any, where: Where = None
    ) -> tuple[Carry, Out]:
        rows = None if isinstance(xs, int) else xs
        checking = _Checking(phase, (carry, rows, args))
        step = partial(checking.step, overwriting(phase, where))

        def member(carry: Carry, rows: Any, args: Any, where: Where) -> tuple[Carry, Any]:
            return direct.scan(step, carry, xs if rows is None else rows, *args, where=where)

        carry, (out, codes) = _apart_from((rows, args), _vmapped(member, carry, rows, args, where))
        return self.settle(codes, checking.problems, (carry, rows, args), (carry, out))

    def settle(self, codes: Any, problems: tuple[str, ...], values: Any, result: Out) -> Out:
        """Act on the `codes` of a phase's checks."""
        if isinstance(codes, tuple) or not codes.any():
            return result
        if ledger := ledger_of(self):
            ledger.note(codes, problems)
            return result
        return settled(codes, problems, values, result)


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
