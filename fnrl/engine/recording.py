"""Runs a function of a `Call` once in Python, and from then on repeats its phases with none.

A recording reads and writes the tensors that it saw, so it is made only if the function left its
state where it was, and did nothing between its phases that could come out otherwise next time.
"""

from collections.abc import Callable, Collection, Hashable
from itertools import groupby
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from fnrl.core.call import Call
from fnrl.core.torch_private import copy_each
from fnrl.core.tree import Structure, flatten, leaves
from fnrl.engine.between_phases import BetweenPhases
from fnrl.engine.compiled import CompiledCall
from fnrl.engine.phase import Iteration, Recording

State = TypeVar("State")
Watch = Callable[[Collection[Any], Collection[Any]], Hashable | None]
"""Given the phases and what their trees hold, the Python values read between them.

It gives None if any may be changed there.
"""

ATTEMPTS = 4  # the first runs compile, and may move a tensor, as when two leaves share memory
LOG_BYTES, LOG_LENGTH = 2**28, 2048  # kept by a recording before they are set aside


class _Block(NamedTuple):
    runs: int
    tensors: list[Tensor]
    structure: Structure


class Repeated(Generic[State]):
    """`state, log = function(call, state)`, any number of times.

    Attributes:
        log: that of the latest run. The next one may overwrite it.
    """

    def __init__(
        self,
        function: Callable[[Call, State], tuple[State, Any]],
        watch: Watch | None = None,
        stacked: int | None = None,
    ) -> None:
        """`stacked` is the number of runs between calls of `take_stacked`, if that is used."""
        self.log: Any = None
        self._function, self._watch = function, watch
        self._attempts = ATTEMPTS
        self._recording: Recording | None = None
        self._history: list[Tensor] = []  # the recording's logs, `[members, room, ...]`
        self._filled = self._room = 0
        self._set_aside: list[_Block] = []
        self._stacked_runs = stacked
        self._stacked: tuple[list[Tensor], Any] | None = None

    def run(self, call: Call, state: State, count: int = 1, record: bool = True) -> State:
        """The state is donated. `record=False` is for a function that will not come again."""
        while count:
            if self._recording and self._still_holds(call, state):
                if self._filled == self._room:
                    self._set_history_aside()
                part = min(count, self._room - self._filled)
                self._recording.repeat(part, self._filled)
                self._filled, count = self._filled + part, count - part
                self.log = self._recorded_log
                continue
            self._set_history_aside()
            self._recording = None
            if record and self._attempts and isinstance(call, CompiledCall) and call.recorder:
                state = self._record(call, state)
            else:
                state, self.log = self._function(call, state)
                self._keep_log()
            count -= 1
        return state

    def take_logs(self) -> list[tuple[int, Any]]:
        """The logs since the last call, in blocks: a count of runs, and `[members, runs, ...]`.

        Use them before the next run.
        """
        blocks, self._set_aside = self._set_aside, []
        if self._filled:
            blocks.append(self._take_history())
        if len(blocks) > 1:
            blocks = [_joined([*alike]) for _, alike in groupby(blocks, key=_form)]
        return [(block.runs, block.structure.unflatten(block.tensors)) for block in blocks]

    def take_stacked(self) -> Any:
        """The same as one block, which is always in the same tensors."""
        if self._stacked and not self._set_aside:
            tensors, self._filled = self._history, 0
        else:
            [(_, log)] = self.take_logs()
            tensors, structure = flatten(log)
            if not self._stacked:
                buffers = [x.new_empty(x.shape) for x in tensors]
                self._stacked = buffers, structure.unflatten(buffers)
        copy_each(self._stacked[0], tensors)
        return self._stacked[1]

    def _take_history(self) -> _Block:
        runs, self._filled = self._filled, 0
        return _Block(runs, [x[:, :runs] for x in self._history], self._structure)

    def _keep_log(self) -> None:
        tensors, structure = flatten(self.log)
        self._set_aside.append(_Block(1, [x[:, None].clone() for x in tensors], structure))

    def _set_history_aside(self) -> None:
        if self._filled:
            block = self._take_history()
            self._set_aside.append(block._replace(tensors=[x.clone() for x in block.tensors]))

    def _record(self, call: CompiledCall, state: State) -> State:
        before, compiled = _addresses(state), len(call.compilations)
        with call.taping() as tape, BetweenPhases(call) as between:
            moved, self.log = self._function(between, state)
        self._keep_log()
        self._seen = {invocation.function for invocation in tape}, [*between.held]
        self._guards = {invocation.has_changed for invocation in tape if invocation.has_changed}
        self._watched = self._watch(*self._seen) if self._watch else ()
        log, self._structure = flatten(self.log)
        self._attempts = self._attempts - 1 if between.is_repeatable else 0
        # A phase that is made anew each time, such as a lambda, would compile during a capture.
        is_settled = len(call.compilations) == compiled and _addresses(moved) == before
        if not between.is_repeatable or self._watched is None or not is_settled:
            return moved
        fitting = max(1, min(LOG_LENGTH, LOG_BYTES // max(1, sum(x.nbytes for x in log))))
        self._room = self._stacked_runs or fitting
        self._history = [x.new_empty(len(x), self._room, *x.shape[1:]) for x in log]
        assert call.recorder
        run = Iteration(tape, lambda: leaves(self._function(call, moved)[1]), log, self._history)
        self._recording = call.recorder(call, run)
        if self._recording:
            self._call, self._state, self._addresses, self._attempts = call, moved, before, ATTEMPTS
            self._recorded_log = self._structure.unflatten(self._recording.log)
        return moved

    def _still_holds(self, call: Call, state: State) -> bool:
        if call is not self._call or not self._call.recorder:
            return False
        if self._guards and any(has_changed() for has_changed in self._guards):
            return False
        if state is not self._state:
            if _addresses(state) != self._addresses:
                return False
            self._state = state
        return self._watch is None or self._watch(*self._seen) == self._watched


def _form(block: _Block) -> Any:
    return block.structure, [(x.shape[2:], x.dtype) for x in block.tensors]


def _joined(blocks: list[_Block]) -> _Block:
    columns = zip(*(block.tensors for block in blocks), strict=True)
    runs = sum(block.runs for block in blocks)
    return _Block(runs, [torch.cat(column, 1) for column in columns], blocks[0].structure)


def _addresses(state: Any) -> tuple[list[int], Structure]:
    tensors, structure = flatten(state)
    return [x.data_ptr() for x in tensors], structure
