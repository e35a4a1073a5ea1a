"""What this process may use of a machine, as its cgroups and SLURM's variables say.

This imports no torch, since workers are counted before that is loaded.
"""

import math
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise, product
from pathlib import Path

import psutil

from fnrl.core.errors import FnrlError
from fnrl.experiment.text import size_text

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# The files with a quota of CPU time and its period: in cgroup v2, then in v1.
QUOTA_FILES = (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
# A limit's file, that of the usage, and the entries of memory.stat that the kernel can reclaim.
_CACHES = ("active_file", "inactive_file", "slab_reclaimable")
_CACHES_OF_V1 = ("total_active_file", "total_inactive_file")
_CGROUP_FILES = (
    ("memory.max", "memory.current", _CACHES),
    ("memory.high", "memory.current", _CACHES),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", _CACHES_OF_V1),
)
_COPIES_OF_A_WEIGHT = 3  # with Adam's two moments


def cgroups(controller: str) -> set[Path]:
    """The directories of its own group and of each one above it, in either version."""
    lines = ["0::/", f"0:{controller}:/"]  # in a container, the root is its own group
    with suppress(OSError):
        lines += MEMBERSHIP.read_text().splitlines()
    found = set()
    for _, names, path in (line.split(":", 2) for line in lines):
        if not names or controller in names.split(","):
            leaf, mounts = Path(path.lstrip("/")), (names, names and controller)
            found |= {
                CGROUPS / mount / group for mount in mounts for group in (leaf, *leaf.parents)
            }
    return found


def count_in(name: str) -> int:
    """0 if the variable is not set."""
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else 0


def slurm_cpus() -> int:
    """Those of this task, or 0 outside a job."""
    return count_in("SLURM_CPUS_PER_TASK") or count_in("SLURM_CPUS_ON_NODE")


def usable_cores() -> int:
    """The cores that it may run on, or fewer if a cgroup or SLURM allows fewer."""
    if sys.platform == "win32":  # where fnrl starts no processes
        return 1
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    return min(cores, slurm_cpus() or cores, *_quotas())


def threads_among(cores: int) -> int:
    """No more than `OMP_NUM_THREADS`, which is how people limit a library's threads."""
    return min(cores, count_in("OMP_NUM_THREADS") or cores)


def _quotas() -> Iterator[int]:
    for group, names in product(cgroups("cpu"), QUOTA_FILES):
        with suppress(OSError, ValueError):  # no quota is "max" in v2, and -1 in v1
            quota, period = map(int, " ".join((group / n).read_text() for n in names).split())
            if quota > 0 and period > 0:
                yield math.ceil(quota / period)


def host_memory() -> int:
    """The bytes that are still free."""
    return max(0, min([psutil.virtual_memory().available, *_cgroup_room(), *_slurm_limits()]))


def _cgroup_room() -> Iterator[int]:
    for group, (limit, usage, caches) in product(cgroups("memory"), _CGROUP_FILES):
        with suppress(OSError, ValueError):  # no limit is "max"
            yield int((group / limit).read_text()) - _held(group / usage, caches)


def _held(usage: Path, caches: tuple[str, ...]) -> int:
    """What a group uses, less what the kernel would free before it refused more."""
    used = cached = 0
    with suppress(OSError, ValueError):
        used = int(usage.read_text())
        entries = map(str.split, usage.with_name("memory.stat").read_text().splitlines())
        cached = sum(int(size) for name, size in entries if name in caches)
    return max(0, used - cached)


def _slurm_limits() -> Iterator[int]:
    """Its variables count megabytes, and 0 means the whole node."""
    for name, times in (("SLURM_MEM_PER_NODE", 1), ("SLURM_MEM_PER_CPU", slurm_cpus() or 1)):
        if megabytes := count_in(name):
            yield megabytes * times * 2**20


def check_width(hidden: Sequence[int], itemsize: int) -> None:
    """Refuse hidden layers so wide that building one member, to measure it, would not fit."""
    weights = sum(inputs * outputs for inputs, outputs in pairwise(hidden))
    size = _COPIES_OF_A_WEIGHT * weights * itemsize
    if size > (available := host_memory()):
        raise FnrlError(
            f"one network with hidden={hidden} needs {size_text(size)} of memory, but "
            f"{size_text(available)} is available; lower hidden"
        )
