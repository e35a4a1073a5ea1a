"""Compiled code holds what a phase's Python did once. This finds out whether that stays true.

A snapshot of the state that the user's code can reach shows what changes. Running the phase again
shows whether its results depend on that, so a cache, a print or a log does no harm.
"""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from fnrl.core.errors import FnrlError
from fnrl.core.holders import Change, Numbers
from fnrl.core.reachable import Reachable, leaving_no_mark, line_of_change
from fnrl.core.user_code import user_line
from fnrl.engine import reuse
from fnrl.engine.fingerprint import Fingerprint, Origins
from fnrl.engine.phase import Phase
from fnrl.engine.stand_ins import hide, moves_unseen, put_far_ahead

FROM_A_KEY = (
    "draw by torch.rand or the like in a loss or a module, and elsewhere from a key, by fnrl.random"
)
IN_THE_STATE = (
    "keep it as a tensor in the state or as a module's buffer, or work it out from "
    "state.experience.steps; or pass compile=False"
)
AS_A_SETTING = (
    "make it a setting, such as a loss's keyword `*, beta=0.5`, and change state.settings in an "
    "intervention"
)
MOST_SUSPECTS = 8  # that are tried one by one
FUTILE_RUNS, TRIES = 50, 5


class Impure(FnrlError):
    """Unlike other errors, it would come whatever the sizes and the data."""


class Guard:
    """Knows how a phase ran when it was compiled, and whether it would still run so."""

    def __init__(self, phase: Phase, examples: Sequence[Tensor], reach: Reachable) -> None:
        """It runs the phase for one member. `reach` is from before that."""
        self._phase = replace(phase)
        self._origins, self._futile = Origins(), 0
        self._own, self._unread = list[Change](), list[Change]()  # changes that are ignored
        self._reach, self._first = reach, self._run(examples)

    @classmethod
    def of(cls, phase: Phase, examples: Sequence[Tensor]) -> "Guard | None":
        """None if the phase has none of the user's code."""
        if reuse.lasting_name(phase):
            return None
        reach = Reachable(_roots(phase))
        return cls(phase, examples, reach) if reach.has_users_code else None

    def refuse_impurity(self, examples: Sequence[Tensor], only_draws: bool = False) -> None:
        """Refuse a phase that would do otherwise at a later call, because of its own calls.

        Even uncompiled, one draw in Python would serve all members, and follow no seed of theirs.
        """
        if not self._reach.may_vary():
            return
        first_changes = self._reach.changes()
        with self._trying() as reach:
            second = self._run(examples)
            changes, draws = reach.changes(), reach.draws()
            for draw in draws:
                lines = (self._line_of(reach, draw, examples) for _ in range(TRIES))
                if (line := next(lines)) and {*lines} == {line}:  # or else another thread drew
                    raise Impure(
                        f"{line}this draws from {draw.name}, so all members would share one draw, "
                        f"and compiled code would keep it for the whole run; {FROM_A_KEY}"
                    )
            if only_draws:
                return
            unseen = [entry for entry in reach.entries() if moves_unseen(entry.new)]
            if second.digest != self._first.digest:
                self._refuse_unrepeatable(reach, second, examples)
            if culprit := self._needed(reach, changes + unseen, examples):
                raise self._changes_itself(reach, culprit, examples)
            if second.digest != self._first.digest and (suspects := changes + first_changes):
                raise self._changes_itself(reach, suspects[0], examples)
        self._own = [x for x in changes if isinstance(x.holder, Numbers) or x.holder.is_foreign]

    def settle(self) -> None:
        """Take the state as it is now for the one that was compiled."""
        self._reach = Reachable(_roots(self._phase), {x.place for x in self._own + self._unread})

    def expect_changes(self) -> None:
        self._reach.expect_changes()

    def has_changed(self) -> bool:
        return self._reach.has_changed()

    def stale_by(self, examples: Sequence[Tensor]) -> str | None:
        """After others have changed the state: what says why the phase would now run otherwise."""
        changes = self._reach.changes()
        with self._trying() as reach:
            is_same = self._run(examples).digest == self._first.digest and not self._first.error
            read = self._read(reach, changes, examples)
        cause = next((f"{line}{change.name}" for change, line in read), "something that it reads")
        if not is_same:
            return cause
        self._unread = [] if read else self._unread + changes  # what it reads may lead elsewhere
        self.settle()
        if (futile := self._futile + bool(read)) == FUTILE_RUNS > self._futile:
            message = f"{cause} keeps changing, and each time {self._phase.name} is run to check it"
            warnings.warn(f"{message}, which is slow; {AS_A_SETTING}", RuntimeWarning, stacklevel=1)
        self._futile = futile
        return None

    def follows(self, examples: Sequence[Tensor]) -> str | None:
        """As `stale_by`, but also if it would be stale once these changes have gone on for long."""
        changes = self._reach.changes()
        with self._trying() as reach:
            culprit = self._needed(reach, changes, examples)
            read = self._read(reach, [culprit], examples) if culprit else []
        return next((f"{line}{x.name}" for x, line in read), None) or self.stale_by(examples)

    def _run(self, examples: Sequence[Tensor], with_lines: bool = False) -> Fingerprint:
        return Fingerprint(self._phase.run, examples, self._origins, with_lines)

    @contextmanager
    def _trying(self) -> Iterator[Reachable]:
        """Runs that are made meanwhile leave no mark."""
        with leaving_no_mark(_roots(self._phase)) as reach, redirect_stdout(io.StringIO()):
            yield reach

    def _needed(
        self, reach: Reachable, changes: list[Change], examples: Sequence[Tensor]
    ) -> Change | None:
        """One of `changes` that would alter the results if it went on."""

        def matter(some: list[Change]) -> bool:
            for answer in (True, False):
                reach.restore()
                for change in some:
                    put_far_ahead(change, answer)
                if self._run(examples).digest != self._first.digest:
                    return True
            return False

        if not changes or not matter(changes):
            return None
        return next((x for x in changes[1:MOST_SUSPECTS] if matter([x])), changes[0])

    def _read(
        self, reach: Reachable, changes: list[Change], examples: Sequence[Tensor]
    ) -> list[tuple[Change, str]]:
        """Those of `changes` whose places the phase may read, each with the line that does."""

        def line_reading(some: list[Change]) -> str | None:
            reach.restore()
            if not all(hide(reach, change) for change in some):
                return ""
            found = self._run(examples)
            if found.digest == self._first.digest:
                return None
            return user_line(found.error) if found.error else ""

        if (line := line_reading(changes)) is None:
            return []
        if not 1 < len(changes) <= MOST_SUSPECTS:
            return [(change, line) for change in changes]
        lines = [(change, line_reading([change])) for change in changes]
        return sorted(((x, line) for x, line in lines if line is not None), key=lambda x: not x[1])

    def _refuse_unrepeatable(
        self, reach: Reachable, second: Fingerprint, examples: Sequence[Tensor]
    ) -> None:
        """If it differs even from the same state, that is for something which cannot be seen."""
        reach.restore()
        if (third := self._run(examples, with_lines=True)).digest != second.digest:
            raise _unrepeatable(third.line_unlike(second))

    def _changes_itself(
        self, reach: Reachable, change: Change, examples: Sequence[Tensor]
    ) -> Impure:
        line = self._line_of(reach, change, examples)
        line = line or next((line for _, line in self._read(reach, [change], examples)), "")
        if change.old is change.new:
            return _unrepeatable(line)
        return Impure(
            f"{line}each call changes {change.name}, and the results depend on it, but compiled "
            f"code runs its Python only once; {IN_THE_STATE}"
        )

    def _line_of(self, reach: Reachable, change: Change, examples: Sequence[Tensor]) -> str:
        reach.restore()
        change.holder.restore()  # it may be from an earlier snapshot
        return line_of_change(change, partial(self._run, examples))


def _unrepeatable(line: str) -> Impure:
    return Impure(
        f"{line}a value here differs from call to call, as one from a clock, an iterator or an "
        "unseeded generator does, and compiled code would keep the first; count by "
        f"state.experience.steps, and {FROM_A_KEY}"
    )


def _roots(phase: Phase) -> Any:
    return phase.function, phase.structure.unflatten([None] * phase.structure.num_leaves)
