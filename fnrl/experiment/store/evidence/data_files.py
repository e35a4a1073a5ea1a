"""The files that the user's code reads."""

import hashlib
import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from fnrl.core.secrets import is_secret
from fnrl.experiment.store.evidence.ownership import is_installed

MOST_FILES = 100
PIECES, PIECE_BYTES = 64, 2**20  # a file larger than these together is sampled
_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/")


class Opened(NamedTuple):
    read: set[Path]
    written: set[Path]


_watched: ContextVar[Opened | None] = ContextVar("opened", default=None)


def _note(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and (opened := _watched.get()) and not isinstance(arguments[0], int):
        writes = arguments[2] & (os.O_WRONLY | os.O_RDWR)
        opened[bool(writes)].add(Path(os.fsdecode(arguments[0])).absolute())


@cache
def _listen() -> None:
    sys.addaudithook(_note)


@contextmanager
def watching_files() -> Iterator[Opened]:
    """Those that Python opens in this thread."""
    _listen()
    token = _watched.set(opened := Opened(set(), set()))
    try:
        yield opened
    finally:
        _watched.reset(token)


def named_file(text: str, home: Path) -> Path | None:
    """The file that `text` names, from the working directory or from `home`."""
    if len(text) < 1000 and ("." in text or "/" in text):
        with suppress(OSError, RuntimeError):  # it need not be a path at all
            paths = Path(text).expanduser().absolute(), home / text
            return next((path for path in paths if path.is_file()), None)
    return None


def digests_of(paths: Iterable[Path]) -> dict[str, str]:
    """By the files' own names, so that a moved one is the same."""
    found = defaultdict(set)
    for path in sorted(filter(_is_data, paths))[:MOST_FILES]:
        with suppress(OSError):
            if path.is_file():
                digest = _digest(path)
                found[path.name].add(digest)
    return {name: " ".join(sorted(own)) for name, own in found.items()}


def _is_data(path: Path) -> bool:
    is_code = path.suffix in (".py", ".pyc") or is_installed(str(path))
    is_private = path.name.startswith(".") or is_secret(path.stem, "")
    return not (is_code or is_private or str(path).startswith(_SYSTEM))


def _digest(path: Path) -> str:
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for start in range(0, size, max(PIECE_BYTES, size // PIECES)):
            file.seek(start)
            digest.update(file.read(PIECE_BYTES))
    return digest.hexdigest()[:16]
