"""How one member acts in `width` episodes of an evaluation: greedily, or as it does in training."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fnrl.algorithms.base import Algorithm, memory_for
from fnrl.core import random
from fnrl.core.tree import tree_map


@dataclass(frozen=True)
class Greedy:
    algo: Algorithm
    width: int

    def start(self, state: Any, key: Tensor) -> Any:
        return memory_for(self.algo, state, self.width)

    def choose(self, state: Any, memory: Any, obs: Tensor) -> tuple[Any, Any]:
        """For `obs` `[width, features]`: the actions, and the next memory."""
        return self.algo.greedy_with_memory(state, memory, obs)


@dataclass(frozen=True)
class Exploring:
    """`act` takes `num_envs` observations, so the episodes go to it in groups of that many."""

    algo: Algorithm
    width: int

    def start(self, state: Any, key: Tensor) -> Any:
        groups = math.ceil(self.width / self.algo.num_envs)
        carry = tree_map(lambda x: torch.stack([x] * groups), self.algo.new_carry(state))
        return carry, random.bits(random.fold_in(key, "act"), (groups,)), torch.zeros_like(key)

    def choose(self, state: Any, memory: Any, obs: Tensor) -> tuple[Any, Any]:
        (carry, keys, step), algo = memory, self.algo

        def act(carry: Any, key: Tensor, obs: Tensor) -> tuple[Any, Any]:
            noise = algo.act_noise(state, random.fold_in(key, algo.noise_index(step)))
            return algo.act(state, carry, obs, noise)[:2]

        rows = torch.arange(len(keys) * algo.num_envs, device=obs.device) % self.width
        action, carry = torch.func.vmap(act)(carry, keys, obs[rows].unflatten(0, (len(keys), -1)))
        return tree_map(lambda x: x.flatten(0, 1)[: self.width], action), (carry, keys, step + 1)


Chooser = Greedy | Exploring
