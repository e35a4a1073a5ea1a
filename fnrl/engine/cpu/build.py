"""Finds the C++ compiler, and keeps what it builds in a cache on disk."""

import ctypes
import hashlib
import os
import platform
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from filelock import FileLock

from fnrl.core.errors import FnrlError
from fnrl.engine.cpu.graph import Unsupported

INCLUDE = Path(__file__).parent / "include"
FLAGS = (
    "-std=c++17",
    "-O2",
    "-march=native" if platform.machine() == "x86_64" else "-mcpu=native",
    "-fwrapv",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-ffp-contract=fast",
    "-fno-strict-aliasing",
    "-fno-tree-vectorize",
    "-fno-exceptions",
    "-fPIC",
    "-w",
)


@dataclass(frozen=True)
class Compiler:
    command: str
    macros: str
    """What it predefines, which names its version and the CPU's features."""

    @property
    def vector_bytes(self) -> int:
        return 64 if "__AVX512VL__" in self.macros else 32 if "__AVX2__" in self.macros else 16


def find_compiler() -> Compiler:
    return _probe(os.environ.get("CXX") or "c++")


@cache
def _probe(command: str) -> Compiler:
    probe = [command, *FLAGS, "-x", "c++", "-dM", "-E", os.devnull]
    try:
        macros = subprocess.check_output(
            probe, stderr=subprocess.DEVNULL, text=True, start_new_session=True
        )
    except (OSError, subprocess.CalledProcessError):
        raise FnrlError(
            f"compiling needs a C++ compiler, and {command!r} does not run; "
            "install g++ or clang++, point CXX at one, or pass compile=False"
        ) from None
    return Compiler(command, "".join(sorted(macros.splitlines())))


def cache_directory() -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("FNRL_CACHE") or shared / "fnrl").expanduser().absolute()


def load(source: str, compiler: Compiler) -> tuple[ctypes.CDLL, bool]:
    """The library built from `source`, and whether it was in the cache already."""
    headers = [path.read_text() for path in sorted(INCLUDE.glob("*.h"))]
    key = hashlib.sha256("\0".join([source, compiler.macros, *FLAGS, *headers]).encode())
    library = cache_directory() / f"{key.hexdigest()[:32]}.so"
    try:
        if not (cached := library.exists()):
            library.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(library.with_suffix(".lock")):
                if not (cached := library.exists()):
                    _build(source, library, compiler)
        return ctypes.CDLL(str(library)), cached
    except OSError as error:
        raise FnrlError(
            f"cannot use the compile cache {library.parent} ({error}); "
            "empty it, or set FNRL_CACHE to another directory"
        ) from None


def _build(source: str, library: Path, compiler: Compiler) -> None:
    path, partial = library.with_suffix(".cpp"), library.with_suffix(".partial")
    path.write_text(source)
    command = [compiler.command, *FLAGS, "-shared", f"-I{INCLUDE}", str(path), "-o", str(partial)]
    # In its own session, the compiler outlives a Ctrl-C that the caller catches in order to save.
    result = subprocess.run(command, capture_output=True, text=True, start_new_session=True)
    if result.returncode:
        errors = [line for line in result.stderr.splitlines() if "error" in line]
        raise Unsupported(f"{compiler.command} failed on {path}: {''.join(errors[:1])}")
    with partial.open("rb") as file:
        os.fsync(file.fileno())
    partial.replace(library)
