"""The compiled `Call`: finds or compiles each phase, and runs it on flat tensors."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnrl.core.call import Call, Carry, Out, Step, direct
from fnrl.core.errors import FnrlError
from fnrl.core.torch_private import layout_check
from fnrl.core.tree import Structure, flatten, named_leaves
from fnrl.engine.phase import Compilation, Compiled, Mode, Phase, Pinnable, Runner, require_tensors

Backend = Callable[[Phase, Sequence[Tensor], bool], Compiled]
"""Compiles a phase, given the inputs of one step for every member and whether a mask follows."""

KEPT_LAYOUTS = 16  # for each phase; an older one is checked afresh, but not compiled again


class _Binding(NamedTuple):
    matches: Callable[..., bool]
    run: Runner
    carry: Structure
    output: Structure


def _flatten(tree: Any, seen: Collection[Structure]) -> tuple[list[Any], Structure]:
    """Matching a known structure is several times faster than discovering it, unless it fails."""
    if len(seen) == 1:
        [structure] = seen
        with suppress(ValueError):
            return structure.flatten_up_to(tree), structure
    return flatten(tree)


class CompiledCall:
    """Compiles each phase once for each structure, shape and dtype of a member's arguments.

    `compilations` has a record of each, in order.
    """

    def __init__(
        self,
        backend: Backend,
        device: torch.device,
        on_compile: Callable[[str], object] | None = None,
    ) -> None:
        self.compilations: list[Compilation] = []
        self._backend, self._device, self._on_compile = backend, device, on_compile
        self._sites: dict[Hashable, dict[Structure, list[_Binding]]] = defaultdict(dict)
        self._compiled: dict[Hashable, tuple[Phase, Compiled]] = {}

    def __call__(self, phase: Callable[..., Out], *args: Any) -> Out:
        return self._run(phase, "call", (None, None, args), None, None)[1]

    def step(
        self, phase: Step[Carry, Out], carry: Carry, *args: Any, where: Tensor | None = None
    ) -> tuple[Carry, Out]:
        return self._run(phase, "step", (carry, None, args), where, None)

    def scan(
        self,
        phase: Step[Carry, Out],
        carry: Carry,
        xs: Any,
        *args: Any,
        where: Tensor | None = None,
    ) -> tuple[Carry, Out]:
        if isinstance(xs, int):
            return self._run(phase, "repeat", (carry, None, args), where, xs)
        return self._run(phase, "scan", (carry, xs, args), where, None)

    def any(self, flag: Tensor) -> bool:
        return direct.any(flag)

    def pinned(self, phase: Step[Carry, Out], carry: Carry, *args: Any) -> Iterator[Any]:
        """The steps of `repeated` after its first, or none if the backend cannot be pinned."""
        binding, inputs = self._find(phase, "step", (carry, None, args), None, None)
        if isinstance(binding.run, Pinnable):
            again, outputs = binding.run.pin(inputs)
            result = carry, binding.output.unflatten(outputs)
            while again() == -1:  # otherwise tensors overlap, and nothing has run
                yield result

    def _run(
        self, function: Any, mode: Mode, tree: Any, where: Tensor | None, repeats: int | None
    ) -> tuple[Any, Any]:
        binding, inputs = self._find(function, mode, tree, where, repeats)
        moved, outputs = binding.run(inputs, where)
        carry = tree[0] if moved is None else binding.carry.unflatten(moved)
        return carry, binding.output.unflatten(outputs)

    def _find(
        self, function: Any, mode: Mode, tree: Any, where: Tensor | None, repeats: int | None
    ) -> tuple[_Binding, list[Tensor]]:
        site = self._sites[function, mode, repeats, where is None, torch.get_default_dtype()]
        inputs, structure = _flatten(tree, site)
        checked = inputs if where is None else [*inputs, where]
        bindings = site.setdefault(structure, [])
        for binding in bindings:
            if binding.matches(*checked):
                break
        else:
            inputs, structure = flatten(tree)
            binding = self._bind(Phase(function, mode, structure), inputs, where, repeats)
            kept = site.setdefault(structure, [])
            kept[:] = [binding, *kept[: KEPT_LAYOUTS - 1]]
        return binding, inputs

    def _bind(
        self, phase: Phase, inputs: list[Tensor], where: Tensor | None, steps: int | None
    ) -> _Binding:
        steps = self._validate(phase, inputs, where, steps)
        examples = [x[:, 0] if i in phase.scanned else x for i, x in enumerate(inputs)]
        signature = tuple((x.shape[1:], x.dtype) for x in examples)
        key = phase.function, phase.mode, phase.structure, signature, torch.get_default_dtype()
        exact = (*key, len(inputs[0]), where is not None)
        found = self._compiled.get(key) or self._compiled.get(exact)
        if found is None:
            if self._on_compile:
                self._on_compile(phase.name)
            compiled = self._backend(phase, examples, where is not None)
            found = self._compiled[key if compiled.reusable else exact] = phase, compiled
            self.compilations.append(compiled.record)
        phase, compiled = found
        assert phase.output is not None
        matches = layout_check(inputs if where is None else [*inputs, where])
        run = compiled.bind(inputs, where, steps)
        return _Binding(matches, run, phase.structure.child(0), phase.output)

    def _validate(
        self, phase: Phase, inputs: list[Tensor], where: Tensor | None, steps: int | None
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


def repeated(
    call: Call, phase: Step[Carry, Out], carry: Carry, *args: Any
) -> Iterator[tuple[Carry, Out]]:
    """Endless `call.step`s on the same `args`, whose values the caller may change in between.

    An output lasts only until the next step. In return, the CPU kernel skips all the checks and
    allocations of a call, which cost more than a small phase does.
    """
    carry, out = call.step(phase, carry, *args)
    yield carry, out
    if isinstance(call, CompiledCall):
        yield from call.pinned(phase, carry, *args)
    while True:
        carry, out = call.step(phase, carry, *args)
        yield carry, out
