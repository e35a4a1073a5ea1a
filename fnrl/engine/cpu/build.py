"""Builds generated C++, and keeps the libraries in a cache on disk."""

import ctypes
import hashlib
import shlex
import subprocess
from pathlib import Path

from filelock import FileLock

from fnrl.engine.toolchain import Compiler, first_error, using_cache

INCLUDE = Path(__file__).parent / "include"
FLAGS = (
    "-std=c++17",
    "-O2",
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


class BuildFailed(Exception):
    """The C++ compiler refused the generated code."""


def load(source: str, compiler: Compiler) -> tuple[ctypes.CDLL, bool]:
    """The library built from `source`, and whether it was in the cache already."""
    headers = [path.read_text() for path in sorted(INCLUDE.glob("*.h"))]
    parts = source, *compiler.words, compiler.macros, *FLAGS, *headers
    key = hashlib.sha256("\0".join(parts).encode())
    with using_cache() as directory:
        library = directory / f"{key.hexdigest()[:32]}.so"
        if not (cached := library.exists()):
            with FileLock(library.with_suffix(".lock")):
                if not (cached := library.exists()):
                    build(source, library, compiler, "-shared")
        return ctypes.CDLL(str(library)), cached


def build(source: str, output: Path, compiler: Compiler, *link: str) -> None:
    path = output.with_suffix(".cpp")
    path.write_text(source)
    flags = *compiler.target, *FLAGS, f"-I{INCLUDE}", *link
    command = [str(compiler.launcher()), *flags, str(path), "-o", str(output)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        cause = first_error(result.stderr)
        raise BuildFailed(f"{shlex.join(compiler.words)} failed on {path}: {cause}")
