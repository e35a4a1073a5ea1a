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
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from fnrl.core.errors import FnrlError, install_command
from fnrl.engine.cache.directory import is_private, using_cache
from fnrl.engine.cache.entries import entry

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
[ -z "$output" ] || mv -f "$output.$$.partial" "$output"
"""
# What generated code asks of a compiler: C++17, vector types, C's headers and C's libraries.
_TRIAL = """#include <time.h>
typedef float Floats __attribute__((vector_size(16)));
typedef int Integers __attribute__((vector_size(16)));
extern "C" double trial(Integers x, timespec* now) {
  if constexpr (sizeof(long) == 8) clock_gettime(CLOCK_MONOTONIC, now);
  return __builtin_erf(__builtin_convertvector(x, Floats)[0]);
}
static_assert(__cplusplus >= 201703, "C++17 is needed");
"""
_INDUCTOR_TRIAL = "#include <optional>\n" + _TRIAL
_TRIAL_FLAGS = "-std=c++17", "-O2", "-fPIC", "-shared"  # at -O0, Zig first builds a sanitizer


class BuildFailed(Exception):
    """The C++ compiler refused the code. It takes the command, the source's path and the cause."""

    def __str__(self) -> str:
        words, path, cause = self.args
        return f"{shlex.join(words)} failed on {path}: {cause}"


@dataclass(frozen=True)
class Compiler:
    """A C++ compiler.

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
        script = os.fsencode(_LAUNCHER.format(command=shlex.join(self.words)))
        family = "clang++" if "__clang__" in self.macros else "g++"
        with using_cache() as directory:
            path = directory / f"{hashlib.sha256(script).hexdigest()[:16]}-{family}"
            if os.access(path, os.X_OK) and is_private(path) and path.read_bytes() == script:
                os.utime(path)
            else:
                with tempfile.NamedTemporaryFile(dir=directory, delete=False) as file:
                    file.write(script)
                Path(file.name).chmod(0o700)
                Path(file.name).replace(path)
        return path

    def build(self, source: str, output: Path, *flags: str) -> None:
        """The source is left beside the `output`."""
        path = output.with_suffix(".cpp")
        path.write_text(source)
        command = [str(self.launcher()), *self.target, *flags, str(path), "-o", str(output)]
        result = subprocess.run(command, capture_output=True, errors="replace", check=False)
        if result.returncode:
            raise BuildFailed(self.words, path, first_error(result.stderr or result.stdout))


_verdicts: dict[object, Compiler | str] = {}  # a compiler that works, or why it does not


def find_compiler(for_inductor: bool = False, afresh: bool = False) -> Compiler:
    """`$CXX` if it is set. Or else the first that works: on the path, then `ziglang`'s.

    Args:
        for_inductor: ask for the C++ library too, which the member loop does without.
        afresh: do not rely on a compiler's having worked before.
    """
    faults, chosen = [], _chosen()
    for words in [chosen] if chosen else _candidates():
        trial = _INDUCTOR_TRIAL if for_inductor and words != ZIG else _TRIAL
        if afresh or (words, trial) not in _verdicts:
            _verdicts[words, trial] = _tried(words, trial, afresh)
        if isinstance(verdict := _verdicts[words, trial], Compiler):
            return verdict
        faults.append(f"{shlex.join(words)!r} does not work ({verdict})")
    _verdicts.clear()  # the user may mend it, and try again in this process
    if chosen:
        remedy = "mend or unset CXX, which names it"
    else:
        usual = "run `xcode-select --install`" if sys.platform == "darwin" else "install g++"
        remedy = f"{usual}, run `{install_command('compiler')}`"
    found = faults[0] if faults else "there is none on the path"
    raise FnrlError(f"compiling needs a C++ compiler, and {found}; {remedy}, or pass compile=False")


def _chosen() -> tuple[str, ...]:
    """The words of `$CXX`. It may also be one path that has spaces in it."""
    command = os.environ.get("CXX", "")
    try:
        return (whole,) if (whole := shutil.which(command)) else tuple(shlex.split(command))
    except ValueError as error:
        raise FnrlError(f"CXX is not a command ({error}); mend its quotes, or unset it") from None


def _candidates() -> Iterator[tuple[str, ...]]:
    for name in USUAL_NAMES:
        for directory in os.get_exec_path():
            path = shutil.which(name, path=directory or os.curdir)
            if path and not (directory == "/usr/bin" and _has_only_stubs()):
                yield (str(Path(path).absolute()),)
    if find_spec("ziglang"):
        yield ZIG


def _has_only_stubs() -> bool:
    """On a Mac without Xcode's tools, each call of a compiler in /usr/bin opens a dialog."""
    asking = ["/usr/bin/xcode-select", "--print-path"]
    return sys.platform == "darwin" and subprocess.run(asking, capture_output=True).returncode != 0


def _tried(words: tuple[str, ...], trial: str, afresh: bool) -> Compiler | str:
    """The cache remembers that the `trial` was built, so that a warm start builds nothing."""
    try:
        compiler = _described(words)
        changed = Path(shutil.which(words[0]) or words[0]).stat().st_mtime_ns
    except OSError as error:
        return error.strerror or str(error)
    except subprocess.CalledProcessError as error:
        return first_error(error.stderr or error.stdout)
    try:
        with entry(trial, *words, compiler.macros, str(changed), afresh=afresh) as (path, whole):
            if not whole:
                compiler.build(trial, path / "trial.out", *_TRIAL_FLAGS)
    except BuildFailed as failure:
        return failure.args[-1]
    return compiler


def _described(words: tuple[str, ...]) -> Compiler:
    def aimed(*target: str) -> Compiler:
        probe = [*words, *target, "-x", "c++", "-dM", "-E", os.devnull]
        result = subprocess.run(
            probe, capture_output=True, errors="replace", check=True, start_new_session=True
        )
        return Compiler(words, target, "".join(sorted(result.stdout.splitlines())))

    if not any(word.startswith(("-march=", "-mcpu=")) for word in words):
        with suppress(subprocess.CalledProcessError):  # it may be older than the CPU
            return aimed(NATIVE)
    return aimed()


def first_error(output: str) -> str:
    """The line of a compiler's output that best says why it failed."""
    lines = output.strip().splitlines() or ["it gave no message"]
    return next((line for line in lines if "error" in line), lines[-1])
