"""The rows of replay's samplers: `python -m bench.learning.replay [bits] [maze] [chain]`.

With no row it prints the saved results. Runs resume from `runs/bench/`, and each row's seeds are
saved to `bench/results/replay_ROW.json`. The exit status is 1 if a row misses.
"""

import argparse
import json
import sys
import zlib
from collections.abc import Callable
from contextlib import closing
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from scipy.stats import trim_mean

import fnrl
from bench.learning.report import settings_json
from bench.markdown import table
from bench.peers.protocol import ROOT
from fnrl.algorithms.presets import find_preset
from fnrl.engine.calls import make_call
from fnrl.envs.source import resolve
from fnrl.training.trainer import Trainer

Result = dict[str, Any]
EPISODES = 100  # for each seed's rate of success
BITS, BITS_STEPS = 10, 10_000
MAZE = "gymnasium_robotics:PointMaze_UMaze-v3"
STATES, TOLERANCE, MOST_UPDATES = 20, 0.01, 20_000

BITS_DQN = {
    "hidden": (256,),
    "lr": 2e-3,
    "lr_schedule": "linear",
    "gamma": 0.9,
    "batch_size": 128,
    "buffer_size": BITS_STEPS,
    "num_envs": 2,
    "gradient_steps": 2,
    "target_interval": 100,
    "epsilon_end": 0.1,
    "epsilon_fraction": 0.2,
}
CHAIN_DQN = {
    "hidden": (),
    "lr": 6e-3,
    "gamma": 0.9,
    "batch_size": 8,
    "buffer_size": 1000,
    "learning_starts": 1000,
    "target_interval": 10,
    "epsilon_end": 1.0,
}


class BitFlipping(gym.Env):
    """Each action flips one bit. The bits and the goal start at random, and differ."""

    action_space = spaces.Discrete(BITS)
    observation_space = spaces.Dict(
        achieved_goal=spaces.MultiBinary(BITS), desired_goal=spaces.MultiBinary(BITS)
    )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.bits = self.goal = np.zeros(BITS, np.int8)
        while (self.bits == self.goal).all():
            self.bits, self.goal = self.np_random.integers(2, size=(2, BITS), dtype=np.int8)
        return self._observe(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict]:
        self.bits[action] ^= 1
        goals = self.bits, self.goal, {}
        reward, reached = self.compute_reward(*goals), self.compute_terminated(*goals)
        return self._observe(), float(reward), bool(reached), False, {}

    def compute_terminated(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        return (achieved_goal == desired_goal).all(-1)

    def compute_reward(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        return 1.0 * self.compute_terminated(achieved_goal, desired_goal, info)

    def _observe(self) -> dict[str, np.ndarray]:
        return {"achieved_goal": self.bits.copy(), "desired_goal": self.goal.copy()}


def bit_flipping() -> gym.Env:
    return gym.wrappers.TimeLimit(BitFlipping(), BITS)


class Chain(fnrl.TensorEnv):
    """Either action moves on by one state, and leaving the last pays 1."""

    observation_space = spaces.Discrete(STATES)
    action_space = spaces.Discrete(2)
    max_steps = STATES

    def reset(self, key: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(key)

    def observe(self, state: torch.Tensor) -> torch.Tensor:
        return state.clamp(max=STATES - 1)

    def step(self, state: torch.Tensor, action: Any, key: torch.Tensor) -> tuple[Any, Any, Any]:
        ends = state == STATES - 1
        return state + 1, ends.float(), ends


def successes(name: str, algo: Any, env: Any, steps: int, seeds: range, workers: Any) -> Result:
    """Each seed's share of greedy episodes that reach the goal, with hindsight and without."""
    settings = settings_json(algo)
    figures = {}
    for variant, each in (("hindsight", algo), ("plain", algo.replace(hindsight=0))):
        stem = f"{name}-{variant}-{steps}-{seeds.start}-{zlib.crc32(settings.encode()):08x}"
        directory = ROOT / "runs" / "bench" / stem
        run = fnrl.train(each, env, seeds=seeds, steps=steps, dir=directory, workers=workers)
        figures[variant] = (run.evaluate(EPISODES) > 0).mean(1).tolist()
    return {"steps": steps, "settings": json.loads(settings), "figures": figures}


def bits(first_seed: int, workers: int | None) -> Result:
    algo, seeds = fnrl.DQN(**BITS_DQN, hindsight=4), range(first_seed, first_seed + 16)
    return successes("bits", algo, bit_flipping, BITS_STEPS, seeds, workers)


def maze(first_seed: int, workers: int | None) -> Result:
    algo, steps = find_preset("sac", MAZE)
    seeds = range(first_seed, first_seed + 8)
    return successes("maze", algo, MAZE, steps, seeds, workers)


def updates_to_exact_values(algo: fnrl.DQN, seeds: range) -> list[float]:
    """Until all 40 values are within `TOLERANCE`, checked every ten updates."""
    exact = algo.gamma ** torch.arange(STATES - 1, -1, -1)[:, None]
    first = torch.full((len(seeds),), torch.inf)
    with closing(Trainer([algo] * len(seeds), seeds, resolve(Chain()), make_call(True))) as trainer:
        for updates in range(0, MOST_UPDATES + 1, 10):
            while trainer.steps < algo.learning_starts + updates:
                trainer.advance(algo.learning_starts + updates)
            values = torch.func.vmap(lambda q: q(torch.eye(STATES)))(trainer.state.critic.params)
            first[((values - exact).abs().amax((1, 2)) < TOLERANCE) & first.isinf()] = updates
            if first.isfinite().all():
                break
    return first.clamp(max=MOST_UPDATES).tolist()


def chain(first_seed: int, workers: int | None) -> Result:
    variants = {
        "plain": {},
        "n_step=3": {"n_step": 3},
        "prioritized": {"prioritized": True},
        "both": {"n_step": 3, "prioritized": True},
    }
    seeds = range(first_seed, first_seed + 96)  # the differences are too small for 16
    figures = {
        name: updates_to_exact_values(fnrl.DQN(**CHAIN_DQN, **own), seeds)
        for name, own in variants.items()
    }
    return {"settings": CHAIN_DQN, "figures": figures}


# Each row, and whether its IQMs by variant are as they should be.
ROWS: dict[str, tuple[Callable[[int, int | None], Result], Callable[[Any], bool]]] = {
    "bits": (bits, lambda iqm: iqm["hindsight"] >= 0.9 and iqm["plain"] < 0.3),
    "maze": (maze, lambda iqm: iqm["hindsight"] >= 0.9),
    "chain": (chain, lambda iqm: max(iqm["n_step=3"], iqm["prioritized"]) < iqm["plain"]),
}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--first-seed", type=int, default=0, help="the rows were tuned from 100")
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.rows if name not in ROWS]:
        parser.error(f"no such row: {unknown[0]}")
    lines, missed = [], False
    for name in arguments.rows or ROWS:
        (train, holds), path = ROWS[name], ROOT / "bench" / "results" / f"replay_{name}.json"
        if arguments.rows:
            result = train(arguments.first_seed, arguments.workers)
            path.write_text(json.dumps({"first_seed": arguments.first_seed} | result) + "\n")
        figures = json.loads(path.read_text())["figures"]
        iqm = {variant: trim_mean(values, 0.25) for variant, values in figures.items()}
        missed |= not holds(iqm)
        for variant, values in figures.items():
            spread, verdict = (
                f"{min(values):g} to {max(values):g}",
                ["MISSED", "reached"][int(holds(iqm))],
            )
            lines.append((f"`{name}`", variant, f"{iqm[variant]:.4g}", spread, verdict))
    print(table(("Row", "Variant", "IQM", "Seeds' range", ""), lines))
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
