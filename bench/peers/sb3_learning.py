"""Trains Stable-Baselines3 on the rows of `learning_settings.toml` and scores its final policies.

    python -m bench.peers.environments --only sb3
    .venvs/sb3/bin/python -m bench.peers.sb3_learning

Each seed is saved to `bench/results/peer_learning.json` as it ends. A rerun skips the seeds that
are there, unless their row's settings have changed.
"""

import json
import tomllib
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

from bench.peers import pixels
from bench.peers.sb3_models import build

SETTINGS = Path(__file__).with_name("learning_settings.toml")
RESULTS = Path(__file__).resolve().parents[1] / "results" / "peer_learning.json"
PACKAGES = ("stable-baselines3", "sb3-contrib", "torch", "gymnasium", "mujoco", "numpy")
EVALUATION_EPISODES = 10
RANDOM_EPISODES = 100
CURVE_POINTS = 30
LONGEST_EPISODE = 20_000  # as in fnrl


def mean_return(env_id: str, act: Callable[[np.ndarray], np.ndarray], seeds: range) -> float:
    """The mean undiscounted return of `act` over one episode for each reset seed."""
    total = 0.0
    with gymnasium.make(env_id) as env:
        for seed in seeds:
            obs, _ = env.reset(seed=seed)
            for _ in range(LONGEST_EPISODE):
                obs, reward, terminated, truncated, _ = env.step(act(obs))
                total += float(reward)
                if terminated or truncated:
                    break
    return round(total / len(seeds), 1)


def random_return(env_id: str) -> float:
    """The mean return of uniformly random actions."""
    with gymnasium.make(env_id) as env:
        actions = env.action_space
    actions.seed(0)
    return mean_return(env_id, lambda _: actions.sample(), range(RANDOM_EPISODES))


def training_curve(monitors: list[Monitor], steps: int) -> dict[str, list[float]]:
    """The mean return of the training episodes that ended in each of `CURVE_POINTS` intervals."""
    returns = np.concatenate([monitor.get_episode_rewards() for monitor in monitors])
    width = steps // CURVE_POINTS
    at = np.concatenate([np.cumsum(own.get_episode_lengths()) * len(monitors) for own in monitors])
    interval_ends = -(-at // width) * width
    ends = np.unique(interval_ends[interval_ends <= steps]).tolist()
    means = [round(float(returns[interval_ends == end].mean()), 1) for end in ends]
    return {"steps": ends, "returns": means}


def train_and_score(row: dict[str, Any], seed: int) -> dict[str, Any]:
    """Trains one agent and plays its deterministic policy on fresh episodes."""
    monitors = [Monitor(gymnasium.make(row["env"])) for _ in range(row["settings"]["num_envs"])]
    env = DummyVecEnv([lambda own=own: own for own in monitors])
    model = build(row["algorithm"], env, row["settings"], seed)
    model.learn(row["steps"])
    normaliser = model.get_vec_normalize_env()

    def act(obs: np.ndarray) -> np.ndarray:
        # `normalize_obs` reads the statistics and never updates them.
        obs = normaliser.normalize_obs(obs) if normaliser else obs
        return model.predict(obs, deterministic=True)[0]

    first = 1_000_000 + seed * EVALUATION_EPISODES
    return {
        "score": mean_return(row["env"], act, range(first, first + EVALUATION_EPISODES)),
        "curve": training_curve(monitors, row["steps"]),
    }


def save(results: dict[str, Any]) -> None:
    partial = RESULTS.with_suffix(".partial")
    partial.write_text(json.dumps(results, indent=1) + "\n")
    partial.replace(RESULTS)


def main() -> None:
    torch.set_num_threads(1)
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    for name, row in tomllib.loads(SETTINGS.read_text()).items():
        seeds = row.pop("seeds")
        pixels.registered(row["env"])
        if name not in results or any(results[name][key] != row[key] for key in row):
            results[name] = row | {
                "versions": {package: version(package) for package in PACKAGES},
                "random_return": random_return(row["env"]),
                "seeds": {},
            }
            save(results)
        finished = results[name]["seeds"]
        for seed in seeds:
            if str(seed) not in finished:
                finished[str(seed)] = train_and_score(row, seed)
                save(results)
            print(f"{name} seed {seed}: {finished[str(seed)]['score']}", flush=True)


if __name__ == "__main__":
    main()
