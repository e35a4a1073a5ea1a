"""Compares the first call of each phase on a GPU with eager torch, for a sample of its members.

Inductor has bugs that show only on a device, and only at some sizes. An entry is right if

    |compiled - float64| <= MARGIN (gap + median(gap) + epsilon |float64|)
    gap = |eager - float64|

Rounding can also flip a choice, such as a ReLU's. So before an entry is called wrong, the gap is
widened to the most that rougher rounding moves it.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnrl.core.call import overwriting
from fnrl.core.errors import FnrlError
from fnrl.core.torch_private import DispatchMode, storage_id
from fnrl.core.tree import Structure, flatten, named_leaves
from fnrl.data.replay import Ring
from fnrl.engine.cuda.rounding import Float64Twin, RoughRounding
from fnrl.engine.inductor import InPlaceStep, Stepwise, compile_with_inductor
from fnrl.engine.phase import Phase

aten = torch.ops.aten
SWITCH = "FNRL_CHECK_GPU"
MOST_SAMPLED = 8  # and a quarter of the members, since eager code and float64 take more memory
MARGIN = 8
ROUGH_UNITS = (4, 4, 4, 16, 16, 16)  # each is tried in both directions
# Float64 has no finer precision to be judged by. RTOL is of the tensor's mean size.
FLOAT64_RTOL, FLOAT64_ATOL = 1e-8, 1e-13


class Miscompiled(FnrlError):
    """A compiled phase gives other results than eager torch. Its state must not be saved."""


def compile_and_check(phase: Phase, examples: Sequence[Tensor], masked: bool) -> Stepwise:
    compiled = compile_with_inductor(phase, examples, masked)
    step, is_due = compiled.step, True

    def run(*tensors: Tensor) -> Sequence[Tensor]:
        nonlocal is_due
        is_capturing = is_due and tensors[0].is_cuda and torch.cuda.is_current_stream_capturing()
        if not is_due or is_capturing or os.environ.get(SWITCH) == "0":
            return step(*tensors)
        if not any(active := comparable(phase, tensors)):
            return step(*tensors)
        outputs = checked_call(phase, step, tensors, sample_of(active))
        is_due = False
        return outputs

    compiled.step = run
    return compiled


def comparable(phase: Phase, tensors: Sequence[Tensor]) -> list[bool]:
    """The members that no mask leaves out. Any without NaN are preferred.

    Compiled code need not agree with eager torch on what NaN gives. Replay is not looked at.
    """
    inputs, mask = tensors[: phase.structure.num_leaves], tensors[phase.structure.num_leaves :]
    active = sound = mask[0] if mask else torch.ones(len(inputs[0]), device=inputs[0].device).bool()
    for x in flatten(phase.structure.unflatten(inputs), lambda node: isinstance(node, Ring))[0]:
        if isinstance(x, Tensor) and x.is_floating_point() and x.numel():
            sound = sound & ~x[:, None].amax(tuple(range(1, x.ndim + 1))).isnan()
    return (sound if sound.any() else active).tolist()


def sample_of(active: Sequence[bool]) -> slice:
    """Active members at even distances, up to the last. Taking a slice copies nothing."""
    last = max(slot for slot, is_active in enumerate(active) if is_active)
    count = min(MOST_SAMPLED, last // 4 + 1)
    distance = max(1, last // max(1, count - 1))
    spread = slice(last - (count - 1) * distance, last + 1, distance)
    return spread if all(active[spread]) else slice(last, last + 1)


def checked_call(
    phase: Phase, step: InPlaceStep, tensors: Sequence[Tensor], sample: slice
) -> Sequence[Tensor]:
    """`step(*tensors)`, or an error if that gives the `sample` other results than eager torch."""
    inputs = [x[sample] for x in tensors[: phase.structure.num_leaves]]
    reference = _Reference(phase, inputs)
    outputs = step(*tensors)
    got = reference.picked([*inputs[: phase.carried], *(x[sample] for x in outputs)])
    if wrong := reference.first_wrong(got):
        raise Miscompiled(
            f"compiled for {len(tensors[0]):,} members on {tensors[0].device}, {phase.name} gives "
            f"other results than eager torch: {wrong}. This is a fault of the compiler, so pass "
            f"compile=False, or try another release of torch. To go on all the same, set {SWITCH}=0"
        )
    return outputs


class _Write(NamedTuple):
    target: Tensor
    indices: list[Tensor | None]
    before: Tensor


class _Journal(DispatchMode):
    """Notes each scatter into an input. That is how replay is written without a copy."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.writes, self._inputs = list[_Write](), set(map(storage_id, inputs))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is aten.index_put_.default and storage_id(args[0]) in self._inputs:
            self.writes.append(_Write(args[0], args[1], aten.index(*args[:2])))
        return func(*args, **(kwargs or {}))

    @contextmanager
    def undone(self) -> Iterator[None]:
        try:
            yield
        finally:
            _undo(self.writes)


class _Reference:
    """What eager torch makes of `inputs`. It is built before the compiled call overwrites them."""

    def __init__(self, phase: Phase, inputs: list[Tensor]) -> None:
        self._phase = replace(phase, function=overwriting(phase.function, None))
        with (journal := _Journal(inputs)).undone():
            results = self._run(inputs, journal, twin := Float64Twin())
            self._writes = journal.writes
            self._places = [(write.target, _lone(write.indices)) for write in journal.writes]
            scattered = {storage_id(write.target) for write in journal.writes}
            self._slots = [s for s in phase.written if storage_id(inputs[s]) not in scattered]
            eager = self.picked(results)
            # Copies, since a result may be a view of the carry.
            self._precise = [twin.precise(x).clone() for x in eager]
            self._gaps = [*map(_distance, eager, self._precise)]
        self._inputs = [x.clone() if i in self._slots else x for i, x in enumerate(inputs)]

    def picked(self, results: Sequence[Tensor]) -> list[Tensor]:
        """Of the new carry and the outputs, what the phase writes."""
        scattered = (aten.index(*place) for place in self._places)
        return [*(results[s] for s in self._slots), *results[self._phase.carried :], *scattered]

    def first_wrong(self, got: list[Tensor]) -> str | None:
        """Says which result is beyond what rounding explains, if any is."""
        errors, trials = [*map(_distance, got, self._precise)], enumerate(ROUGH_UNITS)
        for (seed, units), sign in product(trials, (1, -1)):
            if not self._beyond(got, errors):
                return None
            self._widen_gaps(RoughRounding(sign * units, seed, self._inputs[0].device))
        return self._beyond(got, errors)

    def _beyond(self, got: list[Tensor], errors: list[Tensor]) -> str | None:
        for index, found in enumerate(zip(got, errors, self._precise, self._gaps, strict=True)):
            x, error, precise, gap = found
            if (wrong := error > _tolerance(x, precise, gap)).any():
                worst = torch.where(wrong, error, 0).argmax()
                value, right = x.take(worst).item(), precise.take(worst).item()
                return (
                    f"{int(wrong.sum()):,} of {x.numel():,} sampled entries of {self._name(index)} "
                    f"differ, such as {value:.7g} for {right:.7g}"
                )
        return None

    def _widen_gaps(self, rounding: RoughRounding) -> None:
        with (journal := _Journal(self._inputs)).undone():
            with journal:
                _undo(self._writes)  # replay as it was before the compiled call
            rough = self.picked(self._run(self._inputs, journal, rounding))
            gaps = map(_distance, rough, self._precise)
            self._gaps = [*map(torch.maximum, self._gaps, gaps)]

    def _run(
        self, inputs: list[Tensor], journal: _Journal, mode: AbstractContextManager[Any]
    ) -> list[Tensor]:
        with torch.autograd.set_multithreading_enabled(False), journal, mode:
            return self._phase.run(*inputs)

    def _name(self, index: int) -> str:
        phase = self._phase
        assert phase.output is not None
        carry, output = _paths("carry", phase.structure.child(0)), _paths("output", phase.output)
        names = [*(carry[s] for s in self._slots), *output, *["checks"] * bool(phase.problems)]
        return f"its {names[index]}" if index < len(names) else "the rows that it stores"


def _paths(name: str, structure: Structure) -> list[str]:
    tree = structure.unflatten(range(structure.num_leaves))
    return [f"{name} {path}".strip() for path in named_leaves(tree)]


def _undo(writes: Sequence[_Write]) -> None:
    for write in reversed(writes):
        aten.index_put_(*write)


def _lone(indices: list[Tensor | None]) -> list[Tensor | None]:
    """The places that are named once. Of several values for one place, a GPU keeps any."""
    rows = torch.stack(torch.broadcast_tensors(*(x for x in indices if x is not None)), -1)
    places, counts = rows.reshape(-1, rows.shape[-1]).unique(dim=0, return_counts=True)
    columns = iter(places[counts == 1].unbind(1))
    return [None if x is None else next(columns) for x in indices]


def _distance(x: Tensor, precise: Tensor) -> Tensor:
    """Infinite between different integers, and between a number and NaN."""
    if not x.is_floating_point():
        return torch.where(x == precise, 0.0, torch.inf).double()
    same = (x == precise) | (x.isnan() & precise.isnan())
    return torch.where(same, 0.0, (x - precise).abs().nan_to_num(torch.inf, torch.inf))


def _tolerance(x: Tensor, precise: Tensor, gap: Tensor) -> Tensor:
    if not x.is_floating_point() or not x.numel():
        return gap
    size, limits = precise.abs().nan_to_num(0, 0), torch.finfo(x.dtype)
    floor = FLOAT64_RTOL * size.mean() + FLOAT64_ATOL if x.dtype == torch.float64 else limits.tiny
    return MARGIN * (gap + gap.nan_to_num(0, 0).median() + limits.eps * size) + floor
