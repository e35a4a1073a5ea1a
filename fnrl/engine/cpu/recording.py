"""Repeats a recorded iteration in C: for each member, each iteration, each phase.

A member's networks then stay in the cache from one iteration to the next.
"""

from collections.abc import Iterable, Sequence
from ctypes import Array, addressof, c_int64, create_string_buffer

from fnrl.engine.compiled import CompiledCall
from fnrl.engine.cpu.arena import arena
from fnrl.engine.cpu.member_loop import Bound
from fnrl.engine.cpu.team import team
from fnrl.engine.phase import Iteration, phase_name


class NativeRecording:
    def __init__(self, call: CompiledCall, iteration: Iteration, runners: Sequence[Bound]) -> None:
        self.log = iteration.log
        self._call, self._iteration = call, iteration  # this keeps the tensors alive
        self._pointers = [
            create_string_buffer(runner.pointers(phase.inputs, phase.outputs, phase.where))
            for runner, phase in zip(runners, iteration.phases, strict=True)
        ]
        self._arena_bytes = max(runner.loop.arena_bytes for runner in runners)
        self._is_shared = any(runner.loop.is_shared for runner in runners)
        self._repeat = runners[0].loop.repeat
        # The `Recording`, `Instruction` and `Logged` of `driver.h`.
        self._instructions = _words(
            (runner.loop.address, addressof(runner.plan), addressof(data), runner.masked, 0, 0)
            for runner, data in zip(runners, self._pointers, strict=True)
        )
        self._logged = _words(
            (x.data_ptr(), kept.data_ptr(), x[0].nbytes, kept[0].nbytes)
            for x, kept in zip(iteration.log, iteration.history, strict=True)
        )
        members, lists = len(iteration.phases[0].inputs[0]), (self._instructions, self._logged)
        self._recording = _words([(members, len(runners), len(self.log), *map(addressof, lists))])

    def repeat(self, count: int, position: int) -> None:
        usage = self._call.usage
        if self._is_shared:
            team.start()
        scratch = arena.address(self._arena_bytes)
        self._repeat(self._recording, scratch, count, position, usage is not None)
        arena.check()
        if usage is None:
            return
        for index, phase in enumerate(self._iteration.phases):
            counters = slice(6 * index + 4, 6 * index + 6)
            nanoseconds, runs = self._instructions[counters]
            self._instructions[counters] = [0, 0]
            self._call.note_usage(phase_name(phase.function), nanoseconds / 1e9, runs)


def record_natively(call: CompiledCall, iteration: Iteration) -> NativeRecording | None:
    """None if a phase fell back to `torch.compile`, or had to copy one of its arguments."""
    runners = [p.run for p in iteration.phases if isinstance(p.run, Bound) and p.in_place]
    if not runners or len(runners) < len(iteration.phases):
        return None
    dense = all(x.is_contiguous() for x in iteration.log)
    return NativeRecording(call, iteration, runners) if dense else None


def _words(rows: Iterable[Sequence[int]]) -> Array[c_int64]:
    numbers = [number for row in rows for number in row]
    return (c_int64 * len(numbers))(*numbers)
