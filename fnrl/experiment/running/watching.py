"""Threads that notice when the main one is stuck, as it is while an environment hangs."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fnrl.core.signals import Interrupted, handle, in_main_thread, signal_main_thread
from fnrl.envs.gymnasium import action_log

LOOK_SECONDS = 0.25
GRACE_SECONDS = 2.0  # for an iteration to end by itself, before it is broken off


@contextmanager
def watching(look: Callable[[], None]) -> Iterator[None]:
    """Meanwhile another thread calls `look`, a few times a second."""
    over = threading.Event()

    def watch() -> None:
        while not over.wait(LOOK_SECONDS):
            look()

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


@contextmanager
def breaking_off(is_asked: Callable[[], bool], is_safe: Callable[[], bool]) -> Iterator[None]:
    """Raises `Interrupted` in this thread, a little after it `is_asked`, when that `is_safe`."""
    number = getattr(signal, "SIGURG", None)  # nothing else has a use for that one
    asked_at: list[float] = []
    if number is None or not in_main_thread():
        yield
        return

    def look() -> None:
        if not asked_at and is_asked():
            asked_at.append(time.monotonic())
        if asked_at and is_safe() and time.monotonic() > asked_at[0] + GRACE_SECONDS:
            signal_main_thread(number)

    def interrupt(_: int, frame: Any) -> None:
        # The log of actions must stay whole, so then the next look tries again.
        in_log = frame and frame.f_globals is vars(action_log)
        if asked_at and is_safe() and not in_log:
            raise Interrupted

    before = handle(number, interrupt)
    try:
        with watching(look):
            yield
    finally:
        signal.signal(number, before or signal.SIG_DFL)


class LastWrite:
    """How long it is since any shard of a run wrote to its files, or else since this was made."""

    def __init__(self, run: Path) -> None:
        self._run, self._when = run, time.monotonic()
        self._sizes: dict[Path, int] | None = None

    def seconds_ago(self) -> float:
        with suppress(OSError):  # a file has just been renamed, so the next look sees a change
            sizes = {path: path.stat().st_size for path in self._run.glob("shards/*/*")}
            if self._sizes is not None and sizes != self._sizes:
                self._when = time.monotonic()
            self._sizes = sizes
        return time.monotonic() - self._when
