"""The interface of an executor, and the one that stays in the calling process."""

import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from fnrl.core.errors import FnrlError

Task = Callable[..., None]  # safe to run again; takes an optional function to call now and then
Tick = Callable[[], None]

RETRIES = 3  # for each task whose process dies
POLL_SECONDS = 0.1


class Executor(Protocol):
    def capacity(self) -> int:
        """How many tasks it can run at once."""

    def run(self, tasks: Sequence[Task], at_once: int, tick: Tick) -> Iterator[Exception]:
        """Run every task, calling `tick` meanwhile, and yield the error of each one that fails."""

    def close(self) -> None:
        """End its processes, whatever they are doing."""


class Inline:
    """One task after another, in this process."""

    def capacity(self) -> int:
        return 1

    def run(self, tasks: Sequence[Task], at_once: int, tick: Tick) -> Iterator[Exception]:
        for task in tasks:
            try:
                task(tick)
            except Exception as error:
                yield error

    def close(self) -> None:
        pass


class WorkerError(RuntimeError):
    """An error that is not fnrl's, in another process."""


def pack(task: Task) -> tuple[list[str], bytes]:
    """The arguments of `attempt`. Functions of a notebook or a script travel by value."""
    from fnrl.core.imported_values import dumps  # it imports torch, which workers start before

    try:
        return sys.path, dumps(task)
    except Exception as error:
        raise FnrlError(
            f"the algorithm or the environment cannot be sent to a worker ({error}); "
            "open files and connections inside the factory, or use workers=1"
        ) from error


def attempt(import_path: list[str], pickled: bytes) -> list[Exception]:
    """Run a packed task in a worker. Gives its error, if it had one."""
    sys.path[:] = dict.fromkeys(sys.path + import_path)  # a node's own libraries come first
    try:
        from fnrl.core.imported_values import loads

        loads(pickled)()
    except Exception as error:
        from fnrl.core.user_code import shorten  # it imports torch, which workers start before

        failure: Exception = FnrlError(str(error))
        if not isinstance(error, FnrlError):
            line = shorten(error) or "a worker raised "
            failure = WorkerError(f"{line}{type(error).__name__}: {error}")
        failure.add_note(f"In the worker:\n{''.join(traceback.format_exception(error))}")
        return [failure]
    return []


def kept_dying(detail: str) -> FnrlError:
    return FnrlError(
        f"a shard's worker died {RETRIES + 1} times ({detail}); if memory ran out, lower workers, "
        "and to see a crash in the environment, use workers=1"
    )
