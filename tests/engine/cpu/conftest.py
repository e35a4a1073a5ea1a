"""The compilers and instruction sets that the operator tests run on."""

import platform
import shlex
import shutil
from pathlib import Path

import pytest

from fnrl.engine.cpu import build
from fnrl.engine.toolchain import ZIG
from tests.engine.cpu import emulator, macos

# By name: the value of CXX, and the flag that the CPU must have.
TARGETS = {
    "sse2": ("g++ -march=x86-64", "sse2"),
    "avx2": ("g++ -march=x86-64-v3", "avx2"),
    "avx512": ("g++ -march=x86-64-v4", "avx512vl"),
    # AVX-512's layouts and loops, though not its instructions, on any x86 CPU.
    "sixteen-lanes": ("g++ -march=x86-64 -D__AVX512VL__", "sse2"),
    "clang": ("clang++", ""),
    "zig": (shlex.join(ZIG), ""),
    "aarch64": ("aarch64-linux-gnu-g++ -march=armv8-a", ""),
    # These run on this CPU, and are only built for a Mac's.
    "macos-arm64": ("g++ -march=x86-64", "sse2"),
    "macos-x86": ("g++ -march=x86-64-v3", "avx2"),
}


@pytest.fixture(params=["native", *(pytest.param(n, marks=pytest.mark.targets) for n in TARGETS)])
def target(request, monkeypatch):
    if request.param == "native":
        return
    command, flag = TARGETS[request.param]
    emulated = request.param == "aarch64" != platform.machine()
    for program in [shlex.split(command)[0], *[emulator.QEMU] * emulated]:
        if not shutil.which(program):
            pytest.skip(f"needs {program}")
    if flag not in Path("/proc/cpuinfo").read_text():
        pytest.skip(f"needs a CPU with {flag}")
    monkeypatch.setenv("CXX", command)
    if emulated:
        monkeypatch.setattr(build, "load", emulator.load)
    if request.param in macos.MACS:
        macos.build_for(request.param, monkeypatch)
