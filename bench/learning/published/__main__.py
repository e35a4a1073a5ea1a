"""Trains the rows that are held against published returns, and writes them into docs/results.md.

    python -m bench.learning.published sac-halfcheetah td3-halfcheetah
    python -m bench.learning.published xqc-walker-run --precision bfloat16 --seed 1
    python -m bench.learning.published --tables DIR     only write the page and its picture

Each seed trains on one core, and is saved to `bench/results/published/` as it ends. Seeds that are
there are skipped, and a stopped one resumes from `runs/bench/`. It exits with 1 if a row misses.
"""

import argparse
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from bench import markdown
from bench.learning.published import report
from bench.learning.published.rows import ROWS
from bench.learning.published.seeds import result_path, train_seed
from bench.peers.protocol import ROOT, cores


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    add("--seed", type=int, action="append", help="only these; default: all of the row's")
    add("--precision", default="float32", choices=("float32", "bfloat16"))
    add("--workers", type=int, default=len(cores()), help="seeds at a time")
    add("--tables", type=Path, metavar="DIR", help="has sac.csv, xqc.csv and flashsac.csv, to draw")
    arguments = parser.parse_args()
    for name in (name for name in arguments.rows if name not in ROWS):
        parser.error(f"no such row: {name}")
    jobs = [
        (name, seed, arguments.precision)
        for name in arguments.rows
        for seed in arguments.seed or ROWS[name].seeds
        if not result_path(name, seed).exists()
    ]
    os.environ["OMP_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(arguments.workers, max_tasks_per_child=1) as pool:
        for future in [pool.submit(train_seed, *job) for job in jobs]:
            future.result()
    markdown.write_section(
        ROOT / "docs" / "results.md", "bench.learning.published", report.tables()
    )
    if arguments.tables:
        report.draw(arguments.tables)
    print(report.returns())
    return int(any(report.verdict(name) == "MISSED" for name in arguments.rows or ROWS))


if __name__ == "__main__":
    sys.exit(main())
