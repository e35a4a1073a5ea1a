"""Where a shared machine says what this process may use: its cgroups, and SLURM's variables.

This imports no torch, since workers are counted before that is loaded.
"""

import os
from contextlib import suppress
from pathlib import Path

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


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
