"""Prints the seconds from calling `fnrl.train` a second time to its first update, as JSON.

    python -m bench.speed.second_train WORKLOAD

The second call has another rate and other seeds. Its members are those of one worker.
"""

import json
import sys
import time

import fnrl
from bench.peers.protocol import share
from bench.speed.fnrl_worker import algorithm
from bench.speed.workloads import WORKLOADS


def to_first_update(name: str, lr: float, first_seed: int) -> float:
    """The run ends with its first update, and the callback hears of that before any scoring."""
    workload, reports = WORKLOADS[name], []
    algo, members = algorithm(workload).replace(lr=lr), share(workload.members)[0]
    start = time.monotonic()
    fnrl.train(
        algo,
        workload.env,
        seeds=range(first_seed, first_seed + members),
        steps=workload.settings.get("learning_starts", 0) + 1,
        workers=1,
        callback=lambda _: reports.append(time.monotonic()),
        progress=False,
    )
    return reports[-1] - start


if __name__ == "__main__":
    to_first_update(sys.argv[1], 1e-3, 0)
    print(json.dumps({"second": to_first_update(sys.argv[1], 3e-4, 1000)}))
