"""How much memory this process may use: the machine's, its cgroups' and its SLURM job's."""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import psutil
import torch

from fnrl.algorithms.base import Algorithm
from fnrl.core.errors import FnrlError
from fnrl.experiment.text import size_text

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# By the controllers that a line of the membership names: the mount, and the file with the limit.
_LIMIT_FILES = {"": ("", "memory.max"), "memory": ("memory", "memory.limit_in_bytes")}
_COPIES_OF_A_WEIGHT = 3  # with Adam's two moments


def host_memory() -> int:
    """In bytes."""
    return min(psutil.virtual_memory().available, *_cgroup_limits(), *_slurm_limits(), 2**63)


def _cgroup_limits() -> Iterator[int]:
    """Of its own group and each one above it, in either version."""
    lines = ["0::/", "0:memory:/"]  # in a container, the root is its own group
    with suppress(OSError):
        lines += MEMBERSHIP.read_text().splitlines()
    for _, controllers, path in (line.split(":", 2) for line in lines):
        for mount, file in (_LIMIT_FILES[c] for c in controllers.split(",") if c in _LIMIT_FILES):
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                with suppress(OSError, ValueError):  # no limit is "max"
                    yield int((CGROUPS / mount / group / file).read_text())


def _slurm_limits() -> Iterator[int]:
    """Its variables count megabytes, and 0 means the whole node."""
    for names in (["SLURM_MEM_PER_NODE"], ["SLURM_MEM_PER_CPU", "SLURM_CPUS_ON_NODE"]):
        with suppress(KeyError, ValueError):
            megabytes, *cpus = (int(os.environ[name]) for name in names)
            if megabytes > 0:
                yield megabytes * max(cpus, default=1) * 2**20


def check_width(algo: Algorithm) -> None:
    """Refuse hidden layers so wide that building one member, to measure it, would not fit."""
    weights = sum(inputs * outputs for inputs, outputs in pairwise(algo.hidden))
    size = _COPIES_OF_A_WEIGHT * weights * torch.get_default_dtype().itemsize
    if size > (available := host_memory()):
        raise FnrlError(
            f"one network with hidden={algo.hidden} needs {size_text(size)} of memory, but "
            f"{size_text(available)} is available; lower hidden"
        )
