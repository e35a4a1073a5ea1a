"""An entry is the directory of one build, sealed with a hash of its key and all of its files."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from fnrl.engine.cache.directory import is_private, using_cache
from fnrl.engine.cache.eviction import (
    ENTRY,
    LOCK,
    bytes_in,
    discard,
    limit_bytes,
    note_growth,
    within,
)
from fnrl.engine.cache.locks import locked

SEAL = ".sha256"


class Entry(NamedTuple):
    path: Path
    whole: bool
    """If not, it is empty, and other processes wait while this one fills it."""


@contextmanager
def entry(*key: str, afresh: bool = False) -> Iterator[Entry]:
    """Holds an entry against eviction, and seals it if the block ends well.

    One that is damaged, unfinished or another user's is emptied first. So is any, if `afresh`.
    """
    name, limit = hashlib.sha256("\0".join(key).encode()).hexdigest()[:32], limit_bytes()
    with using_cache() as directory, ExitStack() as lock:
        path = directory / (name + ENTRY)
        with suppress(FileNotFoundError):
            if not is_private(path) or path.is_file():
                discard(path)
        lock.enter_context(locked(path / LOCK, shared=True))
        if afresh or not (seal := _unbroken_seal(path)):
            lock.close()
            lock.enter_context(locked(path / LOCK))
            if not (seal := None if afresh else _unbroken_seal(path)):
                _empty(path)
        size = bytes_in(path) if seal else 0
        try:
            yield Entry(path, seal is not None)
            _seal(path, seal)
        finally:
            with suppress(OSError):  # a cache that cannot be written to can still be read
                os.utime(path)
                if (added := bytes_in(path) - size) > 0:
                    note_growth(directory, added, limit)


def _contents(path: Path) -> list[Path]:
    """Nothing is loaded from a lock, nor from a hidden file, which is one that is being written."""
    return [each for each in within(path) if each.name[0] != "." and each.suffix != ".lock"]


def _digest(path: Path, contents: list[Path]) -> bytes:
    digest = hashlib.sha256()
    for each in contents:
        digest.update(bytes(each.relative_to(path.parent)) + b"\0")
        if each.is_file():
            with each.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest().encode()


def _unbroken_seal(path: Path) -> bytes | None:
    with suppress(OSError):
        seal, contents = (path / SEAL).read_bytes(), _contents(path)
        if all(map(is_private, contents)) and seal == _digest(path, contents):
            return seal
    return None


def _seal(path: Path, old: bytes | None) -> None:
    """Inductor may add to a whole entry. If another process is doing so, that one will seal it."""
    with suppress(FileNotFoundError):
        for each in (contents := _contents(path)):
            if (mode := each.stat().st_mode) & 0o022 and not is_private(each):  # by the umask
                each.chmod(mode & ~0o022)
        if (seal := _digest(path, contents)) != old:
            (path / SEAL).write_bytes(seal)


def _empty(path: Path) -> None:
    for each in path.iterdir():
        if each.is_dir() and not each.is_symlink():
            shutil.rmtree(each)
        elif each.name != LOCK and not each.name.startswith(".nfs"):  # that one is still mapped
            each.unlink()
