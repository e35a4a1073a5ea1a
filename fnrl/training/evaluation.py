"""Greedy episodes for every member of a shard, apart from its training streams."""

import warnings
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fnrl.algorithms.base import Algorithm, memory_for
from fnrl.core import random
from fnrl.core.call import Call
from fnrl.engine.eager import vmapped
from fnrl.envs.source import EnvSource
from fnrl.envs.tensor.env import EnvState, TensorBatch
from fnrl.training.sources import seen_by

MAX_EPISODE_STEPS = 20_000  # where an episode is cut if the environment has no time limit
STEPS_BETWEEN_CHECKS = 100

Play = tuple[EnvState, Any, Tensor, Tensor]  # environments, memory, returns, who is still playing


@dataclass(frozen=True)
class _Player:
    algo: Algorithm
    envs: TensorBatch

    def evaluation_step(self, play: Play, state: Any) -> tuple[Play, tuple[()]]:
        env_state, memory, total, playing = play
        action, memory = self.algo.greedy_with_memory(state, memory, env_state.obs)
        env_state, outcome = self.envs.step(env_state, action)
        total = total + torch.where(playing, outcome.reward, 0.0)
        return (env_state, memory, total, playing & ~(outcome.terminated | outcome.truncated)), ()


class Evaluator:
    """Plays `episodes` episodes for each member. Keep it, to reuse its compiled phases."""

    def __init__(
        self, algo: Algorithm, source: EnvSource, episodes: int, call: Call, processes: int = 1
    ) -> None:
        """For a multi-task algorithm, `algo` is its `for_task` and `source` is that task's."""
        source = seen_by(algo, source)
        self.algo, self.source, self.episodes, self.call = algo, source, episodes, call
        self._player = source.tensor and _Player(algo, source.tensor_batch(episodes))
        self._processes = processes

    def __call__(self, state: Any, seeds: list[int], purpose: str) -> np.ndarray:
        """Returns `[members, episodes]`. Each seed and `purpose` has start states of its own."""
        keys = random.fold_in(random.fold_in(random.keys(seeds), "evaluation"), purpose)
        keys = keys.to(state.experience.steps.device)
        if self._player:
            return self._play_tensor(self._player, state, keys)
        width = self.source.vector_size or min(self.episodes, 10)
        rounds = [
            self._play_stepped(state, random.fold_in(keys, first), width)
            for first in range(0, self.episodes, width)
        ]
        return np.concatenate(rounds, 1)[:, : self.episodes]

    def _play_tensor(self, player: _Player, state: Any, keys: Tensor) -> np.ndarray:
        total = torch.zeros(len(keys), self.episodes, device=keys.device)
        first = vmapped(player.envs.start, keys), self._first_memory(state, self.episodes)
        play = *first, total, torch.ones_like(total, dtype=torch.bool)
        while self.call.any(play[3]):
            play, _ = self.call.scan(player.evaluation_step, play, STEPS_BETWEEN_CHECKS, state)
        player.envs.check(play[0])
        return play[2].double().cpu().numpy()

    def _first_memory(self, state: Any, width: int) -> Any:
        return vmapped(lambda own: memory_for(self.algo, own, width), state)

    def _play_stepped(self, state: Any, keys: Tensor, width: int) -> np.ndarray:
        total, playing = np.zeros((len(keys), width)), np.ones((len(keys), width), dtype=bool)
        limit, memory = self.source.max_steps or MAX_EPISODE_STEPS, self._first_memory(state, width)
        with closing(self.source.open(keys, width, self._processes)) as envs:
            for _ in range(limit):
                action, memory = self.call(
                    self.algo.greedy_with_memory, state, memory, envs.observe()
                )
                outcome = envs.step(action, torch.from_numpy(np.asarray(playing.any(1))))
                reward, terminated, truncated = (x.numpy(force=True) for x in outcome[1:])
                total += np.where(playing, reward, 0.0)
                playing &= ~(terminated | truncated)
                if not playing.any():
                    return total
        warnings.warn(
            f"evaluation cut episodes of {self.source.name} at {limit:,} steps; "
            "wrap it in gymnasium.wrappers.TimeLimit to choose the limit",
            stacklevel=2,
        )
        return total
