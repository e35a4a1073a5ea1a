"""The caller's side of a live run: it watches the shards, and stops them in good order."""

import signal
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from fnrl.experiment.running.display import Lines
from fnrl.experiment.running.executors.base import Executor
from fnrl.experiment.running.job import Job
from fnrl.experiment.running.progress import Progress, Tracker
from fnrl.experiment.running.status_files import StatusFiles


class Supervisor:
    """After a signal or an error, every shard saves. Only then is the exception raised."""

    def __init__(
        self,
        status_files: StatusFiles,
        tracker: Tracker,
        display: Lines | None,
        callback: Callable[[Progress], Any] | None,
    ) -> None:
        self._status_files, self._tracker = status_files, tracker
        self._display, self._callback = display, callback
        self._error: Exception | None = None
        self._interruption: BaseException | None = None

    def run(self, executor: Executor, jobs: Sequence[Job], at_once: int) -> list[int]:
        """Gives the shards that proved too wide for the memory, unless the run was stopped."""
        try:
            self._status_files.open()
            with self._catching_signals():
                self._tick()
                for error in executor.run(jobs, at_once, self._tick):
                    self._fail(error)
                self._tick()
        finally:
            executor.close()
            self._status_files.close()
            if self._display:
                self._display.close()
        if ending := self._error or self._interruption:
            raise ending
        return [] if self._tracker.stopping else self._tracker.too_wide

    def _tick(self) -> None:
        for message in self._status_files.new_warnings():
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        before = int(self._tracker.steps.sum())
        for shard, status in self._status_files.news():
            self._tracker.add(shard, status)
        self._tracker.stopping = stopping = self._status_files.stop() is not None
        if self._display:
            self._display.update()
        if self._callback and self._tracker.steps.sum() > before and not stopping:
            try:
                self._callback(self._tracker.progress(self._stop_and_score))
            except Exception as error:
                self._fail(error)

    def _stop_and_score(self, members: Any = None) -> None:
        if members is None:
            self._status_files.ask_to_stop("score")
            return
        for shard, slots in self._tracker.slots_of(members).items():
            self._status_files.ask_to_stop_slots(shard, slots)

    def _fail(self, error: Exception) -> None:
        self._error = self._error or error
        self._status_files.ask_to_stop("save")

    def _on_signal(self, number: int, _: Any) -> None:
        """A second Ctrl-C, or a signal from before there is anything to save, acts at once."""
        by_hand = number == signal.SIGINT
        repeated = by_hand and self._interruption is not None
        self._interruption = KeyboardInterrupt() if by_hand else SystemExit(128 + number)
        if repeated or not self._tracker.has_trained:
            raise self._interruption
        self._status_files.ask_to_stop("save")

    @contextmanager
    def _catching_signals(self) -> Iterator[None]:
        in_main = threading.current_thread() is threading.main_thread()
        numbers = [signal.SIGINT, signal.SIGTERM] if in_main else []
        if in_main and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as nohup leaves it
            numbers.append(signal.SIGHUP)
        before = {number: signal.signal(number, self._on_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
