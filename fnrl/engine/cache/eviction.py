"""Keeps the cache within its limit, by deleting what has gone unused for longest."""

import math
import os
import re
import secrets
import shutil
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fnrl.core.errors import FnrlError
from fnrl.engine.cache.locks import locked

DEFAULT_MEGABYTES = 1000
ENTRY, LOCK, TALLY = ".fnrl-entry", "entry.lock", "size.fnrl-tally"
KEPT_SHARE = 0.9  # of the limit, so that the next builds need not look through the cache again
BLOCK_BYTES = 4096
LAUNCHER_SECONDS = 3600  # a launcher has no lock, so it stays for this long after a build began

_ENTRY = re.compile(r"[0-9a-f]{32}" + re.escape(ENTRY))
# Files outside entries are known by how they begin: launchers, and the source that lies beside
# each library that fnrl built before it had entries.
_LAUNCHER = re.compile(r"[0-9a-f]{16}-(g|clang)\+\+"), b"#!/bin/sh\ntrap '' HUP INT TERM\n"
_LOOSE = re.compile(r"([0-9a-f]{32})\.(cpp|lock|so|so\.\d+\.partial)"), b'#include "driver.h"\n'


def is_built_code(path: Path) -> bool:
    """Whether it is a launcher or lies in an entry, going by its name."""
    return bool(_LAUNCHER[0].fullmatch(path.name)) or any(map(_ENTRY.fullmatch, path.parts))


def limit_bytes() -> float:
    text = os.environ.get("FNRL_CACHE_MB") or DEFAULT_MEGABYTES
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e6
    raise FnrlError(f"FNRL_CACHE_MB must be a number of megabytes, 0 or more; got {text!r}")


def note_growth(directory: Path, added: int, limit: float) -> None:
    """A running total spares most builds a look at every file. It errs on the high side."""
    with locked(directory / TALLY) as tally:
        text = os.read(tally, 20).strip()
        total = int(text) + added if text.isdigit() else math.inf
        if total >= limit:
            total = _evict(directory, KEPT_SHARE * limit)
        os.pwrite(tally, b"%20d" % total, 0)


def _evict(directory: Path, goal: float) -> int:
    """Gives the bytes that are left. Entries that are in use stay."""
    found = []
    for paths in _belongings(directory):
        with suppress(OSError):
            found.append((paths[0].stat().st_mtime, sum(map(bytes_in, paths)), paths))
    total = sum(size for _, size, _ in found)
    for _, size, paths in sorted(found):
        if total <= goal:
            break
        with suppress(OSError):
            _delete(paths)
            total -= size
    return total


def _belongings(directory: Path) -> Iterator[list[Path]]:
    """What is fnrl's, in groups that go together. The user may keep files here too."""
    loose = defaultdict(list)
    for path in directory.iterdir():
        if path.is_symlink():
            continue
        if _ENTRY.fullmatch(path.name) or (
            _LAUNCHER[0].fullmatch(path.name) and _begins(path, _LAUNCHER[1])
        ):
            yield [path]
        elif match := _LOOSE[0].fullmatch(path.name):
            loose[match[1]].append(path)
    for key, paths in loose.items():
        if _begins(directory / f"{key}.cpp", _LOOSE[1]):
            yield sorted(paths, reverse=True)  # the source goes last


def _begins(path: Path, start: bytes) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(start)) == start
    return False


def _delete(paths: list[Path]) -> None:
    first = paths[0]
    if first.suffix == ENTRY:
        with locked(first / LOCK, wait=False):
            discard(first)
    elif first.suffix or time.time() - first.stat().st_mtime > LAUNCHER_SECONDS:
        for path in paths:
            path.unlink()
    else:
        raise BlockingIOError


def discard(entry: Path) -> None:
    """Its name is free at once, so another process may begin to build it again."""
    if entry.is_symlink() or not entry.is_dir():
        entry.unlink()
    else:
        aside = entry.rename(entry.with_stem(secrets.token_hex(16)))
        shutil.rmtree(aside, ignore_errors=True)


def within(path: Path) -> list[Path]:
    """`path`, and all that is beneath it, in a fixed order."""
    below = (Path(top, name) for top, *names in os.walk(path) for kind in names for name in kind)
    return [path, *sorted(below)]


def bytes_in(path: Path) -> int:
    """In whole blocks, as a disk holds them."""
    total = 0
    for each in within(path):
        with suppress(FileNotFoundError):
            total += math.ceil(each.lstat().st_size / BLOCK_BYTES) * BLOCK_BYTES
    return total
