"""How shards and the caller talk while a run is live: small files in its directory.

Files reach every worker that can reach the checkpoints, so each executor needs nothing more.
"""

import hashlib
import json
import os
import shutil
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

from fnrl.experiment.store.files import write_bytes, writing

Stage = Literal["compiling", "training", "evaluating", "done", "too wide"]
Stop = Literal["save", "score"]  # "score" also plays the final episodes


class Status(NamedTuple):
    """A shard's latest word. The lists have one entry a slot, NaN where there is no value yet."""

    stage: Stage
    steps: int
    returns: list[float]
    eval_returns: list[float]
    diverged: list[bool]


class StatusFiles:
    def __init__(self, run: Path) -> None:
        self.directory = run / "live"
        self._read: dict[str, bytes] = {}
        self._done: set[str] = set()
        self._warned: set[bytes] = set()
        self._posted: tuple[int, Status] | None = None

    def open(self) -> None:
        self.close()
        with writing(self.directory):
            self.directory.mkdir()

    def close(self) -> None:
        shutil.rmtree(self.directory, ignore_errors=True)

    def post(self, shard: int, status: Status) -> None:
        write_bytes(self.directory / f"{shard}.json", json.dumps(status).encode(), durable=False)
        self._posted = shard, status

    def post_compiling(self, _phase: str) -> None:
        """Say why a shard that was training has paused."""
        if self._posted and self._posted[1].stage == "training":
            self.post(self._posted[0], self._posted[1]._replace(stage="compiling"))

    def news(self) -> Iterator[tuple[int, Status]]:
        """The statuses that have changed since the last call."""
        for path in self.directory.glob("*.json"):
            if path.name in self._done or (data := path.read_bytes()) == self._read.get(path.name):
                continue
            self._read[path.name], status = data, Status(*json.loads(data))
            if status.stage == "done":
                self._done.add(path.name)
            yield int(path.stem), status

    @contextmanager
    def forwarding_warnings(self) -> Iterator[None]:
        """In a worker: send each warning to the caller as it arises, not when the shard ends."""

        def post(message: Warning | str, *_: Any, **__: Any) -> None:
            text = str(message).encode(errors="replace")
            name = f"{hashlib.sha256(text).hexdigest()[:16]}-{os.getpid()}.warning"
            write_bytes(self.directory / name, text, durable=False)

        with warnings.catch_warnings():
            warnings.showwarning = post
            yield

    def new_warnings(self) -> Iterator[str]:
        """Each one once, however many workers gave it."""
        for path in self.directory.glob("*.warning"):
            if (text := path.read_bytes()) not in self._warned:
                self._warned.add(text)
                yield text.decode()

    def ask_to_stop(self, how: Stop) -> None:
        with writing(self.directory):
            (self.directory / how).touch()

    def stop(self) -> Stop | None:
        ways: tuple[Stop, ...] = ("save", "score")
        return next((how for how in ways if (self.directory / how).exists()), None)

    def ask_to_stop_slots(self, shard: int, slots: Iterable[int]) -> None:
        """They join any that were asked before."""
        data = json.dumps(sorted({*self.slots_to_stop(shard), *slots})).encode()
        write_bytes(self.directory / f"{shard}.stop", data, durable=False)

    def slots_to_stop(self, shard: int) -> list[int]:
        path = self.directory / f"{shard}.stop"
        return json.loads(path.read_bytes()) if path.exists() else []
