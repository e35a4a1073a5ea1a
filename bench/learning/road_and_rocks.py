"""Road and rocks: do TOM's weights find the policy's path, and is the model better there?

A point moves by 0.05 a on the road, |y - 0.5| <= 0.1, and by -0.05 a off it. The data are 10,000
random moves and 25 episodes of a noisy policy that drives along the road.
"""

import json
from functools import partial
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy.stats import ttest_rel

import fnrl
from fnrl.experiment.analysis.figures import COLORS

SEEDS = 10
START, GOAL = np.array([0.1, 0.5]), np.array([0.9, 0.5])
RANDOM_ROWS, EPISODES, EPISODE_STEPS = 10_000, 25, 40
MODELS = {"linear": (), "8 units": (8,)}
WEIGHTED = fnrl.TOM(
    gamma=0.9, discriminator_hidden=(64, 64), dual_hidden=(64, 64), model_nets=3, model_elites=2
)
UNIFORM = WEIGHTED.replace(uniform_share=1, discriminator_steps=1, dual_steps=1)
RESULTS = Path("bench/results/road_and_rocks.json")
PICTURE = Path("docs/images/road-and-rocks.png")


def on_road(obs: np.ndarray) -> np.ndarray:
    return np.abs(obs[:, 1] - 0.5) <= 0.1


def move(obs: np.ndarray, action: np.ndarray) -> np.ndarray:
    return obs + np.where(on_road(obs), 0.05, -0.05)[:, None] * action


def policy(rng: np.random.Generator, obs: np.ndarray) -> np.ndarray:
    return np.clip(5 * (GOAL - obs) + 0.3 * rng.normal(size=obs.shape), -1, 1)


def drive(rng: np.random.Generator) -> np.ndarray:
    """The observations and actions of the policy's episodes: `[2, rows, 2]`."""
    obs, steps = np.tile(START, (EPISODES, 1)), []
    for _ in range(EPISODE_STEPS):
        action = policy(rng, obs)
        steps.append((obs, action))
        obs = move(obs, action)
    return np.concatenate(steps, 1)


def trial(seed: int) -> tuple[dict[str, dict[str, float]], np.ndarray, np.ndarray]:
    """The measures of both weightings, then the rows' observations and TOM's weights."""
    rng = np.random.default_rng(seed)
    wandering = rng.uniform(0, 1, (RANDOM_ROWS, 2)), rng.uniform(-1, 1, (RANDOM_ROWS, 2))
    obs, action = np.concatenate([wandering, drive(rng)], 1)
    next_obs, zeros, fresh = move(obs, action), np.zeros(len(obs)), drive(rng)
    measures = {}
    for name, algo in {"uniform": UNIFORM, "TOM": WEIGHTED}.items():
        errors = {}
        for label, hidden in MODELS.items():
            weights, model = fnrl.weigh_transitions(
                *(obs, action, zeros, next_obs, zeros),
                starts=[START],
                policy=partial(policy, np.random.default_rng([seed, 1])),
                algo=algo.replace(model_hidden=hidden),
                seed=seed,
            )
            miss = model.predict(*fresh)[1] - move(*fresh)
            errors[label] = np.sqrt(np.square(miss).sum(1).mean())
        slope = weights @ (action * (next_obs - obs)).sum(1) / (weights @ np.square(action).sum(1))
        measures[name] = {"road share": weights @ on_road(obs) / weights.sum(), "k": slope} | errors
    return measures, obs, weights


def draw(
    obs: np.ndarray, weights: np.ndarray, results: dict[str, dict[str, list[float]]]
) -> Figure:
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    plane, errors = figure.subplots(1, 2, width_ratios=(1.15, 1))
    order = weights.argsort()
    dots = plane.scatter(*obs[order].T, c=weights[order], s=7, cmap="magma_r", vmin=0, lw=0)
    figure.colorbar(dots, label="weight")
    for edge in 0.4, 0.6:
        plane.axhline(edge, color="black", lw=0.8, ls="--")
    for label, place in {"start": START, "goal": GOAL}.items():
        plane.annotate(label, place, (place[0], 0.68), ha="center", arrowprops={"arrowstyle": "->"})
    plane.set(title="TOM's weights, seed 0 (dashes: the road)", xlabel="x", ylabel="y")
    plane.set(xlim=(0, 1), ylim=(0, 1), aspect="equal")
    for position, label in enumerate(MODELS):
        x = position + np.array([-0.18, 0.18])
        errors.plot(x, [own[label] for own in results.values()], color="#B8BEC6", lw=0.8)
        for at, color, (name, own) in zip(x, COLORS, results.items(), strict=False):
            errors.plot(
                [at] * SEEDS, own[label], "o", color=color, label=None if position else name
            )
    errors.set_xticks(range(len(MODELS)), [f"{label} model" for label in MODELS])
    errors.set(title=f"Error on fresh episodes of the policy, {SEEDS} seeds", ylim=(0, None))
    errors.set(ylabel="root mean square error of the next position")
    errors.legend(frameon=False)
    return figure


def main() -> None:
    torch.set_num_threads(1)
    trials = [trial(seed) for seed in range(SEEDS)]
    first, obs, weights = trials[0]
    results = {
        name: {key: [round(float(t[0][name][key]), 5) for t in trials] for key in measures}
        for name, measures in first.items()
    }
    RESULTS.write_text(json.dumps(results) + "\n")
    draw(obs, weights, results).savefig(PICTURE, dpi=130)
    for name, measures in results.items():
        for key, values in measures.items():
            print(f"{name:8}{key:12}{np.mean(values):8.4f}  ({min(values)} to {max(values)})")
    for label in MODELS:
        wins = np.less(results["TOM"][label], results["uniform"][label]).sum()
        print(f"{label} model: TOM has the lower error on {wins} of {SEEDS} seeds")
        lead = ttest_rel(results["uniform"][label], results["TOM"][label]).confidence_interval()
        print(f"  Its lead has a paired 95% interval of {lead.low:.3f} to {lead.high:.3f}")


if __name__ == "__main__":
    main()
