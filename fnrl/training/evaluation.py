"""Greedy episodes for every member of a shard, apart from its training streams."""

import warnings
from contextlib import closing
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fnrl.algorithms.base import Algorithm
from fnrl.core import random
from fnrl.core.call import Call
from fnrl.core.tree import tree_map
from fnrl.engine.eager import vmapped
from fnrl.envs.bridge import GymBatch
from fnrl.envs.source import EnvSource
from fnrl.envs.tensor import EnvState, TensorBatch

MAX_EPISODE_STEPS = 20_000  # where an episode is cut if the environment has no time limit
STEPS_BETWEEN_CHECKS = 100

Play = tuple[EnvState, Tensor, Tensor]  # the environments, the returns, and who is still playing


class Evaluator:
    """Plays `episodes` episodes for each member. Keep it, to reuse its compiled phases."""

    def __init__(self, algo: Algorithm, source: EnvSource, episodes: int, call: Call) -> None:
        """For a multi-task algorithm, `algo` is its `for_task` and `source` is that task's."""
        self.algo, self.source, self.episodes, self.call = algo, source, episodes, call
        self.envs = source.tensor and TensorBatch(source.tensor, episodes)

    def __call__(self, state: Any, seeds: list[int], purpose: str) -> np.ndarray:
        """Returns `[members, episodes]`. Each seed and `purpose` has start states of its own."""
        keys = random.fold_in(random.fold_in(random.keys(seeds), "evaluation"), purpose)
        if self.envs:
            return self._play_tensor(self.envs, state, keys.to(state.experience.steps.device))
        width = self.source.vector_size or min(self.episodes, 10)
        rounds = [
            self._play_gym(state, random.fold_in(keys, first), width)
            for first in range(0, self.episodes, width)
        ]
        return np.concatenate(rounds, 1)[:, : self.episodes]

    def evaluation_step(self, play: Play, state: Any) -> tuple[Play, tuple[()]]:
        assert self.envs
        env_state, total, playing = play
        env_state, outcome = self.envs.step(env_state, self.algo.greedy(state, env_state.obs))
        total = total + torch.where(playing, outcome.reward, 0.0)
        return (env_state, total, playing & ~(outcome.terminated | outcome.truncated)), ()

    def _play_tensor(self, envs: TensorBatch, state: Any, keys: Tensor) -> np.ndarray:
        total = torch.zeros(len(keys), self.episodes, device=keys.device)
        play = vmapped(envs.start, keys), total, torch.ones_like(total, dtype=torch.bool)
        while self.call.any(play[2]):
            play, _ = self.call.scan(self.evaluation_step, play, STEPS_BETWEEN_CHECKS, state)
        return play[1].double().cpu().numpy()

    def _play_gym(self, state: Any, keys: Tensor, width: int) -> np.ndarray:
        assert self.source.make is not None
        total, playing = np.zeros((len(keys), width)), np.ones((len(keys), width), dtype=bool)
        limit = self.source.max_steps or MAX_EPISODE_STEPS
        with closing(GymBatch(self.source.make, keys, width)) as envs:
            for _ in range(limit):
                obs = torch.tensor(envs.obs, device=state.experience.steps.device)
                action = self.call(self.algo.greedy, state, obs)
                active = np.asarray(playing.any(1))
                outcome = envs.step(tree_map(lambda x: x.cpu().numpy(), action), active)
                total += np.where(playing, outcome.reward, 0.0)
                playing &= ~(outcome.terminated | outcome.truncated)
                if not playing.any():
                    return total
        warnings.warn(
            f"evaluation cut episodes of {self.source.name} at {limit:,} steps; "
            "wrap it in gymnasium.wrappers.TimeLimit to choose the limit",
            stacklevel=2,
        )
        return total
