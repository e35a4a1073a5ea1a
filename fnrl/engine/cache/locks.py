"""Locks between processes, which many may share, on files that may be deleted."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def locked(path: Path, shared: bool = False, wait: bool = True) -> Iterator[int]:
    """The descriptor of the file, which is made if missing, as is its directory.

    Raises:
        BlockingIOError: if the lock is taken, and it is not to `wait`.
    """
    import fcntl  # POSIX alone has it

    access, kind = (os.O_RDONLY, fcntl.LOCK_SH) if shared else (os.O_RDWR, fcntl.LOCK_EX)
    while True:
        with suppress(FileExistsError):
            path.parent.mkdir(mode=0o700)
        try:
            descriptor = os.open(path, access | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        except FileNotFoundError:
            continue
        try:
            fcntl.flock(descriptor, kind if wait else kind | fcntl.LOCK_NB)
            if _is_named(descriptor, path):  # or its last holder has deleted it
                yield descriptor
                return
        finally:
            with suppress(OSError):  # closing would not do, if a child was forked meanwhile
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)


def _is_named(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False
