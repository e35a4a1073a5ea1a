"""Some members' Gymnasium environments, here or in a process of their own, behind requests."""

import pickle
import signal
import subprocess
import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from itertools import pairwise
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from fnrl.core.children import Child
from fnrl.core.errors import FnrlError, blamed, slot_of
from fnrl.core.signals import handle
from fnrl.envs.gymnasium.bridge import Bridge

Opening = Callable[[Tensor], Bridge]  # of the members' keys
CLOSING_SECONDS = 10


class InlinePart:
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


class ChildPart(Child):
    """An `InlinePart` in a new interpreter, which ends when its connection closes."""

    def __init__(self, members: slice) -> None:
        super().__init__(serve)
        self.members, self._unread = members, 0

    def send(self, request: str, *args: Any) -> None:
        self.post(pickle.dumps((request, *args)))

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


Part = InlinePart | ChildPart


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
        return [stack.enter_context(closing(InlinePart(opening, keys)))]
    parts = [stack.enter_context(closing(ChildPart(span))) for span in spans]
    for part, pickled in zip(parts, openings, strict=True):
        part.post(pickled)
    return [*parts]


def serve(connection: Connection) -> None:
    # The trainer needs these environments until it has saved, whoever else gets the signal.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        handle(number, lambda *_: None)
    part = None
    with ExitStack() as stack, suppress(EOFError, ConnectionError):
        caught = stack.enter_context(warnings.catch_warnings(record=True))
        while True:
            request = pickle.loads(connection.recv_bytes())
            try:
                if part is None:
                    torch.set_default_dtype(request[0])
                    part = stack.enter_context(closing(InlinePart(*request[1:])))
                else:
                    part.send(*request)
                answer = part.receive()
            except FnrlError as error:
                answer = error  # its cause is not pickled
            connection.send_bytes(pickle.dumps(([str(each.message) for each in caught], answer)))
            caught.clear()
