"""Checks a compiler against plain torch on random programs, each in the manner of a user's phase.

    python -m bench.reliability.differential --count 2000
    python -m bench.reliability.differential --count 2000 --sanitize     with g++'s sanitizer
    python -m bench.reliability.differential --first 417 --count 1       one program again
    python -m bench.reliability.differential --large --precision bfloat16 --target tiles

Some programs have a bad index, divisor or parameter for some members. One has "stopped" if it
raises for the same member and at the same line as plain torch does.

It prints each failure, then the counts. The exit status is 1 if any program failed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import traceback
from collections import Counter
from contextlib import nullcontext

from bench.peers.protocol import ROOT

FAILURES = ("wrong", "raised", "crashed")


def work(
    seeds: range, compile: bool | str, large: bool, precision: str, target: str | None
) -> None:
    """Prints a line for each program. The caller notices if this process dies."""
    import pytest
    import torch

    from fnrl.engine.cpu import member_loop
    from fnrl.engine.precision import phases_in
    from tests.engine.cpu.conftest import aim_at
    from tests.engine.differential import as_if_large, check

    torch.set_num_threads(1)
    if target:
        os.chdir(tempfile.mkdtemp(dir=os.environ["FNRL_CACHE"]))
        aim_at(target, pytest.MonkeyPatch())
    for seed in seeds:
        member_loop.arena.size = -1  # scratch memory of the exact size, so that overruns show
        try:
            with as_if_large() if large else nullcontext(), phases_in(precision):
                verdict = on_a_gpus_code(seed) if compile == "triton" else check(seed, compile)
        except Exception as error:
            verdict = "wrong" if isinstance(error, AssertionError) else "raised"
            traceback.print_exc(limit=-4)
        print(seed, verdict, flush=True)


def on_a_gpus_code(seed: int) -> str:
    """It also passes through the check of first calls, which must raise no false alarm."""
    from tests.engine.differential import check
    from tests.engine.triton.device import interpreted_call

    with interpreted_call(sums_may_vary=True) as (call, _):
        return check(seed, call)


def sanitizing() -> dict[str, str]:
    """Python is not built with the sanitiser, so its runtime and libstdc++ must be loaded first."""
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return {
        "CXX": "env -u LD_PRELOAD g++ -fsanitize=address",
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0",
    }


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--first", type=int, default=0, help="the first program's seed")
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--sanitize", action="store_true")
    parser.add_argument("--large", action="store_true", help="treat every array as a large one")
    parser.add_argument("--precision", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--target", choices=["dots", "tiles"], help="emulate those instructions")
    for other, what in {"inductor": "torch.compile", "triton": "a GPU's code, interpreted"}.items():
        choice = {"action": "store_const", "dest": "compile", "const": other, "default": True}
        parser.add_argument(f"--{other}", **choice, help=f"check {what} instead")
    arguments = parser.parse_args()
    seed, end = arguments.first, arguments.first + arguments.count
    compile, counts = arguments.compile, Counter[str]()

    def note(verdict: str) -> None:
        counts[verdict] += 1
        if verdict not in ("equal", "stopped", "refused"):
            print(f"program {seed}: {verdict}", flush=True)

    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"FNRL_CACHE": cache} | (sanitizing() if arguments.sanitize else {})
        while seed < end:
            how = compile, arguments.large, arguments.precision, arguments.target
            call = f"work(range({seed}, {end}), *{how!r})"
            code = f"from bench.reliability.differential import work; {call}"
            options = {"env": env, "cwd": ROOT, "stdout": subprocess.PIPE, "text": True}
            with subprocess.Popen([sys.executable, "-c", code], **options) as worker:
                for line in worker.stdout:
                    note(line.split()[1])
                    seed += 1
            if seed < end:
                note("crashed")
                seed += 1
    print(", ".join(f"{count:,} {verdict}" for verdict, count in counts.most_common()))
    return int(any(counts[verdict] for verdict in FAILURES))


if __name__ == "__main__":
    sys.exit(main())
