"""Finds the C++ compiler that both the CPU compiler and `torch.compile` build with."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from fnrl.core.errors import FnrlError, install_command

USUAL_NAMES = ("c++", "g++", "clang++")
ZIG = (sys.executable, "-m", "ziglang", "cc")  # `zig c++` would first build a C++ library
NATIVE = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"

# A scheduler signals every process of a job, and a killed linker leaves half a library behind.
# So the compiler ignores those signals, is run again if one ends it anyway (Clang catches them),
# and its output gets its name only once it is whole.
_LAUNCHER = """#!/bin/sh
trap '' HUP INT TERM
output= previous=
for word; do
  shift
  if [ "$previous" = -o ]; then output=$word word=$word.$$.partial; fi
  previous=$word
  set -- "$@" "$word"
done
{command} "$@" || {{ [ $? -gt 128 ] && {command} "$@"; }} || exit
[ -z "$output" ] || {{ sync "$output.$$.partial"; mv -f "$output.$$.partial" "$output"; }}
"""


@dataclass(frozen=True)
class Compiler:
    """A C++ compiler that is known to run.

    Attributes:
        words: its command.
        target: the flag for this machine's CPU, unless `words` choose one.
        macros: what it predefines, which names its version and the CPU's features.
    """

    words: tuple[str, ...]
    target: tuple[str, ...]
    macros: str

    @property
    def vector_bytes(self) -> int:
        return 64 if "__AVX512VL__" in self.macros else 32 if "__AVX2__" in self.macros else 16

    def launcher(self) -> Path:
        """One executable that stands for `words`. Inductor tells GCC from Clang by its name."""
        script = _LAUNCHER.format(command=shlex.join(self.words))
        family = "clang++" if "__clang__" in self.macros else "g++"
        with using_cache() as directory:
            path = directory / f"{hashlib.sha256(script.encode()).hexdigest()[:16]}-{family}"
            if not path.exists():
                with tempfile.NamedTemporaryFile("w", dir=directory, delete=False) as file:
                    file.write(script)
                Path(file.name).chmod(0o700)
                Path(file.name).replace(path)
        return path


def find_compiler() -> Compiler:
    """`$CXX`, which may hold several words; or one on the path; or the `ziglang` package's."""
    try:
        words = tuple(shlex.split(os.environ.get("CXX", "")))
    except ValueError as error:
        raise FnrlError(f"CXX is not a command ({error}); mend its quotes, or unset it") from None
    if whole := shutil.which(os.environ.get("CXX", "")):  # a path may have spaces in it
        words = (whole,)
    words = words or tuple(filter(shutil.which, USUAL_NAMES))[:1]
    return _probe(words or (ZIG if find_spec("ziglang") else USUAL_NAMES[:1]))


@cache
def _probe(words: tuple[str, ...]) -> Compiler:
    chosen = any(word.startswith(("-march=", "-mcpu=")) for word in words)
    target = () if chosen else (NATIVE,)
    probe = [*words, *target, "-x", "c++", "-dM", "-E", os.devnull]
    try:
        macros = subprocess.check_output(
            probe, stderr=subprocess.DEVNULL, text=True, start_new_session=True
        )
    except (OSError, subprocess.CalledProcessError):
        raise FnrlError(
            f"compiling needs a C++ compiler, and {shlex.join(words)!r} does not run; install g++ "
            "or clang++, point CXX at one, pass compile=False, or run: "
            + install_command("compiler")
        ) from None
    return Compiler(words, target, "".join(sorted(macros.splitlines())))


@contextmanager
def using_cache() -> Iterator[Path]:
    """The directory of built code. A failure to use it gets a message with the remedy."""
    shared = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    directory = Path(os.environ.get("FNRL_CACHE") or shared / "fnrl").expanduser().absolute()
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        yield directory
    except OSError as error:
        raise FnrlError(
            f"cannot use the compile cache {directory} ({error}); "
            "empty it, or set FNRL_CACHE to another directory"
        ) from None


def first_error(output: str) -> str:
    """The line of a compiler's output that best says why it failed."""
    lines = output.strip().splitlines() or ["it gave no message"]
    return next((line for line in lines if "error" in line), lines[-1])
