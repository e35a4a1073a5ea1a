"""Counts how many losses and networks from RL papers take the fast path, and checks their values.

    python -m bench.reliability.breadth
    python -m bench.reliability.breadth --compile inductor --processes 2
    python -m bench.reliability.breadth --device cuda --processes 12
    python -m bench.reliability.breadth --compile triton        a GPU's code, interpreted
    python -m bench.reliability.breadth C51 MPO                 only these

It prints a line for each case, then the counts. The exit status is 1 if any case gave another
result than plain torch, or failed with an error that is not one of fnrl's refusals.
"""

import argparse
import multiprocessing
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch

from bench.reliability.breadth.check import CASES, FAILURES, report

COMPILERS = {"true": True, "false": False, "inductor": "inductor", "triton": "triton"}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=[*CASES])
    parser.add_argument("--compile", choices=COMPILERS, default="true")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--processes", type=int, default=1)
    options = parser.parse_args()
    if unknown := set(options.names) - CASES.keys():
        parser.error(f"there is no case {unknown.pop()}; there are {', '.join(CASES)}")
    each = partial(report, COMPILERS[options.compile], options.device)
    if options.processes == 1:
        outcomes = Counter(map(each, options.names))
    else:
        with ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn")) as pool:
            outcomes = Counter(pool.map(each, options.names))
    counts = ", ".join(f"{outcome} {count}" for outcome, count in outcomes.most_common())
    print(f"{outcomes.total()} cases on torch {torch.__version__}: {counts}")
    return int(any(outcomes[failure] for failure in FAILURES))


if __name__ == "__main__":
    sys.exit(main())
