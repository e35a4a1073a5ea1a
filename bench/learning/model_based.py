"""Learning curves of MBPO and TOM against real steps. Runs are kept in runs/bench, and resume.

python -m bench.learning.model_based pendulum                  beside SAC, and two controls
python -m bench.learning.model_based inverted-pendulum         beside SAC with as many updates
python -m bench.learning.model_based inverted-pendulum-scarce  the same, with 150 updates a step
"""

import argparse
import json
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from matplotlib.figure import Figure

import fnrl
from fnrl.algorithms.base import Algorithm
from fnrl.algorithms.presets import find_preset
from fnrl.experiment.analysis.figures import COLORS
from fnrl.experiment.analysis.statistics import iqm_band, iqm_estimate

Result = dict[str, Any]


class Task(NamedTuple):
    """`reach` is for the IQM of the final greedy returns. `changes` and `steps` alter presets."""

    env: str
    seeds: int
    eval_every: int
    reach: float | None = None
    controls: bool = False
    changes: dict[str, Any] | None = None
    steps: int | None = None


SCARCE = {
    **{"gradient_steps": 600, "learning_starts": 100, "tau": 0.02},
    **{"model_interval": 20, "rollout_length": 5, "model_rollouts": 2048},
}
TASKS = {
    "pendulum": Task("Pendulum-v1", 8, 500, -200, controls=True),
    "inverted-pendulum": Task("InvertedPendulum-v5", 8, 250, 950),
    # So many updates for each step that data, and not updates, limits learning.
    "inverted-pendulum-scarce": Task("InvertedPendulum-v5", 8, 20, 950, changes=SCARCE, steps=400),
}


def without_model(mbpo: Algorithm) -> Algorithm:
    """SAC with its settings, and so with as many updates."""
    return fnrl.SAC(**{name: mbpo.settings()[name] for name in fnrl.SAC().settings()})


def variants(task: Task) -> dict[str, Algorithm]:
    mbpo, tom = (
        fnrl.preset(name, task.env).replace(**task.changes or {}) for name in ("mbpo", "tom")
    )
    compared = {"MBPO": mbpo, "TOM": tom, "SAC, MBPO settings": without_model(mbpo)}
    if not task.controls:
        return compared
    return compared | {
        "SAC": fnrl.preset("sac", task.env),
        "MBPO, untrained model": mbpo.replace(model_lr=0),
        "TOM, untrained model": tom.replace(model_lr=0),
    }


def measure(name: str, algo: Algorithm, task: Task, **options: Any) -> Result:
    """Final scores come from Gymnasium's own code."""
    steps, label = task.steps or find_preset("mbpo", task.env).steps, name.replace(",", "")
    folder = Path("runs/bench/model_based", f"{task.env}-{steps}", label.replace(" ", "-"))
    run = fnrl.train(algo, task.env, steps=steps, dir=folder, eval_every=task.eval_every, **options)
    scores = run.evaluate(10, env=partial(gym.make, task.env)).mean(1)
    evaluations = run.dataframe().dropna(subset="eval_return")
    curves = evaluations.pivot(index="step", columns="member", values="eval_return").dropna()
    final = iqm_estimate([scores])
    print(f"{name}: IQM {final} after {steps:,} steps; {scores.round()}", flush=True)
    if task.reach is not None:
        reached = curves.ge(task.reach)
        first = reached.idxmax().where(reached.any()).tolist()
        verdict = "reaches" if final[0] >= task.reach else "misses"
        print(f"  It {verdict} {task.reach}. Each seed first did so at step {first}", flush=True)
    return {
        "steps": [member.steps for member in run.members],
        "scores": scores.round(1).tolist(),
        "iqm": [round(x, 1) for x in final if not np.isnan(x)],
        "curve_steps": curves.index.tolist(),
        "curves": curves.to_numpy(float).round(1).tolist(),
    }


def draw(title: str, results: dict[str, Result]) -> Figure:
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    axes = figure.subplots()
    for color, (name, result) in zip(COLORS, results.items(), strict=False):
        steps, band = result["curve_steps"], iqm_band(result["curves"])
        axes.fill_between(steps, band.low, band.high, color=color, alpha=0.16, lw=0)
        axes.plot(steps, band.value, "--" if "untrained" in name else "-", color=color, label=name)
    shown = "IQM" if np.isnan(band.low).all() else "IQM, 95% interval"
    axes.set(title=title, xlabel="real steps", ylabel=f"greedy return ({shown})")
    axes.set_xlim(left=0)
    axes.grid(color="#ECEEF1")
    figure.legend(loc="outside right center", frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--seeds", type=int, help="default: the task's own number")
    parser.add_argument("--workers", type=int)
    args = parser.parse_args()
    task = TASKS[args.task]
    seeds = args.seeds or task.seeds
    results = {
        name: measure(name, algo, task, seeds=seeds, workers=args.workers)
        for name, algo in variants(task).items()
    }
    stem = args.task.replace("-", "_")
    Path(f"bench/results/model_based_{stem}.json").write_text(json.dumps(results) + "\n")
    figure = draw(f"{task.env}, {seeds} seeds", results)
    figure.savefig(f"docs/images/model-based-{args.task}.png", dpi=130)


if __name__ == "__main__":
    main()
