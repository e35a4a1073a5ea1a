"""Trains the rows for memory and action masks, and checks the IQM of their greedy returns.

    python -m bench.learning.memory [ROW ...]      with no row, only print the saved results

Scores are saved to `bench/results/memory.json`. The exit status is 1 if a row misses. In the
`gates` rows an illegal action raises an error, so they hold if they finish.
"""

import argparse
import json
import sys
import zlib
from typing import Any, NamedTuple

import numpy as np

import fnrl
from bench.learning.report import iqm, settings_json
from bench.markdown import table
from bench.peers.protocol import ROOT
from fnrl.algorithms.presets import find_preset
from tests.masked import Corridor, Gates

RESULTS = ROOT / "bench" / "results" / "memory.json"
POLE, PENDULUM = "fnrl/CartPoleNoVelocity-v0", "fnrl/PendulumNoVelocity-v0"
REPEAT = "popgym:popgym-RepeatPreviousEasy-v0"
NO_MEMORY = {name: getattr(fnrl.PPO, name) for name in ("memory", "memory_size", "sequence_length")}
CORRIDOR = fnrl.PPO(memory="gru", memory_size=16, hidden=(16,), action_mask=True, lr=5e-3)


class Row(NamedTuple):
    algo: Any
    steps: int
    env: Any
    least: float | None = None
    below: float | None = None
    seeds: int = 16


def preset(name: str, env: str, **changes: Any) -> tuple[Any, int, str]:
    algo, steps = find_preset(name, env)
    return algo.replace(**changes), steps, env


ROWS = {
    "cartpole-gru": Row(*preset("ppo", POLE), 475),
    "cartpole-lstm": Row(*preset("ppo", POLE, memory="lstm"), 475),
    "cartpole-no-memory": Row(*preset("ppo", POLE, **NO_MEMORY), below=100),
    "pendulum-gru": Row(*preset("ppo", PENDULUM), -260),
    "repeat-previous": Row(*preset("ppo", REPEAT), 0.9, seeds=8),
    "taxi-ppo": Row(*preset("ppo", "Taxi-v4"), 7),
    "taxi-dqn": Row(*preset("dqn", "Taxi-v4"), 7),
    **{
        f"gates-{kind.__name__.lower()}": Row(kind(action_mask=True), 10_000, Gates)
        for kind in (fnrl.PPO, fnrl.TRPO, fnrl.DQN)
    },
    "corridor": Row(CORRIDOR, 50_000, Corridor(), 0.95),
    "corridor-no-memory": Row(CORRIDOR.replace(**NO_MEMORY), 50_000, Corridor(), below=0.5),
    "corridor-no-mask": Row(CORRIDOR.replace(action_mask=False), 50_000, Corridor(), below=0.5),
}


def train_row(name: str, workers: int | None) -> dict[str, Any]:
    row = ROWS[name]
    settings = settings_json(row.algo)
    directory = ROOT / "runs" / "bench" / f"{name}-{row.steps}-{zlib.crc32(settings.encode()):08x}"
    run = fnrl.train(
        row.algo, row.env, seeds=row.seeds, steps=row.steps, dir=directory, workers=workers
    )
    return {"steps": row.steps, "scores": np.round(run.evaluate(100).mean(1), 3).tolist()}


def holds(row: Row, result: dict[str, Any]) -> bool:
    return (row.least or -np.inf) <= iqm(result) < (row.below or np.inf)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.rows if name not in ROWS]:
        parser.error(f"no such row: {unknown[0]}")
    for name in arguments.rows:
        result = train_row(name, arguments.workers)
        saved = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
        RESULTS.write_text(json.dumps(saved | {name: result}) + "\n")
    results = json.loads(RESULTS.read_text())
    lines = [
        (
            f"`{name}`",
            f"{own['steps']:,}",
            f"{iqm(own):.4g}",
            f"{min(own['scores']):.3g} to {max(own['scores']):.3g}",
            f"under {row.below}" if row.below else str(row.least or ""),
            "reached" if holds(row, own) else "MISSED",
        )
        for name, row in ROWS.items()
        if (own := results.get(name))
    ]
    print(table(("Row", "Steps", "IQM", "Seeds' range", "Reach", ""), lines))
    return int(any(line[-1] == "MISSED" for line in lines))


if __name__ == "__main__":
    sys.exit(main())
