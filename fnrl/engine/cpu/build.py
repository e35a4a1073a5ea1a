"""Builds generated C++, and keeps the libraries in a cache on disk."""

import ctypes
import secrets
from pathlib import Path

from fnrl.engine.cache.entries import entry
from fnrl.engine.toolchain import Compiler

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


def load(source: str, compiler: Compiler, *flags: str) -> tuple[ctypes.CDLL, bool]:
    """The library built from `source`, and whether it was in the cache already."""
    headers = [path.read_text() for path in sorted(INCLUDE.glob("*.h"))]
    with entry(source, *compiler.words, compiler.macros, *FLAGS, *flags, *headers) as (path, whole):
        if not whole:
            # Given a name that it has loaded before, the loader would not look at the file.
            build(source, path / f"{secrets.token_hex(4)}.so", compiler, *flags, "-shared")
        # A compiler that outlived its killed process may have added a second one, just as good.
        return ctypes.CDLL(str(min(path.glob("[!.]*.so")))), whole


def build(source: str, output: Path, compiler: Compiler, *flags: str) -> None:
    compiler.build(source, output, *FLAGS, f"-I{INCLUDE}", *flags)
