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


class FaultWatch:
    def __init__(self, call: Call, iteration_steps: int) -> None:
        self.ledger, self._length = Ledger(call), iteration_steps
        self._steps = self._stride = 0
        self._clock: tuple[Tensor, Tensor] | None = None  # the step, and the stride
        self._errors: Tensor | None = None

    def set_clock(self, steps: int, stride: int) -> None:
        """The next iteration ends at `steps`, and each later one `stride` further."""
        self._steps, self._stride = steps, stride
        if self._clock:
            self._clock[0].fill_(steps)
            self._clock[1].fill_(stride)

    def after_iteration(self, call: Call, loop: LoopState) -> LoopState:
        if (codes := self.ledger.codes) is None:
            self._steps += self._stride
            return loop
        if self._clock is None or self._errors is None:
            now, stride = (torch.full_like(loop.sampling, n) for n in (self._steps, self._stride))
            self._clock, self._errors = (now, stride), torch.zeros_like(loop.alive)
        self._clock, (now, failed) = call.step(tick, self._clock, codes, loop.alive)
        verdict = loop.alive, loop.diverged_at, self._errors
        (alive, diverged_at, self._errors), _ = call.step(
            judge_checks, verdict, codes, now, loop.state, where=failed
        )
        return loop._replace(alive=alive, diverged_at=diverged_at)

    def check(self, loop: LoopState) -> None:
        """Raise the earliest error so far. This waits for the device."""
        if self._errors is None or self.ledger.codes is None or not self._errors.any():
            return
        step, slot = min((int(loop.diverged_at[i]), int(i)) for i in self._errors.nonzero())
        when = f"between steps {step - self._length:,} and {step:,}"
        raise Fault.of(problem_of(self.ledger.codes[slot], self.ledger.problems), slot, when)


def tick(clock: tuple[Tensor, Tensor], code: Tensor, alive: Tensor) -> tuple[Any, Any]:
    now, stride = clock
    return (now + stride, stride), (now.clone(), alive & (code != 0))


def judge_checks(verdict: Verdict, code: Tensor, now: Tensor, state: Any) -> tuple[Verdict, Any]:
    return (torch.zeros_like(verdict[0]), now, is_error(code, is_finite(state))), ()
