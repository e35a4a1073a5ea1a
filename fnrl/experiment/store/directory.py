"""Taking charge of a run's directory, so that it has one writer."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fnrl.core.errors import FnrlError
from fnrl.experiment.store import manifest
from fnrl.experiment.store.checkpoints import LOCK, has_checkpoints
from fnrl.experiment.store.files import UNFINISHED, writing


def as_directory(value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise FnrlError(f"dir must be a path; got {value!r:.80}")
    return Path(value).expanduser().absolute()


class Scratch:
    """A temporary directory that lasts as long as this object."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="fnrl-"))
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


@contextmanager
def claimed(directory: Path) -> Iterator[manifest.Manifest | None]:
    """Lock the directory, and give the run that it holds. One that saved nothing does not count."""
    with writing(directory):
        if directory.is_file():
            raise FnrlError(f"{directory} is a file, not a run; choose a new or empty directory")
        directory.mkdir(parents=True, exist_ok=True)
        names = {path.name for path in directory.iterdir() if not path.name.startswith(".")}
    if manifest.NAME in names:
        manifest.read_manifest(directory)
    elif names - {LOCK, manifest.NAME + UNFINISHED}:
        raise FnrlError(
            f"{directory} is not a run, and holds other files; choose a new or empty directory"
        )
    lock = FileLock(directory / LOCK)
    with writing(directory):
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise FnrlError(
                f"another process is training in {directory}; wait for it, or stop it"
            ) from None
    try:
        yield manifest.read_manifest(directory) if has_checkpoints(directory) else None
    finally:
        lock.release()
