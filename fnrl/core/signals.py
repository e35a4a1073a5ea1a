"""Signal handlers that a forked child, such as that of an `AsyncVectorEnv`, does not inherit."""

import os
import signal
import threading
from collections.abc import Callable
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


def in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def signal_main_thread(number: int) -> None:
    """Where the system can, this also wakes it from a sleep or a blocking read."""
    if hasattr(signal, "pthread_kill"):
        signal.pthread_kill(threading.main_thread().ident or 0, number)
    else:
        signal.raise_signal(number)
