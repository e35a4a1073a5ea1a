"""Taking charge of a run's directory, so that it has one writer."""

import fnmatch
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from fnrl.core.errors import FnrlError
from fnrl.experiment.store.checkpoints import LOCK, saved_shards
from fnrl.experiment.store.files import UNFINISHED, make_directory, writing
from fnrl.experiment.store.manifest import NAME, Manifest, read_manifest
from fnrl.experiment.store.parents import FILES


def as_directory(value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise FnrlError(f"dir must be a path; got {value!r:.80}")
    return Path(value).expanduser().absolute()


class Scratch:
    """A temporary directory that lasts as long as this object, unless it is kept."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="fnrl-"))
        self._removal = weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)

    def keep(self) -> None:
        self._removal.detach()


class Store(NamedTuple):
    """A directory that this process has locked.

    Attributes:
        manifest: of the run that it holds. One that saved nothing does not count, unless it has
            parents and the caller has no `init` to replace them.
        scratch: what keeps the directory, if it is a temporary one.
    """

    directory: Path
    manifest: Manifest | None
    scratch: Scratch | None


def stored_in(dir: Any) -> Manifest | None:
    """That of the run in `dir`, if it holds one. This takes no lock, and makes no file."""
    has_one = dir is not None and (as_directory(dir) / NAME).exists()
    return read_manifest(as_directory(dir)) if has_one else None


@contextmanager
def open_store(dir: str | Path | None, has_init: bool = False) -> Iterator[Store]:
    """Lock `dir`, or a temporary directory if it is None."""
    scratch = Scratch() if dir is None else None
    directory = scratch.path if scratch else as_directory(dir)
    with claimed(directory, NAME):
        stored = stored_in(directory)  # another process may have changed it until now
        counts = saved_shards(directory) or (stored and stored.parents and not has_init)
        yield Store(directory, stored if counts else None, scratch)


@contextmanager
def claimed(directory: Path, record: str) -> Iterator[None]:
    """Make and lock it. It must be empty, or hold the file `record`, such as `run.json`."""
    kind = record.partition(".")[0]
    with writing(directory):
        if directory.is_file():
            raise FnrlError(f"{directory} is a file, not a {kind}; choose a new or empty directory")
        make_directory(directory)
        names = {path.name for path in directory.iterdir() if not path.name.startswith(".")}
    if record not in names and names - {LOCK, record + UNFINISHED, *fnmatch.filter(names, FILES)}:
        raise FnrlError(
            f"{directory} is not a {kind}, and holds other files; choose a new or empty directory"
        )
    with writing(directory):
        try:
            lock = FileLock(directory / LOCK).acquire(blocking=False)
        except Timeout:
            raise FnrlError(
                f"another process is training in {directory}; wait for it, or stop it; on a "
                "network disk, the lock of a machine that died lasts about 90 s more"
            ) from None
    with lock:
        yield
