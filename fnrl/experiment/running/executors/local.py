"""Single-threaded worker processes on this machine."""

import warnings
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import wait

from fnrl.experiment.plan.allotment import usable_cores
from fnrl.experiment.running.executors.base import POLL_SECONDS, RETRIES, Task, Tick, kept_dying
from fnrl.experiment.running.executors.worker import Worker


class LocalWorkers:
    """A worker that dies is replaced, and its task is tried again. The others go on."""

    def __init__(self, gpus: Sequence[str] = ()) -> None:
        """Each worker sees only one of `gpus`: that which has the fewest."""
        self._gpus = gpus
        self._idle: list[Worker] = []
        self._busy: dict[Worker, int] = {}

    def capacity(self) -> int:
        return len(self._gpus) or usable_cores()

    def warm_up(self, count: int) -> None:
        """Have `count` workers load torch while the caller prepares their tasks."""
        while len(self._idle) > count:
            self._idle.pop().kill()
        while len(self._idle) < count:
            self._idle.append(self._new_worker())

    def _new_worker(self) -> Worker:
        users = Counter(worker.gpu for worker in (*self._idle, *self._busy))
        return Worker(min(self._gpus, key=users.__getitem__) if self._gpus else None)

    def run(self, tasks: Sequence[Task], at_once: int, tick: Tick) -> Iterator[Exception]:
        waiting, deaths = deque(range(len(tasks))), Counter[int]()
        self.warm_up(min(at_once, len(tasks)))
        while waiting or self._busy:
            while waiting and len(self._busy) < at_once:
                worker = self._idle.pop() if self._idle else self._new_worker()
                self._busy[worker] = waiting.popleft()
                worker.start(tasks[self._busy[worker]])
            wait([worker.connection for worker in self._busy], POLL_SECONDS)
            tick()
            for worker in [worker for worker in self._busy if worker.has_news()]:
                index = self._busy.pop(worker)
                if (errors := worker.errors()) is not None:
                    self._idle.append(worker)
                    yield from errors
                    continue
                status = f"exit status {worker.kill()}"
                deaths[index] += 1
                if deaths[index] > RETRIES:
                    yield kept_dying(status)
                    continue
                message = f"a worker died ({status}); its shard goes on from its last checkpoint"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
                waiting.appendleft(index)

    def close(self) -> None:
        for worker in (*self._idle, *self._busy):
            worker.kill()
        self._idle, self._busy = [], {}


class StandingWorkers(LocalWorkers):
    """Its idle workers outlast a run, so that the next one finds torch and its phases loaded."""

    def warm_up(self, count: int) -> None:
        super().warm_up(max(count, len(self._idle)))

    def close(self) -> None:
        while self._busy:
            self._busy.popitem()[0].kill()

    @contextmanager
    def lasting(self) -> Iterator["StandingWorkers"]:
        try:
            yield self
        finally:
            super().close()
