"""Learning curves of MBPO and TOM against real steps. Runs are kept in runs/bench, and resume.

python -m bench.learning.model_based pendulum              beside SAC, and two controls
python -m bench.learning.model_based hopper --minutes 30   half of the time for each
"""

import argparse
import json
import time
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from matplotlib.figure import Figure

import fnrl
from fnrl.algorithms.base import Algorithm
from fnrl.experiment.analysis.figures import COLORS, save
from fnrl.experiment.analysis.statistics import iqm_band, iqm_estimate
from fnrl.experiment.running.progress import Progress

PENDULUM_TARGET = -200
HOPPER_STEPS = 125_000  # the length of the published runs; the time limit comes first

Result = dict[str, Any]


def measure(
    name: str, algo: Algorithm, env: str, seconds: float = np.inf, **options: Any
) -> Result:
    """Train until `steps` or the time limit. Final scores come from the real Gymnasium task."""
    began = time.monotonic()

    def stop_in_time(progress: Progress) -> None:
        if time.monotonic() - began > seconds:
            progress.stop()

    folder = Path("runs/bench/model_based", env, name.replace(",", "").replace(" ", "-"))
    run = fnrl.train(algo, env, dir=folder, callback=stop_in_time, **options)
    scores = run.evaluate(10, env=partial(gym.make, env)).mean(1)
    evaluations = run.dataframe().dropna(subset="eval_return")
    curves = evaluations.pivot(index="step", columns="member", values="eval_return").dropna()
    final = iqm_estimate([scores])
    steps = [member.steps for member in run.members]
    print(f"{name}: IQM {final} after {min(steps):,} steps or more; {scores.round()}", flush=True)
    return {
        "steps": steps,
        "scores": scores.round(1).tolist(),
        "iqm": np.round(final, 1).tolist(),
        "curve_steps": curves.index.tolist(),
        "curves": curves.to_numpy(float).round(1).tolist(),
    }


def pendulum(seeds: int) -> dict[str, Result]:
    env = "Pendulum-v1"
    mbpo, tom, sac = (fnrl.preset(name, env) for name in ("mbpo", "tom", "sac"))
    variants = {
        "MBPO": mbpo,
        "TOM": tom,
        "SAC": sac,
        "SAC, MBPO settings": fnrl.SAC(**{name: mbpo.settings()[name] for name in sac.settings()}),
        "MBPO, untrained model": mbpo.replace(model_lr=0),
        "TOM, untrained model": tom.replace(model_lr=0),
    }
    results = {
        name: measure(name, algo, env, steps=5_000, seeds=seeds, eval_every=500)
        for name, algo in variants.items()
    }
    for name, result in results.items():
        verdict = "reaches" if result["iqm"][0] >= PENDULUM_TARGET else "misses"
        print(f"{name} {verdict} {PENDULUM_TARGET}")
    return results


def hopper(seeds: int, minutes: float) -> dict[str, Result]:
    env, options = "Hopper-v5", {"steps": HOPPER_STEPS, "seeds": seeds, "eval_every": 2_000}
    return {
        name: measure(name, fnrl.preset(name, env), env, 30 * minutes, **options)
        for name in ("MBPO", "TOM")
    }


def draw(title: str, results: dict[str, Result]) -> Figure:
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    axes = figure.subplots()
    for color, (name, result) in zip(COLORS, results.items(), strict=False):
        if not result["curves"]:
            continue
        steps, band = result["curve_steps"], iqm_band(result["curves"])
        axes.fill_between(steps, band.low, band.high, color=color, alpha=0.16, lw=0)
        axes.plot(steps, band.value, "--" if "untrained" in name else "-", color=color, label=name)
    axes.set(title=title, xlabel="real steps", ylabel="greedy return (IQM, 95% interval)")
    axes.set_xlim(left=0)
    axes.grid(color="#ECEEF1")
    figure.legend(loc="outside right center", frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("task", choices=("pendulum", "hopper"))
    parser.add_argument("--seeds", type=int, help="default: 8 for pendulum, 4 for hopper")
    parser.add_argument("--minutes", type=float, default=30, help="for hopper, in this call")
    args = parser.parse_args()
    seeds = args.seeds or (8 if args.task == "pendulum" else 4)
    results = pendulum(seeds) if args.task == "pendulum" else hopper(seeds, args.minutes)
    Path(f"bench/results/model_based_{args.task}.json").write_text(json.dumps(results) + "\n")
    figure = draw(f"{args.task.capitalize()}, {seeds} seeds", results)
    save(figure, f"docs/images/model-based-{args.task}.png")


if __name__ == "__main__":
    main()
