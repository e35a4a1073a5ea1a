"""Trains every preset, and checks its return against the figure that it should reach.

    python -m bench.learning classic      the classic-control rows
    python -m bench.learning mujoco       the MuJoCo rows; `bench.peers.sb3_learning` gives targets
    python -m bench.learning minatar      the pixel rows, likewise
    python -m bench.learning ppo-cartpole dqn-acrobot
    python -m bench.learning              only print and draw the saved results

Rows train under `runs/bench/`, and resume from there; delete it to start afresh. Each row's scores
and curve are saved to `bench/results/learning/`. The exit status is 1 if a row misses.
"""

import argparse
import json
import sys
import zlib
from functools import partial
from typing import Any, NamedTuple

import gymnasium
import numpy as np

import fnrl
from bench.learning.report import RESULTS, draw, reached, settings_json, tables
from bench.peers.pixels import registered
from bench.peers.protocol import ROOT
from fnrl.algorithms.presets import find_preset

CURVE_POINTS = 30


class Row(NamedTuple):
    """`reach` is for the IQM of greedy returns. Other rows get theirs from a peer."""

    preset: str
    env: str
    most_steps: int
    reach: float | None = None
    changes: dict[str, Any] | None = None
    seeds: int = 16


CLASSIC = {
    "ppo-cartpole": Row("ppo", "CartPole-v1", 100_000, 490),
    "ppo-philosophers-cartpole": Row(
        "ppo", "CartPole-v1", 100_000, 490, {"philosophers": 2, "swap_every": 20}
    ),
    "trpo-cartpole": Row("trpo", "CartPole-v1", 100_000, 490),
    "trpo-lbfgs-cartpole": Row("trpo", "CartPole-v1", 100_000, 490, {"critic_fit": "lbfgs"}),
    "dqn-cartpole": Row("dqn", "CartPole-v1", 100_000, 475),
    **{f"{name}-acrobot": Row(name, "Acrobot-v1", 300_000, -90) for name in ("ppo", "trpo", "dqn")},
    "dqn-mountaincar": Row("dqn", "MountainCar-v0", 200_000, -115),
    **{f"{name}-pendulum": Row(name, "Pendulum-v1", 300_000, -190) for name in ("ppo", "trpo")},
    **{
        f"{name}-pendulum": Row(name, "Pendulum-v1", 20_000, -175)
        for name in ("ddpg", "td3", "sac", "sacv", "xqc", "flashsac")
    },
    "td3-ou-mountaincar": Row("td3", "MountainCarContinuous-v0", 100_000, 88),
    "td3-gsde-mountaincar": Row("td3-gsde", "MountainCarContinuous-v0", 100_000, 88),
}
MUJOCO = {
    "ppo-halfcheetah": Row("ppo", "HalfCheetah-v5", 1_000_000, seeds=4),
    "ppo-hopper": Row("ppo", "Hopper-v5", 1_000_000, seeds=4),
    "ppo-walker2d": Row("ppo", "Walker2d-v5", 1_000_000, seeds=8),
    "ppo-humanoid": Row("ppo", "Humanoid-v5", 1_000_000, seeds=8),
    "trpo-hopper": Row("trpo", "Hopper-v5", 300_000, seeds=4),
    # sb3-contrib averages its KL over the 3 action dimensions, so this is the step that it takes.
    "trpo-wide-hopper": Row(
        "trpo", "Hopper-v5", 300_000, changes={"max_kl": 0.03, "damping": 0.3}, seeds=12
    ),
}
MINATAR = {
    f"{name}-minatar": Row(name, "MinAtar/Breakout-v1", 300_000, seeds=8) for name in ("dqn", "ppo")
}
ROWS = CLASSIC | MUJOCO | MINATAR
GROUPS = {"classic": CLASSIC, "mujoco": MUJOCO, "minatar": MINATAR}


def curves(run: fnrl.Run, steps: int) -> list[list[float | None]]:
    """Each member's mean training return in each of `CURVE_POINTS` intervals, or the last one's."""
    episodes = run.episodes()
    episodes["interval"] = ((episodes["step"] - 1) * CURVE_POINTS // steps).clip(
        0, CURVE_POINTS - 1
    )
    means = episodes.pivot_table("return", "member", "interval").reindex(
        columns=range(CURVE_POINTS)
    )
    return json.loads(means.ffill(axis=1).round(1).to_json(orient="values"))


def train_row(name: str, seeds: int | None, workers: int | None) -> None:
    row = ROWS[name]
    algo, steps = find_preset(row.preset, registered(row.env))
    algo = algo.replace(**row.changes or {})
    assert steps <= row.most_steps, f"{name}: the preset takes more than {row.most_steps} steps"
    settings = settings_json(algo)
    directory = ROOT / "runs" / "bench" / f"{name}-{steps}-{zlib.crc32(settings.encode()):08x}"
    seeds = seeds or row.seeds
    run = fnrl.train(algo, row.env, seeds=seeds, steps=steps, dir=directory, workers=workers)
    if name in CLASSIC:  # trained on the tensor twin, and scored on Gymnasium's own code
        scores = run.evaluate(10, env=partial(gymnasium.make, row.env)).mean(1)
    else:
        scores = run.scores()["score"].to_numpy()
    result = {
        "env": row.env,
        "steps": steps,
        "reach": row.reach,
        "settings": json.loads(settings),
        "scores": np.round(scores, 1).tolist(),
        "curves": curves(run, steps),
    }
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / f"{name}.json").write_text(json.dumps(result) + "\n")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join([*GROUPS, *ROWS]))
    parser.add_argument("--seeds", type=int, help="default: the row's own number")
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()
    chosen = [name for word in arguments.rows for name in GROUPS.get(word, [word])]
    if unknown := [name for name in chosen if name not in ROWS]:
        parser.error(f"no such row: {unknown[0]}")
    for name in chosen:
        train_row(name, arguments.seeds, arguments.workers)
    paths = {name: RESULTS / f"{name}.json" for name in ROWS}
    results = {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}
    print(tables(results))
    draw(results)
    return int(not all(reached(name, results[name]) for name in chosen or results))


if __name__ == "__main__":
    sys.exit(main())
