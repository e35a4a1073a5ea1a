"""One line that says what a result was measured on."""

import re
from importlib.metadata import version
from pathlib import Path

from bench.peers.protocol import cores


def describe_machine() -> str:
    info = Path("/proc/cpuinfo").read_text()
    model = "".join(re.findall(r"model name\s*: (.*)", info)[:1]) or "CPU"
    vectors = next((name for name in ("avx512f", "avx2", "asimd") if name in info), "no SIMD")
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "gymnasium"))
    return f"{model}, {len(cores())} cores, {vectors}; {packages}"
