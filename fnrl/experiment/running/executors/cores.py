"""How many cores this process may keep busy."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import product

from fnrl.experiment.plan.allotment import cgroups, slurm_cpus

# The files with a quota of CPU time and its period: in cgroup v2, then in v1.
QUOTA_FILES = (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])


def usable_cores() -> int:
    """Those that it may run on, or fewer if a cgroup or SLURM allows fewer."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    return min(cores, slurm_cpus() or cores, *_quotas())


def _quotas() -> Iterator[int]:
    for group, names in product(cgroups("cpu"), QUOTA_FILES):
        with suppress(OSError, ValueError):  # no quota is "max" in v2, and -1 in v1
            quota, period = map(int, " ".join((group / n).read_text() for n in names).split())
            if quota > 0 and period > 0:
                yield math.ceil(quota / period)
