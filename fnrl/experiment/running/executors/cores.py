"""How many cores this process may keep busy."""

import math
import os
from contextlib import suppress
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")
# The files with a quota of CPU time and its period: in cgroup v2, then in v1.
QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])


def usable_cores() -> int:
    """Those that it may run on, or fewer if its container has a quota."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    for names in QUOTA_FILES:
        with suppress(OSError, ValueError):  # no quota is "max" in v2, and -1 in v1
            quota, period = map(int, " ".join((CGROUP / n).read_text() for n in names).split())
            if quota > 0 and period > 0:
                return min(cores, math.ceil(quota / period))
    return cores
