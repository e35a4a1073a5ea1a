"""The compilers and instruction sets that the operator tests run on."""

import platform
import shlex
import shutil
from pathlib import Path

import pytest

from fnrl.engine.cpu import build, vetting
from fnrl.engine.toolchain import ZIG
from tests.engine.cpu import bochs, emulator, macos

SIXTEEN_LANES = "g++ -march=x86-64 -D__AVX512VL__"
# By name: the value of CXX, and the flag that the CPU must have.
TARGETS = {
    "sse2": ("g++ -march=x86-64", "sse2"),
    "avx2": ("g++ -march=x86-64-v3", "avx2"),
    "avx512": ("g++ -march=x86-64-v4", "avx512vl"),
    # AVX-512's layouts and loops, though not its instructions, on any x86 CPU.
    "sixteen-lanes": (SIXTEEN_LANES, "sse2"),
    "clang": ("clang++", ""),
    "zig": (shlex.join(ZIG), ""),
    "aarch64": ("aarch64-linux-gnu-g++ -march=armv8-a", ""),
    # These run on this CPU, and are only built for a Mac's.
    "macos-arm64": ("g++ -march=x86-64", "sse2"),
    "macos-x86": ("g++ -march=x86-64-v3", "avx2"),
}
# Only the tests of large products ask for these.
EMULATED = {
    # With `instructions.h` in plain C++.
    "dots": (f"{SIXTEEN_LANES} -D__AVX512BF16__ -D__SSE4A__", "sse2"),
    "tiles": (f"{SIXTEEN_LANES} -D__AMX_BF16__", "sse2"),
    # The real instructions, in an emulator. The first is what a Zen 4 has.
    "bochs-dots": ("g++ -march=x86-64-v4 -mavx512bf16 -D__SSE4A__", "sse2"),
    "bochs-tiles": ("g++ -march=sapphirerapids", "sse2"),
    # Bochs 3.0 cannot decode some of the gathers that Clang would write.
    "bochs-clang": ("clang++ -march=sapphirerapids -mllvm -slp-threshold=1000", "sse2"),
}


@pytest.fixture(params=["native", *(pytest.param(n, marks=pytest.mark.targets) for n in TARGETS)])
def target(request, monkeypatch):
    if request.param != "native":
        aim_at(request.param, monkeypatch)


def aim_at(name, monkeypatch):
    """It may write into the working directory."""
    command, flag = (TARGETS | EMULATED)[name]
    in_bochs = name.startswith("bochs")
    emulated = name == "aarch64" != platform.machine()
    for program in [
        shlex.split(command)[0],
        *[emulator.QEMU] * emulated,
        *[bochs.BOCHS] * in_bochs,
    ]:
        if not shutil.which(program):
            pytest.skip(f"needs {program}")
    if flag not in Path("/proc/cpuinfo").read_text():
        pytest.skip(f"needs a CPU with {flag}")
    monkeypatch.setenv("CXX", command)
    if emulated:
        monkeypatch.setattr(build, "load", emulator.load)
    if name in EMULATED:
        monkeypatch.setattr(vetting, "tiles_are_granted", lambda: True)
    if in_bochs:
        monkeypatch.setattr(build, "load", bochs.load)
    elif name in EMULATED:
        headers = shutil.copytree(build.INCLUDE, Path("include").absolute())
        shutil.copy(Path(__file__).with_name("instructions.h"), headers)
        monkeypatch.setattr(build, "INCLUDE", headers)
    if name in macos.MACS:
        macos.build_for(name, monkeypatch)
