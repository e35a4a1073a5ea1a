"""How much memory this process may use: the machine's, its cgroups' and its SLURM job's."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise, product
from pathlib import Path

import psutil
import torch

from fnrl.algorithms.base import Algorithm
from fnrl.core.errors import FnrlError
from fnrl.experiment.plan.allotment import cgroups, slurm_count, slurm_cpus
from fnrl.experiment.text import size_text

# A limit's file, that of the usage, and the entries of memory.stat that the kernel can reclaim.
_CACHES = ("active_file", "inactive_file", "slab_reclaimable")
_CGROUP_FILES = (
    ("memory.max", "memory.current", _CACHES),
    ("memory.high", "memory.current", _CACHES),
    (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
)
_COPIES_OF_A_WEIGHT = 3  # with Adam's two moments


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
        if megabytes := slurm_count(name):
            yield megabytes * times * 2**20


def check_width(algo: Algorithm) -> None:
    """Refuse hidden layers so wide that building one member, to measure it, would not fit."""
    weights = sum(inputs * outputs for inputs, outputs in pairwise(algo.hidden))
    size = _COPIES_OF_A_WEIGHT * weights * torch.get_default_dtype().itemsize
    if size > (available := host_memory()):
        raise FnrlError(
            f"one network with hidden={algo.hidden} needs {size_text(size)} of memory, but "
            f"{size_text(available)} is available; lower hidden"
        )
