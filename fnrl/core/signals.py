"""Signal handlers that a forked child, such as that of an `AsyncVectorEnv`, does not inherit."""

import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any


class Interrupted(BaseException):
    """Breaks off stepping or evaluating, so that a run can be saved. No environment catches it."""


def handle(number: int, handler: Callable[[int, Any], None]) -> Any:
    """As `signal.signal`. SIGTERM still ends a child, or closing its vector would wait for ever."""
    owner = os.getpid()

    def in_owner(number: int, frame: Any) -> None:
        if os.getpid() == owner:
            handler(number, frame)
        elif number == signal.SIGTERM:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    return signal.signal(number, in_owner)


@contextmanager
def overhearing() -> Iterator[Callable[[], bytes]]:
    """A function that gives new signals' numbers to any thread, even if no handler gets to run."""
    if not in_main_thread():
        yield bytes
        return
    reader, writer = socket.socketpair()

    def heard() -> bytes:
        with suppress(BlockingIOError):
            return reader.recv(4096)
        return b""

    with reader, writer:
        reader.setblocking(False)
        writer.setblocking(False)
        before = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        try:
            yield heard
        finally:
            signal.set_wakeup_fd(before)


if hasattr(os, "register_at_fork"):  # or a child's signals would be overheard too
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))


def in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def signal_main_thread(number: int) -> None:
    """Where the system can, this also wakes it from a sleep or a blocking read."""
    if hasattr(signal, "pthread_kill"):
        signal.pthread_kill(threading.main_thread().ident or 0, number)
    else:
        signal.raise_signal(number)
