"""Where a shared machine says what this process may use: its cgroups, and SLURM's variables.

This imports no torch, since workers are counted before that is loaded.
"""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# The files with a quota of CPU time and its period: in cgroup v2, then in v1.
QUOTA_FILES = (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])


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


def slurm_count(name: str) -> int:
    """0 if the variable is not set."""
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else 0


def slurm_cpus() -> int:
    """Those of this task, or 0 outside a job."""
    return slurm_count("SLURM_CPUS_PER_TASK") or slurm_count("SLURM_CPUS_ON_NODE")


def usable_cores() -> int:
    """The cores that it may run on, or fewer if a cgroup or SLURM allows fewer."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    return min(cores, slurm_cpus() or cores, *_quotas())


def _quotas() -> Iterator[int]:
    for group, names in product(cgroups("cpu"), QUOTA_FILES):
        with suppress(OSError, ValueError):  # no quota is "max" in v2, and -1 in v1
            quota, period = map(int, " ".join((group / n).read_text() for n in names).split())
            if quota > 0 and period > 0:
                yield math.ceil(quota / period)
