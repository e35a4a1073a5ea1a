"""A local worker: the caller's handle on it, and what it runs. It loads torch once it listens."""

import os
import pickle
import signal
import sys
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from queue import SimpleQueue
from threading import Thread
from typing import Any

from fnrl.core.children import Child
from fnrl.core.signals import handle
from fnrl.experiment.running.executors.base import Task, attempt, pack


class Worker(Child):
    """Ctrl-C is the caller's to handle, so it has a new session."""

    def __init__(self, gpu: str | None) -> None:
        super().__init__(serve, True, **({"CUDA_VISIBLE_DEVICES": gpu} if gpu else {}))
        self.gpu = gpu

    def start(self, task: Task) -> None:
        self.post(pickle.dumps(pack(task)))

    def has_news(self) -> bool:
        return self.connection.poll() or self.process.poll() is not None

    def errors(self) -> list[Exception] | None:
        """None if it has died."""
        with suppress(EOFError, ConnectionError):
            return self.connection.recv() if self.connection.poll() else None
        return None

    def kill(self) -> int:
        """End it and whatever it started. Gives its exit status."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.connection.close()
        return self.process.wait()


def serve(connection: Connection) -> None:
    # A scheduler sends SIGTERM to every process, and the caller then asks for a checkpoint.
    handle(signal.SIGTERM, lambda *_: None)
    tasks: SimpleQueue[Any] = SimpleQueue()
    Thread(target=_listen, args=(connection, tasks), daemon=True).start()
    import_module("fnrl.experiment.running.job")
    while True:
        errors = attempt(*tasks.get())
        sys.stdout.flush()
        connection.send(errors)


def _listen(connection: Connection, tasks: SimpleQueue[Any]) -> None:
    """Pass tasks on. The connection closes when the caller dies, however it dies."""
    try:
        while True:
            tasks.put(connection.recv())
    finally:
        os.killpg(0, signal.SIGKILL)
