"""Trains `ppo-cartpole` at a given size, and prints its time and memory as JSON.

    python -m bench.speed.whole_job MEMBERS STEPS WORKERS [LR [FIRST_SEED]]

The time runs from the first update to the last, so that start-up does not flatter a ratio.
"""

import json
import sys
import time

import fnrl
from bench.peers.protocol import peak_rss_mb
from bench.speed.fnrl_worker import algorithm
from bench.speed.workloads import WORKLOADS


def main(members: int, steps: int, workers: int, lr: float = 1e-3, first_seed: int = 0) -> None:
    workload, reports = WORKLOADS["ppo-cartpole"], []
    fnrl.train(
        algorithm(workload).replace(lr=lr),
        workload.env,
        seeds=range(first_seed, first_seed + members),
        steps=steps,
        workers=workers,
        callback=lambda progress: reports.append((time.monotonic(), progress.steps)),
        progress=False,
    )
    (start, first), (end, last) = reports[0], reports[-1]
    seconds = (end - start) * last / max(last - first, 1)
    print(json.dumps({"seconds": seconds, "peak_rss_mb": peak_rss_mb()}))


if __name__ == "__main__":
    main(*map(json.loads, sys.argv[1:]))
