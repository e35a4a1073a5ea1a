"""The script of a local worker: `worker.py CONNECTION IMPORT_PATH...`."""

import os
import signal
import sys
from importlib import import_module
from multiprocessing.connection import Connection
from queue import SimpleQueue
from threading import Thread
from typing import Any


def listen(connection: Connection, tasks: SimpleQueue[Any]) -> None:
    """Pass tasks on. The connection closes when the caller dies, however it dies."""
    try:
        while True:
            tasks.put(connection.recv())
    finally:
        os.killpg(0, signal.SIGKILL)


def serve(connection: Connection) -> None:
    # A scheduler sends SIGTERM to every process, and the caller then asks for a checkpoint.
    signal.signal(signal.SIGTERM, lambda *_: None)
    tasks: SimpleQueue[Any] = SimpleQueue()
    Thread(target=listen, args=(connection, tasks), daemon=True).start()
    import_module("fnrl.experiment.running.job")
    import_module("fnrl.core.signals").handle(signal.SIGTERM, lambda *_: None)
    attempt = import_module("fnrl.experiment.running.executors.base").attempt
    while True:
        errors = attempt(*tasks.get())
        sys.stdout.flush()
        connection.send(errors)


if __name__ == "__main__":
    sys.path[:] = sys.argv[2:]
    serve(Connection(int(sys.argv[1])))
