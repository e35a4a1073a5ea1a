"""`Call`: how an algorithm runs its phases, without knowing for how many members."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from fnrl.core.tree import leaves, select, stack, take, tree_map

Carry = TypeVar("Carry")
Out = TypeVar("Out")
Step = Callable[..., tuple[Carry, Out]]
Where = Tensor | None  # whether each member takes a step; None if all do


class Call(Protocol):
    """Runs phases: pure functions of one member's pytrees.

    For an ensemble, every tensor that goes in or comes out has a leading member axis. So code
    that holds a `Call` only passes trees along and combines masks; tensor work is a phase's job.
    A phase is compiled once for each function object, so pass functions and bound methods,
    not a fresh lambda each time. Anything that is not a tensor travels in `Static`.
    """

    def __call__(self, phase: Callable[..., Out], *args: Any) -> Out:
        """`phase(*args)`. The result shares no memory with the arguments."""

    def step(
        self, phase: Step[Carry, Out], carry: Carry, *args: Any, where: Where = None
    ) -> tuple[Carry, Out]:
        """`carry, out = phase(carry, *args)`, where the carry keeps its shapes and dtypes.

        The carry is donated: its tensors may be overwritten, so use only the one returned.
        A member whose `where` is false keeps its carry, and its `out` is `skipped(out)`.
        """

    def scan(
        self, phase: Step[Carry, Out], carry: Carry, xs: Any, *args: Any, where: Where = None
    ) -> tuple[Carry, Out]:
        """`step(phase, carry, x, *args)` for each `x` along the first axis of `xs`.

        An integer `xs` is a number of repeats, and the phase then takes no `x`.
        The outputs are stacked along a new first axis (after the member axis).
        """

    def any(self, flag: Tensor) -> bool:
        """Whether `flag` is set for any member. This waits for the device, so use it rarely."""
        return bool(flag.any())


def skipped(out: Out) -> Out:
    """What a masked step reports: NaN for floats, and zero or false otherwise."""
    return tree_map(lambda x: torch.full_like(x, torch.nan if x.is_floating_point() else 0), out)


@dataclass(frozen=True)
class Scattering:
    """A step that writes a few rows of a large carry, by the `index_put` that it is given first.

    Compiled code does that in place by itself. An uncompiled ensemble would copy the carry.
    """

    function: Callable[..., Any]

    def __call__(self, *args: Any) -> Any:
        return self.function(Tensor.index_put, *args)


def overwriting(phase: Step[Carry, Out], where: Where) -> Step[Carry, Out]:
    """`phase`, in the form that is quickest to run uncompiled on a carry that is donated."""
    if isinstance(phase, Scattering) and where is None:
        return partial(phase.function, Tensor.index_put_)
    return phase


class Direct(Call):
    """The `Call` for one member: plain function calls that change no input."""

    def __call__(self, phase: Callable[..., Out], *args: Any) -> Out:
        return phase(*args)

    def step(
        self, phase: Step[Carry, Out], carry: Carry, *args: Any, where: Where = None
    ) -> tuple[Carry, Out]:
        moved, out = phase(carry, *args)
        if where is None:
            return moved, out
        return select(where, moved, carry), select(where, out, skipped(out))

    def scan(
        self, phase: Step[Carry, Out], carry: Carry, xs: Any, *args: Any, where: Where = None
    ) -> tuple[Carry, Out]:
        outs = []
        for index in range(xs if isinstance(xs, int) else len(leaves(xs)[0])):
            x = () if isinstance(xs, int) else (take(xs, index),)
            carry, out = self.step(phase, carry, *x, *args, where=where)
            outs.append(out)
        return carry, stack(outs)


masks_around: ContextVar[tuple[Tensor, ...]] = ContextVar("masks", default=())
"""Those of the `Masked` calls that a phase is within. A masked member's checks do not count."""


@dataclass(frozen=True)
class Masked:
    """A `Call` whose steps move only the members in `mask`."""

    call: Call
    mask: Tensor

    def __call__(self, phase: Callable[..., Out], *args: Any) -> Out:
        token = masks_around.set((*masks_around.get(), self.mask))
        try:
            return self.call(phase, *args)
        finally:
            masks_around.reset(token)

    def step(
        self, phase: Step[Carry, Out], carry: Carry, *args: Any, where: Where = None
    ) -> tuple[Carry, Out]:
        return self.call.step(phase, carry, *args, where=self._within(where))

    def scan(
        self, phase: Step[Carry, Out], carry: Carry, xs: Any, *args: Any, where: Where = None
    ) -> tuple[Carry, Out]:
        return self.call.scan(phase, carry, xs, *args, where=self._within(where))

    def any(self, flag: Tensor) -> bool:
        return self.call.any(flag & self.mask)

    def _within(self, where: Where) -> Tensor:
        return self.mask if where is None else self.mask & where


direct = Direct()
