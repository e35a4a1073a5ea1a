"""Decides, at the end of each iteration, what becomes of a member that has failed a check.

It must be decided then, since a member that diverges later would have an excuse by the time that
Python looks. Either way the member is frozen. A run whose phases make no checks pays nothing.
"""

from typing import Any

import torch
from torch import Tensor

from fnrl.core.call import Call
from fnrl.engine.faults import Fault, Ledger, is_error, problem_of
from fnrl.training.loop_state import LoopState, is_finite

Verdict = tuple[Tensor, Tensor, Tensor]  # alive, diverged_at, and whether it was an error


class FaultWatch(Ledger):
    _clock: tuple[Tensor, Tensor]  # the step at which this iteration ends, and the stride
    _errors: Tensor

    def __init__(self, call: Call, iteration_steps: int) -> None:
        super().__init__(call)
        self._length, self._steps, self._stride = iteration_steps, 0, 0

    def set_clock(self, steps: int, stride: int) -> None:
        """The next iteration ends at `steps`, and each later one `stride` further."""
        self._steps, self._stride = steps, stride
        if self.codes is not None:
            self._clock[0].fill_(steps)
            self._clock[1].fill_(stride)

    def note(self, codes: Tensor, problems: tuple[str, ...]) -> None:
        if self.codes is None:  # not between phases, where it would prevent a recording
            zeros = codes.new_zeros(len(codes), dtype=torch.int64)
            self._clock, self._errors = (zeros + self._steps, zeros + self._stride), zeros.bool()
        super().note(codes, problems)

    def after_iteration(self, call: Call, loop: LoopState) -> LoopState:
        if self.codes is None:
            self._steps += self._stride
            return loop
        self._clock, (now, failed) = call.step(tick, self._clock, self.codes, loop.alive)
        verdict = loop.alive, loop.diverged_at, self._errors
        (alive, diverged_at, self._errors), _ = call.step(
            judge_checks, verdict, self.codes, now, loop.state, where=failed
        )
        return loop._replace(alive=alive, diverged_at=diverged_at)

    def check(self, loop: LoopState) -> None:
        """Raise the earliest error so far. This waits for the device."""
        if self.codes is None or not self._errors.any():
            return
        step, slot = min((int(loop.diverged_at[i]), int(i)) for i in self._errors.nonzero())
        when = f"between steps {step - self._length:,} and {step:,}"
        raise Fault.of(problem_of(self.codes[slot], self.problems), slot, when)


def tick(clock: tuple[Tensor, Tensor], code: Tensor, alive: Tensor) -> tuple[Any, Any]:
    now, stride = clock
    return (now + stride, stride), (now.clone(), alive & (code != 0))


def judge_checks(verdict: Verdict, code: Tensor, now: Tensor, state: Any) -> tuple[Verdict, Any]:
    return (torch.zeros_like(verdict[0]), now, is_error(code, is_finite(state))), ()
