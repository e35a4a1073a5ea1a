"""Rollouts for every member of a shard, from tensor environments or from Gymnasium."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fnrl.algorithms.base import Algorithm
from fnrl.core import random
from fnrl.core.call import Call
from fnrl.core.tree import flatten, from_named, named_leaves, select, tree_map, under
from fnrl.data.transition import Transition
from fnrl.engine.compiled import repeated
from fnrl.engine.eager import vmapped
from fnrl.envs.bridge import GymBatch
from fnrl.envs.source import EnvSource
from fnrl.envs.tensor import EnvState, TensorBatch


class Acting(NamedTuple):
    """One member's exploration: the algorithm's carry, and the place in its noise stream."""

    carry: Any
    key: Tensor
    step: Tensor


class Tally(NamedTuple):
    """The return and length of episodes, `[..., E]`. As an output, length 0 means unfinished."""

    total: Tensor
    length: Tensor


def count_step(tally: Tally, step: tuple[Tensor, Tensor, Tensor]) -> tuple[Tally, Tally]:
    """Add one step's reward and flags. Gives the running tally, and that of finished episodes."""
    reward, terminated, truncated = step
    tally = Tally(tally.total + reward, tally.length + 1)
    done, zero = terminated | truncated, tree_map(torch.zeros_like, tally)
    return select(done, zero, tally), select(done, tally, zero)


class Collector(ABC):
    """What both kinds share. `keys` `[members]` are the roots of this task's random streams."""

    def __init__(self, algo: Algorithm, state: Any, keys: Tensor, call: Call) -> None:
        self.algo, self.call = algo, call
        self.acting, self.tally = vmapped(self._start, state, keys)

    @abstractmethod
    def collect(self, state: Any, steps: int, alive: Tensor) -> tuple[Transition, Tally]:
        """The next `steps` steps, and the episodes that they finish: `[members, steps, E, ...]`."""

    def snapshot(self) -> dict[str, Tensor]:
        """All that later rollouts depend on."""
        return named_leaves({"acting": self.acting, "tally": self.tally})

    def restore(self, stored: Mapping[str, Tensor]) -> None:
        self.acting = from_named(self.acting, under("acting", stored))
        self.tally = from_named(self.tally, under("tally", stored))

    def close(self) -> None:  # noqa: B027
        """Release the environments."""

    def _start(self, state: Any, key: Tensor) -> tuple[Acting, Tally]:
        carry = tree_map(torch.clone, self.algo.new_carry(state))
        acting = Acting(carry, random.fold_in(key, "act"), torch.zeros_like(key))
        total = key.new_zeros(self.algo.num_envs, dtype=torch.get_default_dtype())
        return acting, Tally(total, key.new_zeros(self.algo.num_envs))

    def decide(self, acting: Acting, state: Any, obs: Tensor, fresh: Tensor) -> tuple[Acting, Any]:
        """One step's action and extras. `fresh` `[E]` marks episodes that start here."""
        carry = select(fresh, self.algo.new_carry(state), acting.carry)
        key = random.fold_in(acting.key, self.algo.noise_index(acting.step))
        action, carry, extras = self.algo.act(state, carry, obs, self.algo.act_noise(state, key))
        return Acting(carry, acting.key, acting.step + 1), (action, extras)


class TensorCollector(Collector):
    """Acting and the environment's step are one phase, scanned over the rollout."""

    def __init__(
        self, algo: Algorithm, state: Any, keys: Tensor, call: Call, envs: TensorBatch
    ) -> None:
        super().__init__(algo, state, keys, call)
        self.envs = envs
        self.env_state = vmapped(envs.start, random.fold_in(keys, "environment"))

    def collect(self, state: Any, steps: int, alive: Tensor) -> tuple[Transition, Tally]:
        carry = self.acting, self.env_state, self.tally
        (self.acting, self.env_state, self.tally), out = self.call.scan(
            self.rollout_step, carry, steps, state
        )
        return out

    def rollout_step(
        self, carry: tuple[Acting, EnvState, Tally], state: Any
    ) -> tuple[tuple[Acting, EnvState, Tally], tuple[Transition, Tally]]:
        acting, before, tally = carry
        acting, (action, extras) = self.decide(acting, state, before.obs, tally.length == 0)
        after, (next_obs, reward, terminated, truncated) = self.envs.step(before, action)
        tally, finished = count_step(tally, (reward, terminated, truncated))
        transition = Transition(before.obs, action, reward, next_obs, terminated, truncated, extras)
        return (acting, after, tally), (transition, finished)

    def snapshot(self) -> dict[str, Tensor]:
        return super().snapshot() | named_leaves({"env": self.env_state})

    def restore(self, stored: Mapping[str, Tensor]) -> None:
        super().restore(stored)
        self.env_state = from_named(self.env_state, under("env", stored))


class GymCollector(Collector):
    """One batched acting call for each step, between steps of the real environments."""

    def __init__(
        self, algo: Algorithm, state: Any, keys: Tensor, call: Call, source: EnvSource
    ) -> None:
        super().__init__(algo, state, keys, call)
        assert source.make is not None
        self.device = keys.device
        self.envs = GymBatch(source.make, random.fold_in(keys, "environment").cpu(), algo.num_envs)

    def collect(self, state: Any, steps: int, alive: Tensor) -> tuple[Transition, Tally]:
        active = None if alive.all() else alive.cpu().numpy()
        obs, fresh = self.envs.obs.copy(), (self.tally.length == 0).cpu().numpy()
        seen = self._tensor(obs), self._tensor(fresh)  # on a CPU, these share the arrays' memory
        decisions = repeated(self.call, self.decide, self.acting, state, *seen)
        on_gpu, known = self.device.type != "cpu", None
        rows: list[Any] = []
        for _ in range(steps):
            self.acting, decision = next(decisions)
            if decision is not known:
                known, (outputs, form) = decision, flatten(decision)
                arrays: list[Any] = [output.numpy(force=True) for output in outputs]
                viewed: Any = form.unflatten(arrays)
            before, outcome = self.envs.obs, self.envs.step(viewed[0], active)
            rows.append((before, *outcome, *[array.copy() for array in arrays]))
            obs[...] = self.envs.obs
            np.logical_or(outcome.terminated, outcome.truncated, out=fresh)
            if on_gpu:
                seen[0].copy_(torch.from_numpy(obs))
                seen[1].copy_(torch.from_numpy(fresh))
        columns = (self._tensor(np.stack(column, 1)) for column in zip(*rows, strict=True))
        observed, next_obs, reward, terminated, truncated, *rest = columns
        decided: Any = form.unflatten(rest)
        action, extras = decided
        rollout = Transition(observed, action, reward, next_obs, terminated, truncated, extras)
        self.tally, finished = self.call.scan(
            count_step, self.tally, (rollout.reward, rollout.terminated, rollout.truncated)
        )
        return rollout, finished

    def snapshot(self) -> dict[str, Tensor]:
        return super().snapshot() | named_leaves({"env": self.envs.snapshot()})

    def restore(self, stored: Mapping[str, Tensor]) -> None:
        super().restore(stored)
        restarted = self._tensor(self.envs.restore(under("env", stored)))
        self.tally = select(restarted, tree_map(torch.zeros_like, self.tally), self.tally)

    def close(self) -> None:
        self.envs.close()

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.device)


def make_collector(
    algo: Algorithm, state: Any, keys: Tensor, call: Call, source: EnvSource
) -> Collector:
    if source.tensor is None:
        return GymCollector(algo, state, keys, call, source)
    return TensorCollector(algo, state, keys, call, TensorBatch(source.tensor, algo.num_envs))
