"""Spreads a `Bridge` over processes, each of which has a part of the members."""

import pickle
import signal
import subprocess
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from itertools import pairwise
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fnrl.core import imported_values
from fnrl.core.children import Child
from fnrl.core.errors import FnrlError, blamed, slot_of
from fnrl.core.signals import handle
from fnrl.core.tree import take
from fnrl.envs.gymnasium.action_log import kept_steps
from fnrl.envs.gymnasium.bridge import Bridge

Opening = Callable[[Tensor], Bridge]  # of the members' keys
CLOSING_SECONDS = 10


class Part(Child):
    """A `Bridge` in a new interpreter, which ends when its connection closes."""

    def __init__(self, members: slice) -> None:
        super().__init__(serve)
        self.members, self._unread = members, 0

    def post(self, pickled: bytes) -> None:
        while self._unread:  # an answer that another part's fault left unread
            with suppress(FnrlError):
                self.receive()
        self._unread += 1
        super().post(pickled)

    def receive(self) -> Any:
        self._unread -= 1
        try:
            messages, answer = pickle.loads(self.connection.recv_bytes())
        except (EOFError, ConnectionError):
            raise FnrlError(
                f"a process that steps environments died with exit status {self.process.wait()}; "
                "to see a crash in the environment, use device='cpu' and workers=1"
            ) from None
        for message in messages:
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        if isinstance(answer, FnrlError):
            slot = slot_of(answer)
            raise answer if slot is None else blamed(answer, self.members.start + slot)
        return answer

    def close(self) -> None:
        self.connection.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(CLOSING_SECONDS)
        self.process.kill()
        self.process.wait()


class SpreadBridge:
    """Has the methods of a `Bridge`, and puts each request to all its parts at once."""

    def __init__(self, spans: list[slice], openings: list[bytes]) -> None:
        with ExitStack() as stack:
            self._parts = [stack.enter_context(closing(Part(span))) for span in spans]
            for part, pickled in zip(self._parts, openings, strict=True):
                part.post(pickled)
            firsts = [part.receive() for part in self._parts]
            self.close = stack.pop_all().close
        self._arrays = [np.concatenate(pieces) for pieces in zip(*firsts, strict=True)]

    def arrays(self) -> list[np.ndarray]:
        return self._arrays

    def step(self, action: Any, active: np.ndarray | None) -> None:
        self._copy(self._ask("step", lambda members: take((action, active), members)))

    def restart(self, seeds: np.ndarray | None, anew: bool) -> None:
        self._ask("restart", lambda members: (take(seeds, members), anew))
        self._copy(self._ask("arrays"))

    def mark(self) -> None:
        self._ask("mark")

    def roll_back(self) -> None:
        self._ask("roll_back")

    def snapshot(self) -> dict[str, Tensor]:
        pieces = self._ask("snapshot")
        return {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}

    def restore(self, snapshot: Mapping[str, Tensor]) -> np.ndarray:
        # The members' actions are laid end to end. Everything else has a row for each member.
        ends = np.cumsum([0, *kept_steps(snapshot["length"].numpy()).max(1)])

        def share(members: slice) -> list[dict[str, Tensor]]:
            steps = slice(ends[members.start], ends[members.stop])
            return [{n: x[steps if "actions" in n else members] for n, x in snapshot.items()}]

        lost = np.concatenate(self._ask("restore", share))
        self._copy(self._ask("arrays"))
        return lost

    def _ask(self, method: str, arguments: Callable[[slice], Any] = lambda _: ()) -> list[Any]:
        for part in self._parts:
            part.post(pickle.dumps((method, *arguments(part.members))))
        return [part.receive() for part in self._parts]

    def _copy(self, answers: list[Any]) -> None:
        for part, arrays in zip(self._parts, answers, strict=True):
            for array, values in zip(self._arrays, arrays, strict=True):
                array[part.members] = values


def open_bridge(opening: Opening, keys: Tensor, processes: int) -> Bridge | SpreadBridge:
    """A factory that cannot be sent to a process stays here."""
    if (count := min(processes, len(keys))) == 1:
        return opening(keys)
    cuts = [len(keys) * index // count for index in range(count + 1)]
    spans, dtype = [slice(*pair) for pair in pairwise(cuts)], torch.get_default_dtype()
    try:
        pickled = imported_values.dumps(opening)
        openings = [pickle.dumps((dtype, pickled, keys[span])) for span in spans]
    except Exception as error:
        message = f"the environments step on one core, since they cannot be pickled ({error})"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    else:
        return SpreadBridge(spans, openings)
    return opening(keys)


def serve(connection: Connection) -> None:
    # The trainer needs these environments until it has saved, whoever else gets the signal.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        handle(number, lambda *_: None)
    bridge = None
    with ExitStack() as stack, suppress(EOFError, ConnectionError):
        caught = stack.enter_context(warnings.catch_warnings(record=True))
        while True:
            request = pickle.loads(connection.recv_bytes())
            try:
                if bridge is None:
                    dtype, pickled, keys = request
                    torch.set_default_dtype(dtype)
                    bridge = stack.enter_context(closing(imported_values.loads(pickled)(keys)))
                    answer: Any = bridge.arrays()
                else:
                    result = getattr(bridge, request[0])(*request[1:])
                    answer = bridge.arrays() if request[0] == "step" else result
            except FnrlError as error:
                answer = error  # its cause is not pickled
            connection.send_bytes(pickle.dumps(([str(each.message) for each in caught], answer)))
            caught.clear()
