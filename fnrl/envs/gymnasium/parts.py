"""Some members' Gymnasium environments, here or in a process of their own, behind requests."""

import os
import pickle
import signal
import subprocess
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from itertools import pairwise
from multiprocessing.connection import Connection, Pipe
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from fnrl.core.errors import FnrlError, blamed, slot_of
from fnrl.core.signals import handle
from fnrl.envs.gymnasium.bridge import GymBatch

Opening = Callable[[Tensor], GymBatch]  # of the members' keys
CLOSING_SECONDS = 10
_SERVE = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(sys.argv[1])"


class Here:
    """Answers each request at once. The first answer is the first observation."""

    def __init__(self, opening: Opening, keys: Tensor) -> None:
        self.members = slice(0, len(keys))
        self.envs = opening(keys)
        self._answer: Any = self.envs.obs

    def send(self, request: str, *args: Any) -> None:
        result = getattr(self.envs, request)(*args)
        if request == "step":
            result = self.envs.obs, self.envs.logged, *result
        self._answer = (self.envs.obs, result) if request == "restore" else result

    def receive(self) -> Any:
        return self._answer

    def close(self) -> None:
        self.envs.close()


class Elsewhere:
    """A `Here` in a new interpreter, which ends when its connection closes."""

    def __init__(self, members: slice) -> None:
        self.members, self._owed = members, 0
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _SERVE, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"OMP_NUM_THREADS": "1"},
            )

    def send(self, request: str, *args: Any) -> None:
        self.send_bytes(pickle.dumps((request, *args)))

    def send_bytes(self, pickled: bytes) -> None:
        while self._owed:  # an answer that another part's fault left unread
            with suppress(FnrlError):
                self.receive()
        self._owed += 1
        with suppress(ConnectionError):  # `receive` will report its death
            self._connection.send_bytes(pickled)

    def receive(self) -> Any:
        self._owed -= 1
        try:
            messages, answer = pickle.loads(self._connection.recv_bytes())
        except (EOFError, ConnectionError):
            raise FnrlError(
                f"a process that steps environments died with exit status {self._process.wait()}; "
                "to see a crash in the environment, use device='cpu' and workers=1"
            ) from None
        for message in messages:
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        if isinstance(answer, FnrlError):
            slot = slot_of(answer)
            raise answer if slot is None else blamed(answer, self.members.start + slot)
        return answer

    def close(self) -> None:
        self._connection.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(CLOSING_SECONDS)
        self._process.kill()
        self._process.wait()


Part = Here | Elsewhere


def open_parts(opening: Opening, keys: Tensor, processes: int, stack: ExitStack) -> list[Part]:
    """Parts that `stack` will close. A factory that cannot be sent to a process stays here."""
    count = min(processes, len(keys))
    cuts = [len(keys) * index // count for index in range(count + 1)]
    spans, dtype = [slice(*pair) for pair in pairwise(cuts)], torch.get_default_dtype()
    try:
        openings = [cloudpickle.dumps((dtype, opening, keys[s])) for s in spans if count > 1]
    except Exception as error:
        message = f"the environments step on one core, since they cannot be pickled ({error})"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        openings = []
    if not openings:
        return [stack.enter_context(closing(Here(opening, keys)))]
    parts = [stack.enter_context(closing(Elsewhere(span))) for span in spans]
    for part, pickled in zip(parts, openings, strict=True):
        part.send_bytes(pickled)
    return [*parts]


def serve(descriptor: str) -> None:
    # The trainer needs these environments until it has saved, whoever else gets the signal.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        handle(number, lambda *_: None)
    connection, part = Connection(int(descriptor)), None
    with ExitStack() as stack, suppress(EOFError, ConnectionError):
        caught = stack.enter_context(warnings.catch_warnings(record=True))
        while True:
            request = pickle.loads(connection.recv_bytes())
            try:
                if part is None:
                    torch.set_default_dtype(request[0])
                    part = stack.enter_context(closing(Here(*request[1:])))
                else:
                    part.send(*request)
                answer = part.receive()
            except FnrlError as error:
                answer = error  # its cause is not pickled
            connection.send_bytes(pickle.dumps(([str(each.message) for each in caught], answer)))
            caught.clear()
