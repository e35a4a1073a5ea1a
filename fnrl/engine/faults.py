"""What a `Call` does with the codes of a phase's checks: raise at once, or note them for later."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import reduce
from typing import Any, TypeVar

import torch
from torch import Tensor

from fnrl.core.call import Call, masks_around
from fnrl.core.checks import KINDS, Kind, first_code, merged
from fnrl.core.errors import FnrlError
from fnrl.core.tree import leaves, tree_map

Result = TypeVar("Result")


class Fault(FnrlError):
    """A member failed a check.

    Attributes:
        problem: the user's line, and what was wrong there.
        slot: the member's place in its shard.
        when: such as `"between steps 8 and 12"`, if that is known.
    """

    problem: str
    slot: int
    when: str

    @classmethod
    def of(cls, problem: str, slot: int, when: str = "") -> "Fault":
        fault = cls(f"{problem}. This was member {slot}{when and f', {when}'}")
        fault.problem, fault.slot, fault.when = problem, slot, when
        return fault


def is_error(code: Tensor, is_finite: Tensor) -> Tensor:
    """Whether a failed check stops the run. If not, its member has diverged."""
    kind = code % KINDS
    return (code != 0) & ((kind == Kind.CERTAIN) | ((kind == Kind.DOUBTFUL) & is_finite))


def diverged(codes: Tensor, problems: Sequence[str], values: Any) -> Tensor:
    """Raise for the first member whose code is an error. Gives `[members]`: the others that failed.

    `values` is a tree of the members' tensors, in which anything that is not finite is an excuse.
    """
    reals = [x for x in leaves(values) if isinstance(x, Tensor) and x.is_floating_point()]
    for slot in codes.nonzero()[:, 0].tolist():
        is_finite = codes.new_tensor(all(x[slot].isfinite().all() for x in reals)).bool()
        if is_error(codes[slot], is_finite):
            raise Fault.of(problem_of(codes[slot], problems), slot)
    return codes != 0


def problem_of(code: Tensor, problems: Sequence[str]) -> str:
    return problems[int(code) // KINDS - 1]


def settled(codes: Tensor, problems: Sequence[str], values: Any, result: Result) -> Result:
    """`result`, unless there is an error. A member that has diverged gets NaN for every float."""
    if not codes.any():
        return result
    spoiled = diverged(torch.func.vmap(_counted)(codes, *masks_around.get()), problems, values)

    def with_nan(x: Tensor) -> Tensor:
        rows = spoiled.reshape(-1, *[1] * (x.ndim - 1))
        return x.masked_fill(rows, torch.nan) if x.is_floating_point() else x

    return tree_map(with_nan, result)


class Ledger:
    """Each member's first failed check, kept on the device by a phase, so that nothing waits.

    Attributes:
        codes: `[members]`, numbered as `problems` are. None until a phase has made a check.
    """

    def __init__(self, call: Call) -> None:
        self.call, self.problems = call, list[str]()
        self.codes: Tensor | None = None
        self._offsets: dict[tuple[str, ...], Tensor] = {}

    @contextmanager
    def open(self) -> Iterator[None]:
        """Meanwhile the phases of its `call` raise nothing."""
        token = _open.set(self)
        try:
            yield
        finally:
            _open.reset(token)

    def note(self, codes: Tensor, problems: tuple[str, ...]) -> None:
        """`codes` are `[members]` or `[members, steps]`, and count one phase's own `problems`."""
        if self.codes is None:
            self.codes = codes.new_zeros(len(codes))
        if problems not in self._offsets:  # a tensor, so that the built code suits any run
            self._offsets[problems] = torch.full_like(self.codes, KINDS * len(self.problems))
            self.problems += problems
        given = self._offsets[problems], codes, *masks_around.get()
        self.codes, _ = self.call.step(note_checks, self.codes, *given)


_open: ContextVar[Ledger | None] = ContextVar("ledger", default=None)


def ledger_of(call: Call) -> Ledger | None:
    return ledger if (ledger := _open.get()) and ledger.call is call else None


def note_checks(first: Tensor, offset: Tensor, *found: Tensor) -> tuple[Tensor, tuple[()]]:
    code = _counted(*found)
    return merged(first, torch.where(code != 0, code + offset, code)), ()


def _counted(codes: Tensor, *masks: Tensor) -> Tensor:
    return reduce(torch.mul, masks, first_code(codes))
