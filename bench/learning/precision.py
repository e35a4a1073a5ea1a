"""Trains the same seeds in float32 and in bfloat16, and compares their greedy returns.

    python -m bench.learning.precision [ROW ...]      with no row, only print the saved results

Rows train under `runs/bench/`, and resume from there. Scores are saved to
`bench/results/precision.json`. The exit status is 1 if bfloat16 is shown to be worse.
"""

import argparse
import json
import sys
from typing import Any

import numpy as np
import torch

import fnrl
from bench.machine import describe_machine
from bench.markdown import table
from bench.peers.protocol import ROOT
from fnrl.algorithms.presets import find_preset
from fnrl.engine.precision import PRECISIONS
from fnrl.experiment.analysis.statistics import iqm, iqm_difference

RESULTS = ROOT / "bench" / "results" / "precision.json"
WIDE_SAC = fnrl.SAC(hidden=(256, 256), buffer_size=50_000, learning_starts=5_000)
# An environment, an algorithm, the steps and the seeds.
ROWS: dict[str, tuple[Any, ...]] = {
    "ppo-cartpole": ("CartPole-v1", *find_preset("ppo", "CartPole-v1"), 16),
    "dqn-cartpole": ("CartPole-v1", *find_preset("dqn", "CartPole-v1"), 16),
    "sac-pendulum": ("Pendulum-v1", *find_preset("sac", "Pendulum-v1"), 16),
    "sac-halfcheetah": ("HalfCheetah-v5", WIDE_SAC, 50_000, 4),
}


def train_row(name: str) -> dict[str, Any]:
    env, algo, steps, seeds = ROWS[name]
    result, weights = {"steps": steps, "machine": describe_machine()}, []
    for precision in PRECISIONS:
        directory = ROOT / "runs" / "bench" / f"{name}-{precision}"
        run = fnrl.train(algo, env, steps=steps, seeds=seeds, precision=precision, dir=directory)
        result[precision] = run.scores()["score"].round(1).tolist()
        weights.append(run.members[0].params.values())
    assert not all(map(torch.equal, *weights)), f"{name} has no product that is rounded"
    return result


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=", ".join(ROWS))
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    for name in parser.parse_args().rows:
        results[name] = train_row(name)
        RESULTS.write_text(json.dumps(results) + "\n")
    rows, is_worse = [], False
    for name, own in results.items():
        full, half = (np.array(own[precision]) for precision in PRECISIONS)
        gap = iqm_difference([half], [full])
        is_worse |= gap.high < 0
        scores = (f"{iqm(x):.1f} ({x.min():.0f} to {x.max():.0f})" for x in (full, half))
        rows.append((f"`{name}`", str(len(full)), f"{own['steps']:,}", *scores, str(gap)))
    print(table(("Row", "Seeds", "Steps", *PRECISIONS, "Difference"), rows))
    return int(is_worse)


if __name__ == "__main__":
    sys.exit(main())
