"""Finding a C++ compiler, and what happens when it or the CPU compiler cannot do a phase."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import fnrl
from fnrl.engine import calls, inductor, toolchain
from fnrl.engine.calls import make_call
from fnrl.engine.eager import Eager
from fnrl.engine.toolchain import ZIG, find_compiler
from tests.engine.support import normal, on_kernel
from tests.experiment.runs import start_python

pytestmark = pytest.mark.compiled
needs_zig = pytest.mark.skipif(not inductor.find_spec("ziglang"), reason="needs the compiler extra")


@pytest.fixture(autouse=True)
def no_earlier_warnings(monkeypatch):
    monkeypatch.setattr(calls, "_announced", set())


@pytest.fixture
def no_compiler_on_the_path(monkeypatch, tmp_path):
    (tmp_path / "mv").symlink_to(shutil.which("mv"))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)


def wrapped_compiler(monkeypatch, before):
    """Sets CXX to several words, which run the shell code `before` and then the real compiler."""
    monkeypatch.setenv("CXX", shlex.join(["sh", "-c", f'{before}\nexec g++ "$@"', "sh"]))


def spectrum(signal, weight):
    return torch.fft.rfft(signal @ weight).abs()


SIGNALS = normal(3, 16), normal(16, 8)


def test_a_fallback_names_its_operator_and_its_cost_once():
    call = make_call(True)

    with pytest.warns(RuntimeWarning) as caught:
        torch.testing.assert_close(call(spectrum, *SIGNALS), Eager()(spectrum, *SIGNALS))
        call(lambda *signals: spectrum(*signals), *SIGNALS)
    call(torch.mm, normal(3, 4), normal(4, 5))

    [warning] = (each for each in caught if each.category is RuntimeWarning)
    assert "lacks aten._fft_r2c" in str(warning.message)
    assert "slower" in str(warning.message)
    slow, _, fast = call.compilations
    assert (slow.backend, slow.flops) == ("inductor", 2 * 3 * 16 * 8)
    assert "fft" in slow.fallback
    assert (fast.backend, fast.flops, fast.fallback) == ("kernel", 2 * 3 * 4 * 5, None)


def test_a_failed_build_gets_one_warning_with_its_cause(monkeypatch):
    wrapped_compiler(monkeypatch, 'case "$*" in *-fwrapv*) echo "error: no luck" >&2; exit 1; esac')
    call, x = make_call(True), normal(3)

    with pytest.warns(RuntimeWarning, match="error: no luck.*torch.compile") as caught:
        assert torch.equal(call(torch.neg, x), -x)
        assert torch.equal(call(torch.abs, x), x.abs())

    assert [each.category for each in caught].count(RuntimeWarning) == 1


def test_a_compiler_that_fails_under_torch_compile_gets_one_line(monkeypatch):
    wrapped_compiler(monkeypatch, 'case "$*" in *main.so*) echo "error: no luck"; exit 1; esac')

    with pytest.raises(
        fnrl.FnrlError, match=r"^[^\n]*torch.compile .error: no luck[^\n]*compile=False$"
    ):
        make_call("inductor")(torch.neg, normal(3))


BUILD = """
import signal, sys, torch
from fnrl.engine.calls import make_call
signal.signal(signal.SIGTERM, lambda *_: None)  # as a worker does, to save before it ends
call = make_call(True if sys.argv[1] == "kernel" else sys.argv[1])
print(call(lambda x: x * int(sys.argv[2]), torch.ones(1, dtype=torch.int64)).item())
"""
# While a file named after a signal exists, it leaves half a library and sends that to everyone.
INTERRUPTING = """
for word; do [ "$previous" = -o ] && output=$word; previous=$word; done
case "$output" in *main.so*|"$FNRL_CACHE"/*.so*)
  for name in TERM KILL; do
    rm "$FNRL_CACHE/../$name" 2>/dev/null && echo half >"$output" && kill -s $name 0
  done
esac
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "backend", ["kernel", pytest.param("inductor", marks=pytest.mark.inductor)]
)
def test_a_signal_during_a_build_breaks_neither_it_nor_the_cache(backend, monkeypatch, tmp_path):
    monkeypatch.setenv("FNRL_CACHE", str(tmp_path / "cache"))
    wrapped_compiler(monkeypatch, INTERRUPTING)
    number = time.time_ns()  # so that no cache holds the code

    def build():
        options = {"stdout": subprocess.PIPE, "start_new_session": True}
        with start_python(BUILD, backend, str(number), **options) as process:
            return process.stdout.read().decode().strip(), process.wait()

    Path("KILL").touch()
    assert build() == ("", -signal.SIGKILL)
    Path("TERM").touch()
    assert build() == (str(number), 0)
    assert not Path("TERM").exists()


def test_cxx_may_hold_several_words_or_a_path_with_spaces(monkeypatch, tmp_path):
    (spaced := tmp_path / "my compiler").symlink_to(shutil.which("g++"))

    for command in ("env g++ -DUNUSED", str(spaced), f"'{spaced}' -DUNUSED"):
        monkeypatch.setenv("CXX", command)
        assert torch.equal(on_kernel(torch.neg, normal(3)), -normal(3))

    monkeypatch.setenv("CXX", "'g++")
    with pytest.raises(fnrl.FnrlError, match="CXX is not a command"):
        find_compiler()


@needs_zig
@pytest.mark.slow
@pytest.mark.usefixtures("no_compiler_on_the_path")
def test_with_no_compiler_on_the_path_ziglang_trains_compiled():
    command = [sys.executable, "-W", "error::RuntimeWarning", "-m", "fnrl", "train", "ppo"]
    command += ["CartPole-v1", "--steps", "512", "--dir", "run"]

    subprocess.run(command, check=True, env=os.environ | {"FNRL_CACHE": "cache"})

    assert find_compiler().words == ZIG
    assert fnrl.load("run").members[0].status == "finished"
    assert len(list(Path("cache").glob("*/*.so"))) > 3


@needs_zig
@pytest.mark.usefixtures("no_compiler_on_the_path")
def test_what_ziglang_cannot_build_is_refused_with_the_remedy():
    with pytest.raises(fnrl.FnrlError, match=r"aten._fft_r2c.*install g\+\+"):
        make_call(True)(spectrum, *SIGNALS)
    with pytest.raises(fnrl.FnrlError, match=r"install g\+\+"):
        make_call("inductor")


GXX = shutil.which("g++")
# By the way in which each is broken: shell code that stands for a compiler.
BROKEN = {
    "stub": 'echo "xcrun: error: invalid active developer path" >&2; exit 1',
    "old": f'exec {GXX} "$@" -std=c++14',
    "no headers": f'exec {GXX} -nostdinc "$@"',
    "no libraries": f'exec {GXX} "$@" -lmissing',
    "no output": "exit 0",
}


def put_first_on_the_path(monkeypatch, code):
    (script := Path("c++")).write_text(f"#!/bin/sh\n{code}\n")
    script.chmod(0o700)
    monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")
    monkeypatch.setenv("FNRL_CACHE", "cache")
    monkeypatch.delenv("CXX", raising=False)
    return (str(script.absolute()),)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("way", BROKEN)
def test_a_broken_compiler_gives_way_to_the_next(way, monkeypatch):
    working = find_compiler()
    put_first_on_the_path(monkeypatch, BROKEN[way])

    assert find_compiler() == find_compiler(for_inductor=True) == working


def test_only_torch_compile_passes_over_a_compiler_without_the_standard_library(monkeypatch):
    lacking = put_first_on_the_path(monkeypatch, f'exec {GXX} -nostdinc++ "$@"')

    assert find_compiler().words == lacking != find_compiler(for_inductor=True).words


@pytest.mark.filterwarnings("error")
def test_a_compiler_that_breaks_after_it_has_worked_gives_way_too(monkeypatch):
    words = put_first_on_the_path(monkeypatch, f'exec {GXX} "$@" $LIBRARIES')
    assert find_compiler().words == words
    monkeypatch.setenv("LIBRARIES", "-lmissing")

    assert torch.equal(on_kernel(torch.neg, normal(3)), -normal(3))
    assert find_compiler().words != words


@needs_zig
@pytest.mark.usefixtures("no_compiler_on_the_path")
def test_a_stub_does_not_hide_ziglang(monkeypatch):
    put_first_on_the_path(monkeypatch, BROKEN["stub"])

    assert torch.equal(on_kernel(torch.neg, normal(3)), -normal(3))
    assert find_compiler().words == ZIG


def test_a_compiler_that_does_not_know_the_cpu_builds_for_any(monkeypatch):
    code = f'case "$*" in *=native*) exit 1; esac; exec {GXX} "$@"'
    words = put_first_on_the_path(monkeypatch, code)

    assert (find_compiler().words, find_compiler().target) == (words, ())


@pytest.mark.parametrize("compile", [True, "inductor"])
def test_a_broken_cxx_is_refused_until_it_is_mended(compile, monkeypatch):
    [path] = put_first_on_the_path(monkeypatch, BROKEN["no headers"])
    monkeypatch.setenv("CXX", path)

    with pytest.raises(fnrl.FnrlError, match=r"^[^\n]*c\+\+' does not work.*error.*unset CXX"):
        make_call(compile)
    put_first_on_the_path(monkeypatch, f'exec {GXX} "$@"')
    monkeypatch.setenv("CXX", path)
    make_call(compile)


@pytest.mark.usefixtures("no_compiler_on_the_path")
@pytest.mark.parametrize(
    ("system", "remedy"),
    [
        ("linux", r"invalid active.*install g\+\+.*fnrl\[compiler\]"),
        ("darwin", r"xcode-select --install.*fnrl\[compiler\]"),
        ("win32", "wsl --install"),
    ],
)
def test_with_no_compiler_that_works_one_sentence_says_what_to_install(system, remedy, monkeypatch):
    put_first_on_the_path(monkeypatch, BROKEN["stub"])
    monkeypatch.setattr(toolchain, "find_spec", lambda name: None)
    monkeypatch.setattr(sys, "platform", system)

    with pytest.raises(fnrl.FnrlError, match=rf"^[^\n]*{remedy}[^\n]*compile=False$"):
        make_call(True)


def test_a_missing_triton_gets_one_line(monkeypatch):
    monkeypatch.setattr(inductor, "find_spec", lambda name: None)

    with pytest.raises(fnrl.FnrlError, match=r"^[^\n]*needs Triton[^\n]*compile=False$"):
        make_call(True, "cuda")
    assert isinstance(make_call(False, "cuda"), Eager)
