"""Calls a compiled phase, handing it pointers to tensors whose layout has been checked."""

import ctypes
import struct
import threading
import time
from collections.abc import Callable, Sequence
from enum import IntEnum

import torch
from torch import Tensor

from fnrl.engine.cpu import build
from fnrl.engine.cpu.layout import CACHE_LINE
from fnrl.engine.cpu.program import generate
from fnrl.engine.cpu.trace import trace
from fnrl.engine.phase import Compilation, Phase, Pinnable, Runner
from fnrl.engine.toolchain import find_compiler


class Role(IntEnum):
    """As in `driver.h`."""

    READ = 0
    CARRIED = 1
    OUTPUT = 2
    FLOAT32_OUTPUT = 3
    FLOAT64_OUTPUT = 4


_OUTPUT_ROLES = {torch.float32: Role.FLOAT32_OUTPUT, torch.float64: Role.FLOAT64_OUTPUT}


class _Arena(threading.local):
    """Scratch memory, shared by the phases that one thread runs."""

    size = -1

    def address(self, size: int) -> int:
        if size > self.size:
            self._memory = torch.zeros(size + CACHE_LINE, dtype=torch.uint8, device="cpu")
            self._address = -(-self._memory.data_ptr() // CACHE_LINE) * CACHE_LINE
            self.size = size
        return self._address


_arena = _Arena()


class Kernel:
    """A phase as native code, for any number of members and steps."""

    reusable = True

    def __init__(self, phase: Phase, examples: Sequence[Tensor]) -> None:
        compiler, start = find_compiler(), time.perf_counter()
        traced = trace(phase, [example[:1] for example in examples])
        program = generate(phase, traced, compiler.vector_bytes)
        generated = time.perf_counter()
        library, cached = build.load(program.source, compiler)
        self.record = Compilation(
            phase.name,
            "kernel",
            generated - start,
            time.perf_counter() - generated,
            cached,
            program.flops,
        )
        self._phase, self._tables = phase, traced.tables
        self._written, self._arena_bytes = set(program.written), program.arena_bytes
        self._outputs = [(view.shape[1:], view.dtype) for view in traced.outputs[phase.carried :]]
        self._run = library.run
        self._run.argtypes = [ctypes.c_char_p, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_long]
        self._run.restype = ctypes.c_long

    def bind(self, inputs: Sequence[Tensor], where: Tensor | None, steps: int | None) -> Runner:
        """A runner for tensors with the shapes and strides of these."""
        members, scanned = len(inputs[0]), self._phase.scanned
        repacked, slots = [], []
        for slot, tensor in enumerate(inputs):
            leading = 0 if slot in self._written else 2 if slot in scanned else 1
            if not tensor[(slice(1),) * leading].is_contiguous():
                repacked.append(slot)
                tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            slots += _describe(tensor, Role(slot in self._written), slot in scanned)
        for table in self._tables:
            slots += _describe(table.expand(members, *table.shape), Role.READ)
        stacked = (members,) if steps is None else (members, steps)
        outputs = [(stacked + shape, dtype) for shape, dtype in self._outputs]
        for shape, dtype in outputs:
            role = _OUTPUT_ROLES.get(dtype, Role.OUTPUT)
            slots += _describe(
                torch.empty(shape, dtype=dtype, device="meta"), role, steps is not None
            )
        if where is not None:
            slots += _describe(where, Role.READ)
        count, carried = len(slots) // 4, self._phase.carried
        plan = struct.pack(f"{3 + len(slots)}q", members, steps or 1, count, *slots)
        pack, address, empty = (
            struct.Struct(f"{count}P").pack,
            Tensor.data_ptr,
            inputs[0].new_empty(0).new_empty,
        )

        def run(
            inputs: list[Tensor], where: Tensor | None
        ) -> tuple[list[Tensor] | None, list[Tensor]]:
            moved = bool(repacked)
            for slot in repacked:
                inputs[slot] = inputs[slot].contiguous()
            results = [empty(shape, dtype=dtype) for shape, dtype in outputs]
            rest = self._tables + results + ([] if where is None else [where])
            arena = _arena.address(self._arena_bytes)
            while True:
                pointers = pack(*map(address, inputs + rest))
                shared = self._run(plan, pointers, arena, where is not None)
                if shared < 0:
                    return inputs[:carried] if moved else None, results
                inputs[shared], moved = inputs[shared].clone(), True

        def pin(inputs: list[Tensor]) -> tuple[Callable[[], object], list[Tensor]]:
            results = [empty(shape, dtype=dtype) for shape, dtype in outputs]
            pointers = pack(*map(address, inputs + self._tables + results))
            return lambda: self._run(plan, pointers, _arena.address(self._arena_bytes), 0), results

        return run if repacked or where is not None else Pinnable(run, pin)


def _describe(tensor: Tensor, role: Role, stepped: bool = False) -> list[int]:
    """The fields of a `Slot` in `driver.h`."""
    size = tensor.element_size()
    if not tensor.numel():
        return [role, 0, 0, 0]
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return [
        role,
        tensor.stride(0) * size,
        tensor.stride(1) * size if stepped else 0,
        (last + 1) * size,
    ]
