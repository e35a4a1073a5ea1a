"""The compiled `Call`: finds or compiles each phase, and runs it on flat tensors."""

import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnrl.core.call import Call, Carry, Out, Step, Where, direct
from fnrl.core.errors import FnrlError
from fnrl.core.torch_private import layout_check
from fnrl.core.tree import Structure, flatten, named_leaves
from fnrl.engine import reuse
from fnrl.engine.faults import ledger_of, settled
from fnrl.engine.phase import (
    Compilation,
    Compiled,
    Invocation,
    Iteration,
    Mode,
    Phase,
    Recording,
    Runner,
    phase_name,
    require_tensors,
)
from fnrl.engine.precision import current_precision
from fnrl.engine.purity import AS_A_SETTING, Guard

Backend = Callable[[Phase, Sequence[Tensor], bool], Compiled]
"""Compiles a phase, given the inputs of one step for every member and whether a mask follows."""

KEPT_LAYOUTS = 16  # for each phase; an older one is checked afresh, but not compiled again
QUIET_RENEWALS = 1  # of a phase whose Python values have changed, before a warning


class _Binding(NamedTuple):
    guard: Guard | None
    matches: Callable[..., bool]
    run: Runner
    carry: Structure
    output: Structure
    steps: int
    problems: tuple[str, ...]


def _flatten(tree: Any, seen: Collection[Structure]) -> tuple[list[Any], Structure]:
    """Matching a known structure is several times faster than discovering it, unless it fails."""
    if len(seen) == 1:
        [structure] = seen
        with suppress(ValueError):
            return structure.flatten_up_to(tree), structure
    return flatten(tree)


def expect_changes(call: Call) -> None:
    """Say that the user's code has had a turn between phases, as a callback has."""
    for guard in call.guards.values() if isinstance(call, CompiledCall) else ():
        guard.expect_changes()


def _examples(phase: Phase, inputs: list[Tensor]) -> list[Tensor]:
    return [x[:, 0] if i in phase.scanned else x for i, x in enumerate(inputs)]


@dataclass
class Usage:
    """A phase's time, and how often it ran, counting each member and each step of a scan."""

    seconds: float = 0.0
    runs: int = 0


def now(device: torch.device) -> float:
    """The time, once the device has finished its work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


class CompiledCall:
    """Compiles each phase once for each structure, shape and dtype of a member's arguments.

    Attributes:
        compilations: a record of each, in order.
        guards: for each phase that has the user's code.
        recorder: makes the recordings that `Repeated` runs. Without one, all runs in Python.
        usage: set it to a dict to have each phase timed.
    """

    def __init__(
        self,
        backend: Backend,
        device: torch.device,
        recorder: Callable[["CompiledCall", Iteration], Recording | None] | None = None,
        on_compile: Callable[[str], object] | None = None,
        shared_as: Hashable | None = None,
    ) -> None:
        """Calls with an equal `shared_as` reuse what each other compiled from built-in code."""
        self.compilations: list[Compilation] = []
        self.recorder = recorder
        self.usage: dict[str, Usage] | None = None
        self._backend, self._device, self._on_compile = backend, device, on_compile
        self._shared_as = shared_as
        self._sites: dict[Hashable, dict[Structure, list[_Binding]]] = defaultdict(dict)
        self._compiled: dict[Hashable, tuple[Phase, Compiled]] = {}
        self.guards: dict[Phase, Guard] = {}
        self._renewals = Counter[Any]()
        self._tape: list[Invocation] | None = None

    def __call__(self, phase: Callable[..., Out], *args: Any) -> Out:
        return self._run(phase, "call", (None, None, args), None, None)[1]

    def step(
        self, phase: Step[Carry, Out], carry: Carry, *args: Any, where: Where = None
    ) -> tuple[Carry, Out]:
        return self._run(phase, "step", (carry, None, args), where, None)

    def scan(
        self, phase: Step[Carry, Out], carry: Carry, xs: Any, *args: Any, where: Where = None
    ) -> tuple[Carry, Out]:
        if isinstance(xs, int):
            return self._run(phase, "repeat", (carry, None, args), where, xs)
        return self._run(phase, "scan", (carry, xs, args), where, None)

    def any(self, flag: Tensor) -> bool:
        return direct.any(flag)

    @contextmanager
    def taping(self) -> Iterator[list[Invocation]]:
        """Lists the phases that run meanwhile."""
        self._tape = []
        try:
            yield self._tape
        finally:
            self._tape = None

    def note_usage(self, name: str, seconds: float, runs: int) -> None:
        assert self.usage is not None
        usage = self.usage.setdefault(name, Usage())
        usage.seconds, usage.runs = usage.seconds + seconds, usage.runs + runs

    def _run(
        self, function: Any, mode: Mode, tree: Any, where: Where, repeats: int | None
    ) -> tuple[Any, Any]:
        binding, inputs = self._find(function, mode, tree, where, repeats)
        if (guard := binding.guard) and guard.has_changed() and self._drop_stale(guard, inputs):
            binding, inputs = self._find(function, mode, tree, where, repeats)
        if self.usage is None:
            moved, outputs = binding.run(inputs, where)
        else:
            members = len(inputs[0]) if where is None else int(where.sum())
            with torch.profiler.record_function(name := phase_name(function)):
                start = now(self._device)
                moved, outputs = binding.run(inputs, where)
                self.note_usage(name, now(self._device) - start, members * binding.steps)
        if self._tape is not None:
            notes = moved is None, binding.guard.has_changed if binding.guard else None
            self._tape.append(Invocation(function, binding.run, inputs, where, outputs, *notes))
        carry = tree[0] if moved is None else binding.carry.unflatten(moved)
        if not binding.problems:
            return carry, binding.output.unflatten(outputs)
        result, codes = (carry, binding.output.unflatten(outputs[:-1])), outputs[-1]
        if ledger := ledger_of(self):
            ledger.note(codes, binding.problems)
            return result
        return settled(codes, binding.problems, (carry, tree[1:]), result)

    def _drop_stale(self, guard: Guard, inputs: list[Tensor]) -> bool:
        """Forget its phase, if what the user has changed would make that run otherwise."""
        phase = next(phase for phase, each in self.guards.items() if each is guard)
        if not (cause := guard.stale_by(_examples(phase, inputs))):
            return False
        del self.guards[phase]
        self._compiled = {key: x for key, x in self._compiled.items() if x[0] is not phase}
        for bindings in (each for site in self._sites.values() for each in site.values()):
            bindings[:] = [binding for binding in bindings if binding.guard is not guard]
        self._renewals[phase.function] += 1
        if self._renewals[phase.function] == QUIET_RENEWALS + 1:
            message = f"{cause} keeps changing, and each time {phase.name} is compiled again"
            warnings.warn(f"{message}, which is slow; {AS_A_SETTING}", RuntimeWarning, stacklevel=1)
        return True

    def _find(
        self, function: Any, mode: Mode, tree: Any, where: Where, repeats: int | None
    ) -> tuple[_Binding, list[Tensor]]:
        numbers = torch.get_default_dtype(), current_precision()
        site = self._sites[function, mode, repeats, where is None, numbers]
        inputs, structure = _flatten(tree, site)
        checked = inputs if where is None else [*inputs, where]
        for binding in site.setdefault(structure, []):
            if binding.matches(*checked):
                return binding, inputs
        inputs, structure = flatten(tree)
        binding = self._bind(Phase(function, mode, structure), inputs, where, repeats)
        site[structure] = [binding, *site.get(structure, [])[: KEPT_LAYOUTS - 1]]
        return binding, inputs

    def _bind(
        self, phase: Phase, inputs: list[Tensor], where: Where, steps: int | None
    ) -> _Binding:
        steps = self._validate(phase, inputs, where, steps)
        phase, compiled = self._compile(phase, _examples(phase, inputs), where is not None)
        assert phase.output is not None
        matches = layout_check(inputs if where is None else [*inputs, where])
        run = compiled.bind(inputs, where, steps)
        guard, carry = self.guards.get(phase), phase.structure.child(0)
        return _Binding(guard, matches, run, carry, phase.output, steps or 1, phase.problems)

    def _compile(
        self, phase: Phase, examples: list[Tensor], masked: bool
    ) -> tuple[Phase, Compiled]:
        signature = tuple((x.shape[1:], x.dtype) for x in examples)
        general = phase.mode, phase.structure, signature, torch.get_default_dtype(), phase.precision
        forms = general, (*general, len(examples[0]), masked)
        for form in forms:
            if found := self._compiled.get((phase.function, form)):
                return found
        name = reuse.lasting_name(phase)
        phase.is_built_in, name = bool(name), self._shared_as and name
        earlier = (reuse.kept.get((self._shared_as, name, form)) for form in forms if name)
        found = next(filter(None, earlier), None)
        if found is None:
            if self._on_compile:
                self._on_compile(phase.name)
            if guard := Guard.of(phase, examples):
                guard.refuse_impurity(examples)
            found = phase, self._backend(phase, examples, masked)
            if guard:
                guard.settle()
                self.guards[phase] = guard
        form = forms[not found[1].reusable]
        self._compiled[phase.function, form] = found
        self.compilations.append(found[1].record)
        if name:
            reuse.keep((self._shared_as, name, form), found)
        return found

    def _validate(
        self, phase: Phase, inputs: list[Tensor], where: Where, steps: int | None
    ) -> int | None:
        """Check what the backends rely on. Returns the length of the scan, if this is one."""
        tree = phase.structure.unflatten(inputs)
        require_tensors(tree, f"{phase.name} is given")
        if not inputs or not inputs[0].ndim or not len(inputs[0]):
            raise FnrlError(f"{phase.name} needs tensors whose first axis has at least one member")
        members = inputs[0].shape[:1]
        if phase.mode == "scan" and phase.scanned:
            steps = (*inputs[phase.scanned[0]].shape, 0, 0)[1]
        if phase.mode in ("scan", "repeat") and (steps or 0) < 1:
            raise FnrlError(f"a scan of {phase.name} needs at least one step")
        for index, tensor in enumerate(inputs):
            leading = (*members, steps) if index in phase.scanned else tuple(members)
            if tensor.shape[: len(leading)] != leading or tensor.device.type != self._device.type:
                path = list(named_leaves(tree))[index].partition(".")[2]
                raise FnrlError(
                    f"{phase.name} is given {list(tensor.shape)} on {tensor.device} at {path!r}; "
                    f"it needs leading axes {list(leading)}, on {self._device}"
                )
        mask = (members, torch.bool, inputs[0].device)
        if where is not None and (where.shape, where.dtype, where.device) != mask:
            raise FnrlError(f"`where` for {phase.name} must hold one boolean for each member")
        return steps
