"""Checks on tensors' values, in code that cannot raise because it is vmapped or compiled.

A failed check becomes a *code*, an int32 that the phase gives beside its outputs. It is 0 if all
is well. Otherwise it is `KINDS * number + kind`, and `number` counts the phase's problems from 1.
"""

import sys
from contextvars import ContextVar, Token
from enum import IntEnum
from functools import reduce
from typing import Self

import torch
from torch import Tensor

from fnrl.core.errors import FnrlError
from fnrl.core.torch_private import is_fake, largest_outside, transform_level
from fnrl.core.user_code import line_within, user_line

KINDS = 4


class Kind(IntEnum):
    DOUBTFUL = 0  # an error, unless the member's state turns out not to be finite
    CERTAIN = 1  # an error, even though it may itself spoil the state
    DIVERGED = 2  # it came of a value that is not finite; this bit overrules the other


class Checks:
    """Collects the checks of one member's code, from beneath any `grad` or `vmap` in it.

    Attributes:
        problems: the number of each message.
        guarded: whether the user's code may run, so that indices and divisors need checking.
        line: the last of the user's that made an index, for layers that have none of their own.
    """

    _token: Token["Checks | None"]

    def __init__(self, problems: dict[str, int], guarded: bool = False) -> None:
        self.problems, self.guarded, self.line = problems, guarded, ""
        self._codes: list[Tensor] = []
        self._has_overflowed: Tensor | None = None
        self._saw_extremes: Tensor | None = None

    def __enter__(self) -> Self:
        self._level, self.root = transform_level() or 0, sys._getframe(1).f_code
        self._token = running.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        running.reset(self._token)

    def fail_where(self, wrong: Tensor, problem: str, kind: Tensor | int = Kind.DOUBTFUL) -> None:
        message = (line_within(self.root) or self.line) + problem
        number = self.problems.setdefault(message, len(self.problems) + 1)
        self.add(wrong.any().int() * (KINDS * number + kind))

    def add(self, code: Tensor) -> None:
        if self._has_overflowed is not None:
            code = torch.where(self._has_overflowed & (code != 0), code | Kind.DIVERGED, code)
        self._codes.append(largest_outside(code, self._level))

    def note_cast(self, real: Tensor) -> None:
        """`real` was made an integer, which is arbitrary if it is NaN or too large for one."""
        self.line = line_within(self.root)
        self._has_overflowed = self._or_is_extreme(self._has_overflowed, real)

    def kind_for(self, values: Tensor, wrong: Tensor) -> Tensor:
        """That of a check on floats. After extreme ones, an overflow may have left a zero."""
        self._saw_extremes = self._or_is_extreme(self._saw_extremes, values)
        judged = values.masked_fill(~wrong, 0) if values.shape == wrong.shape else values
        return torch.where(judged.isfinite().all(), (~self._saw_extremes).int(), Kind.DIVERGED)

    def code(self) -> Tensor | None:
        """That of the first check to fail. None if there were no checks."""
        return reduce(merged, self._codes) if self._codes else None

    def _or_is_extreme(self, flag: Tensor | None, real: Tensor) -> Tensor:
        found = ~(real.abs() < 2.0**63).all()
        return largest_outside(found if flag is None else found | flag, self._level)


running: ContextVar[Checks | None] = ContextVar("checks", default=None)


def require(holds: Tensor, problem: str, values: Tensor | None = None) -> None:
    """Every element of the boolean `holds` must be true, or the run stops with `problem`.

    Outside a phase this raises at once. Inside one, the code goes on with whatever it has.

    Args:
        values: the floats that were judged. If they are not finite, the member has diverged.
    """
    if (checks := running.get()) is None:
        if not is_fake(wrong := largest_outside(~holds.all(), 0)) and wrong:
            raise FnrlError(f"{user_line()}{problem}")
        return
    wrong = ~holds
    if values is not None and values.is_floating_point():
        checks.fail_where(wrong, problem, checks.kind_for(values, wrong))
    else:
        checks.fail_where(wrong, problem)


def merged(earlier: Tensor, later: Tensor) -> Tensor:
    """The first code that is not 0. A certain error after it may be what spoils the state."""
    return torch.where(earlier != 0, earlier | later & Kind.CERTAIN, later)


def first_code(codes: Tensor) -> Tensor:
    """All of `codes`, `[steps]` or `[]`, merged."""
    codes = codes.reshape(-1)
    first = codes.masked_fill((codes != 0).cumsum(0) > 1, 0).amax()
    return first | (codes & Kind.CERTAIN).amax()
