"""The files that the user's code reads, and the directories that it lists."""

import glob
import hashlib
import logging
import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from itertools import islice, takewhile
from pathlib import Path
from traceback import walk_stack
from types import CodeType, FrameType
from typing import Any, NamedTuple

from fnrl.core.secrets import is_secret
from fnrl.core.user_code import is_installed
from fnrl.engine.cache.eviction import is_built_code

MOST_FILES = 100
MOST_LISTED, LISTED_FILES, LISTED_BYTES = 5000, 1000, 2**25  # by size, and by contents
PIECES, PIECE_BYTES = 64, 2**20  # a file larger than these together is sampled
_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/")
_WRITING = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_TRUNC
_LISTERS = {"os.listdir": ("os", "pathlib"), "os.scandir": ("os", "pathlib")}
_GLOBBERS = dict.fromkeys(
    ("glob.glob", "pathlib.Path.glob", "pathlib.Path.rglob"), ("glob", "pathlib")
)
_EVENTS = frozenset({"open", *_LISTERS, *_GLOBBERS})


class Listing(NamedTuple):
    """The files that an absolute pattern of `glob` matches."""

    pattern: str


Input = Path | Listing
# For the life of the process, since a cache spares the second reading of a file.
_read_by: dict[int, tuple[CodeType, set[Input]]] = {}  # by id, since copies of code are equal
_written: set[Path] = set()
_watched: ContextVar[dict[Input, int | None] | None] = ContextVar("inputs", default=None)


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    # A hook outlives this module, whose names are None at exit.
    if _watched and _EVENTS and event in _EVENTS and (seen := _watched.get()) is not None:
        with suppress(TypeError, OSError):  # a descriptor in place of a path
            frames = [frame for frame, _ in walk_stack(sys._getframe(1))]
            if event == "open":
                found: Input | None = _opened(Path(os.fsdecode(arguments[0])), arguments[2])
            else:
                found = _listed(event, arguments, frames)
            if found:
                seen.setdefault(found, _time_of(found))
                for frame in frames:
                    _read_by.setdefault(id(frame.f_code), (frame.f_code, set()))[1].add(found)


def _opened(path: Path, flags: int) -> Path | None:
    if flags & _WRITING:
        _written.add(path.absolute())
        return None
    return path.absolute() if _is_data(path.absolute()) else None


def _listed(event: str, arguments: tuple[Any, ...], frames: list[FrameType]) -> Listing | None:
    """Only what the user's code lists itself. An import lists directories too."""
    modules = (_LISTERS | _GLOBBERS)[event]
    inner = [*takewhile(lambda f: f.f_globals.get("__name__", "").startswith(modules), frames)]
    is_in_glob = event in _LISTERS and any("glob" in f.f_code.co_name for f in inner)
    if is_in_glob or is_installed(frames[len(inner)].f_code.co_filename):
        return None
    path = os.fsdecode(arguments[0] or ".")
    if event == "glob.glob":
        return Listing(str(Path(glob.escape(str(Path.cwd())), path)))
    rest = "*" if event in _LISTERS else "**/" * event.endswith("rglob") + str(arguments[1])
    return Listing(str(Path(glob.escape(str(Path(path).absolute())), rest)))


def _time_of(found: Input) -> int | None:
    with suppress(OSError):
        return found.stat().st_mtime_ns if isinstance(found, Path) else None
    return None


@cache
def _listen() -> None:
    sys.addaudithook(_hear)


@contextmanager
def watching_files(named: Iterable[Path]) -> Iterator[Iterable[Input]]:
    """What Python reads in this thread. Any of that, or of `named`, that changes is an output."""
    _listen()
    times = {path: _time_of(path) for path in named}
    token = _watched.set(seen := dict[Input, int | None]())
    try:
        yield seen
    finally:
        _watched.reset(token)
        for found, time in (*seen.items(), *times.items()):
            if isinstance(found, Path) and _time_of(found) != time:
                _written.add(found)


def read_by(code: CodeType) -> set[Input]:
    """While it was watched, by itself or by what it called."""
    return _read_by.get(id(code), (code, set()))[1]


def named_file(text: str, home: Path) -> Path | None:
    """The file that `text` names, from the working directory or from `home`."""
    if len(text) < 1000 and ("." in text or "/" in text) and not text.endswith(".log"):
        with suppress(OSError, RuntimeError, ValueError):  # it need not be a path at all
            paths = Path(text).expanduser().absolute(), home / text
            return next((path for path in paths if path.is_file()), None)
    return None


def alike(read: Iterable[Input], patterns: Iterable[str]) -> set[Path]:
    """The other files that a text such as `f"levels/{n}.txt"` could have named."""
    paths, found = [path for path in read if isinstance(path, Path)], set[Path]()
    for pattern in patterns:
        for parent in {path.parent for path in paths if path.match(pattern)}:
            found.update(islice(parent.glob(Path(pattern).name), MOST_LISTED))
    return found


def digests_of(*groups: Iterable[Input]) -> dict[str, str]:
    """By their own names, so that a moved one is the same. Earlier groups have the first claim."""
    found, outputs = defaultdict(set), _written | _logs()
    inputs = dict.fromkeys(x for group in groups for x in sorted(group, key=str))
    paths = (x for x in inputs if isinstance(x, Path) and x not in outputs and _is_data(x))
    for path in islice(filter(os.path.isfile, paths), MOST_FILES):
        with suppress(OSError):
            digest = _digest(path)
            found[path.name].add(digest)
    for listing in islice((x for x in inputs if isinstance(x, Listing)), MOST_FILES):
        with suppress(OSError):
            if digest := _digest_of_listing(listing, outputs):
                found["/".join(Path(listing.pattern).parts[-2:])].add(digest)
    return {name: " ".join(sorted(digests)) for name, digests in found.items()}


def _logs() -> set[Path]:
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    handlers = [x for logger in loggers for x in getattr(logger, "handlers", ())]
    return {Path(x.baseFilename) for x in handlers if isinstance(x, logging.FileHandler)}


def _is_data(path: Path) -> bool:
    is_code = path.suffix in (".py", ".pyc") or is_installed(str(path)) or is_built_code(path)
    is_private = path.name.startswith(".") or is_secret(path.stem, "")
    return not (is_code or is_private or str(path).startswith(_SYSTEM))


def _digest_of_listing(listing: Listing, outputs: set[Path]) -> str:
    """Empty if the code writes files there, since it then lists its own outputs."""
    names = sorted(glob.glob(listing.pattern, recursive=True))[:MOST_LISTED]  # noqa: PTH207
    paths = [path for path in map(Path, names) if _is_data(path) and path.is_file()]
    if not paths or outputs.intersection(paths):
        return ""
    digest, room = hashlib.sha256(), LISTED_BYTES
    for number, path in enumerate(paths):
        size = path.stat().st_size
        is_read = number < LISTED_FILES and size <= room
        room -= size * is_read
        digest.update(os.fsencode(f"{path.name} {_digest(path) if is_read else size}\0"))
    return digest.hexdigest()[:16]


def _digest(path: Path) -> str:
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for start in range(0, size, max(PIECE_BYTES, size // PIECES)):
            file.seek(start)
            digest.update(file.read(PIECE_BYTES))
    return digest.hexdigest()[:16]
