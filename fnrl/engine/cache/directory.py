"""Chooses the cache's directory: one in which no other user can put code."""

import os
import stat
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from fnrl.core.errors import FnrlError


@contextmanager
def using_cache() -> Iterator[Path]:
    """The directory of built code. A failure to use it gets a message with the remedy."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "fnrl"
    chosen = os.environ.get("FNRL_CACHE")
    directory = Path(chosen).expanduser() if chosen else usual
    try:
        if trouble := danger_in(directory) if chosen else _trouble(directory):
            directory = _instead(f"cannot use the compile cache {directory} ({trouble})", usual)
        yield directory.expanduser().resolve()
    except OSError as error:
        raise FnrlError(
            f"cannot use the compile cache {directory} ({error}); "
            "empty it, or set FNRL_CACHE to another directory"
        ) from None


def _trouble(directory: Path) -> str | None:
    """In a container, a user may have no home, or one that cannot be written to."""
    try:
        danger = danger_in(directory := directory.expanduser())
    except (OSError, RuntimeError) as error:
        return str(error)
    return danger or (None if os.access(directory, os.W_OK) else "you cannot write to it")


def _instead(trouble: str, usual: Path) -> Path:
    remedy = "mend that, or set FNRL_CACHE to a directory that you alone can change"
    for other in (usual, Path(tempfile.gettempdir(), f"fnrl-{os.geteuid()}")):
        if not _trouble(other):
            _warn_once(f"{trouble}, so built code is kept in {other}; {remedy}")
            return other
    raise FnrlError(f"{trouble}; {remedy}")


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def danger_in(directory: Path) -> str | None:
    """How another user could change what `directory` holds, if one could. Makes it if missing."""
    if not (directory := directory.absolute()).is_dir():
        for each in (*reversed(directory.parents), directory):
            if not each.is_dir():
                each.mkdir(mode=0o700, exist_ok=True)
    real = directory.resolve()
    way = dict.fromkeys((*real.parents, directory, *directory.parents))
    dangers = (_danger(each, each.lstat(), on_the_way=each != real) for each in (real, *way))
    return next(filter(None, dangers), None)


def is_private(path: Path) -> bool:
    """Whether it is no link, and can be changed by this user and root alone."""
    status = path.lstat()
    return not stat.S_ISLNK(status.st_mode) and not _danger(path, status, on_the_way=False)


def _danger(path: Path, status: os.stat_result, on_the_way: bool) -> str | None:
    mode, owner = status.st_mode, status.st_uid
    if owner not in (0, os.geteuid()) and not (on_the_way and owner == _host_root()):
        return f"{path} belongs to user {owner}"
    # In a sticky directory, such as /tmp, others may add names but cannot replace ours.
    if on_the_way and (stat.S_ISLNK(mode) or mode & stat.S_ISVTX):
        return None
    if mode & stat.S_IWOTH or (mode & stat.S_IWGRP and not _has_private_group(path, status.st_gid)):
        return f"others can write to {path}, which `chmod go-w` would stop"
    return None


def _host_root() -> int:
    """In a container that has users of its own, the host's root goes by another number."""
    return Path("/proc").stat().st_uid if Path("/proc/self").exists() else 0


def _has_private_group(path: Path, number: int) -> bool:
    """Systems whose umask is 002 give each user a group of the same name, with nobody else."""
    import grp  # POSIX alone has these
    import pwd

    with suppress(AttributeError, OSError):  # with an access list, a group's bits are for all on it
        if "system.posix_acl_access" in os.listxattr(path):
            return False
    try:
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(number)
    except KeyError:
        return False
    return number == user.pw_gid and {group.gr_name, *group.gr_mem} == {user.pw_name}
