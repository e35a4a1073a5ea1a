"""The replay loop: store each rollout, then update from sampled rows."""

from typing import Any, TypeVar

import torch
from torch import Tensor

from fnrl.algorithms.base import Algorithm, OffPolicy
from fnrl.core import random
from fnrl.core.call import Call
from fnrl.core.spaces import observation_size
from fnrl.core.tree import take, tree_map
from fnrl.data.replay import Ring
from fnrl.data.transition import Transition
from fnrl.envs.source import EnvSource
from fnrl.training.trainer import Buffer, Sources, Trainer, next_key

A = TypeVar("A", bound=OffPolicy)


def example_row(algo: Algorithm, state: Any, env: EnvSource) -> Transition:
    """One transition with the shapes and dtypes that this member stores."""
    obs = torch.zeros(algo.num_envs, observation_size(env.observation_space))
    noise = algo.act_noise(state, random.key(0))
    action, _, extras = algo.act(state, algo.new_carry(state), obs, noise)
    reward, flag = torch.zeros(algo.num_envs), torch.zeros(algo.num_envs, dtype=torch.bool)
    return take(Transition(obs, action, reward, obs, flag, flag, extras), 0)


def as_rows(rollout: Transition) -> Transition:
    """`[members, T, E, ...]` as `[members, T * E, ...]`."""
    return tree_map(lambda x: x.flatten(1, 2), rollout)


def updates_per_round(algo: OffPolicy) -> int:
    return algo.train_freq * algo.num_envs if algo.gradient_steps < 0 else algo.gradient_steps


class ReplayTrainer(Trainer[A]):
    @staticmethod
    def rollout_steps(algo: A) -> int:
        return algo.train_freq

    @classmethod
    def buffer_layout(cls, algo: A, state: Any, env: Sources) -> dict[str, Buffer]:
        assert isinstance(env, EnvSource)
        return {"replay": Buffer(example_row(algo, state, env), algo.buffer_size)}

    def learn(self, rollout: Transition) -> None:
        self.store(as_rows(rollout))
        self.observe(rollout)
        if self.steps > self.algo.learning_starts:
            self.practise(updates_per_round(self.algo))

    def practise(self, updates: int) -> None:
        for _ in range(updates):
            self.update_from_replay(self.call)

    def store(self, rows: Transition) -> None:
        self.buffers["replay"].add(rows)

    def update_from_replay(self, call: Call) -> None:
        rings = (buffer.rings for buffer in self.buffers.values())
        self.sampling, (batch, noise) = call.step(self.sample, self.sampling, self.state, *rings)
        self.update(batch, noise, call)

    def sample(self, stream: Tensor, state: Any, *rings: Ring) -> tuple[Tensor, tuple[Any, Any]]:
        stream, key = next_key(stream)
        batch = self.draw_batch(random.fold_in(key, "rows"), *rings)
        return stream, (batch, self.algo.update_noise(state, key))

    def draw_batch(self, key: Tensor, *rings: Ring) -> Any:
        """One member's batch. There is a ring for each buffer."""
        return rings[0].sample(key, self.algo.batch_size)
