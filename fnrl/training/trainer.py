"""What every loop shares: a shard's state, environments, health and log."""

import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from fnrl.algorithms.base import Algorithm
from fnrl.algorithms.table import ALGORITHMS
from fnrl.core import random
from fnrl.core.call import Call, Masked
from fnrl.core.errors import FnrlError
from fnrl.core.tree import from_named, leaves, named_leaves, stack, take, tree_map, under
from fnrl.data.replay import Replay
from fnrl.engine.eager import vmapped
from fnrl.envs.source import EnvSource, Tasks, resolve
from fnrl.nets.module import learned_weights
from fnrl.nets.net import named_nets
from fnrl.training.collectors import make_collector
from fnrl.training.logbook import Log, Logbook

A = TypeVar("A", bound=Algorithm)
Sources = EnvSource | dict[str, EnvSource]  # a dict holds the tasks of a multi-task algorithm

REVIEW_STEPS = 500  # about how often metrics are averaged and members are checked
DIVERGED_WEIGHT = 1e4  # Adam moves a weight by about `lr` a step, so healthy ones stay far below
NEVER = torch.iinfo(torch.int64).max


def resolve_sources(env: Any, env_kwargs: Mapping[str, Any] | None = None) -> Sources:
    """What a user passes as one environment, or as `Tasks`, checked and described."""
    if isinstance(env, Tasks):
        return {task: resolve(one, env_kwargs) for task, one in sorted(env.envs.items())}
    return resolve(env, env_kwargs)


def by_task(env: Sources) -> dict[str | None, EnvSource]:
    return {**env} if isinstance(env, dict) else {None: env}  # type: ignore[dict-item]


def first_state(algo: Algorithm, seed: int, env: Sources) -> Any:
    """One member's state before training. It refuses a pairing that cannot train."""
    if isinstance(env, dict) != algo.multi_task:
        needs = "fnrl.Tasks({...})" if algo.multi_task else "one environment, not fnrl.Tasks"
        raise FnrlError(f"{type(algo).__name__} needs {needs}")
    for source in by_task(env).values():
        if source.vector_size not in (None, algo.num_envs):
            raise FnrlError(
                f"the factory gives {source.vector_size} environments but num_envs is "
                f"{algo.num_envs}; make them equal"
            )
    return _initial(algo, env, random.key(seed))


def first_states(
    members: Sequence[Algorithm], seeds: Sequence[int], env: Sources, batched: bool
) -> Any:
    """The members' states, stacked.

    If `batched`, the seeds of each built-in algorithm with built-in networks take one `vmap` call.
    Users' code may need a key's value, as a module's constructor does.
    """
    parts = []
    for _, group in groupby(zip(members, seeds, strict=True), key=lambda pair: id(pair[0])):
        (algo, *_), own = zip(*group, strict=True)
        built_in = type(algo) in ALGORITHMS.values()
        if batched and built_in and not (algo.actor_network or algo.critic_network):
            parts.append(vmapped(partial(_initial, algo, env), random.keys(own)))
        else:
            parts.append(stack([first_state(algo, seed, env) for seed in own]))
    return tree_map(lambda *columns: torch.cat(columns), *parts)


def _initial(algo: Algorithm, env: Sources, key: Tensor) -> Any:
    observation_space: Any = tree_map(lambda source: source.observation_space, env)
    action_space: Any = tree_map(lambda source: source.action_space, env)
    return algo.init(random.fold_in(key, "init"), observation_space, action_space)


class Buffer(NamedTuple):
    """A member's replay buffer: an example row, and how many it keeps.

    It gains at most a row for each step, unless it `turns_over` whatever the steps are.
    """

    row: Any
    capacity: int
    turns_over: bool = False


class Trainer(ABC, Generic[A]):
    """Trains members whose static settings are equal, one iteration at a time.

    Attributes:
        state: the members' states, stacked. Iterations overwrite its tensors.
        buffers: replay by name. It is not part of `snapshot`, so that only new rows get written.
        diverged_at: `[members]` on the CPU, the step at which each was frozen, or `NEVER`.
    """

    def __init__(
        self,
        members: Sequence[A],
        seeds: Sequence[int],
        env: Sources,
        call: Call,
        device: torch.device,
        most_steps: int | None = None,
    ) -> None:
        """With `most_steps`, replay is no larger than that many steps can fill."""
        self.algo, self.env, self.device = members[0], env, device
        # Only a CPU promises a member the same bits in any shard, and batching could change them.
        states = first_states(members, seeds, env, batched=device.type != "cpu")
        self.state = tree_map(lambda x: x.to(device), states)
        keys = random.keys(seeds).to(device)
        self.iterations, self._has_begun = 0, False
        self.collect_seconds = 0.0  # for profiles
        self.diverged_at = torch.full((len(members),), NEVER)
        self.alive = torch.ones(len(members), dtype=torch.bool, device=device)
        self.call = Masked(call, self.alive)
        self.sampling = random.fold_in(keys, "sample")
        self.logbook = Logbook(self.algo.num_envs)
        self.collectors = {
            task: make_collector(
                self.algo.for_task(task),
                self.state,
                keys if task is None else random.fold_in(keys, task),
                call,
                source,
            )
            for task, source in by_task(env).items()
        }
        layout = self.buffer_layout(self.algo, take(states, 0), env)
        self.buffers = {
            name: Replay(buffer.row, len(members), self.rows(self.algo, buffer, most_steps), device)
            for name, buffer in layout.items()
        }

    @staticmethod
    @abstractmethod
    def rollout_steps(algo: A) -> int:
        """The steps that each environment takes in one iteration."""

    @abstractmethod
    def learn(self, rollout: Any) -> None:
        """Move `state` by one iteration's rollout, or by a dict of the tasks' rollouts."""

    @classmethod
    def buffer_layout(cls, algo: A, state: Any, env: Sources) -> dict[str, Buffer]:
        """The buffers of a member with this `state`."""
        return {}

    @classmethod
    def rows(cls, algo: A, buffer: Buffer, steps: int | None) -> int:
        """How many rows `buffer` holds, at most, after `steps` rounded up to whole iterations."""
        if steps is None or buffer.turns_over:
            return buffer.capacity
        return min(buffer.capacity, steps + -steps % (cls.rollout_steps(algo) * algo.num_envs))

    @property
    def steps(self) -> int:
        """Environment steps so far, for each member (and each task)."""
        return self.iterations * self.rollout_steps(self.algo) * self.algo.num_envs

    def iterate(self) -> None:
        """Collect one rollout and learn from it."""
        start = self.steps
        if not self._has_begun:
            self._has_begun = True
            self.call(is_healthy, self.state)  # so that nothing compiles after the first update
        self.collect_and_learn()
        if crosses(start, self.steps, REVIEW_STEPS):
            self.logbook.close_window(self.steps)
            self.freeze_diverged()

    def collect_and_learn(self) -> None:
        rollouts, began, length = {}, time.perf_counter(), self.rollout_steps(self.algo)
        for task, collector in self.collectors.items():
            rollouts[task], finished = collector.collect(self.state, length, self.alive)
            self.logbook.add_episodes(task, self.steps, finished)
        self.collect_seconds += time.perf_counter() - began
        self.iterations += 1
        self.learn(rollouts.get(None, rollouts))

    def observe(self, rollout: Any) -> None:
        self.state, metrics = self.call.step(self.algo.observe, self.state, rollout)
        self.logbook.add_metrics(metrics)

    def update(self, batch: Any, noise: Any, call: Call | None = None) -> None:
        self.state, metrics = self.algo.run_update(call or self.call, self.state, batch, noise)
        self.logbook.add_metrics(metrics)

    def freeze_diverged(self) -> None:
        """Stop training the members whose state is no longer finite, or whose weights blew up."""
        self.alive &= self.call(is_healthy, self.state)
        self.diverged_at[~self.alive.cpu() & (self.diverged_at == NEVER)] = self.steps

    def drain(self) -> Log:
        """The episodes and metrics since the last call. Call it often enough to bound memory."""
        return self.logbook.drain(self.diverged_at)

    def snapshot(self) -> dict[str, Tensor]:
        """With `buffers`, all that later iterations depend on. Write it before the next one."""
        parts = {
            "iterations": torch.tensor(self.iterations),
            "logbook": self.logbook.snapshot(),
            "collectors": [collector.snapshot() for collector in self.collectors.values()],
        }
        return named_leaves(parts | {name: getattr(self, name) for name in self.kept()})

    def restore(self, stored: Mapping[str, Tensor]) -> None:
        self.iterations = int(stored["iterations"])
        self.logbook.restore(under("logbook", stored))
        for index, collector in enumerate(self.collectors.values()):
            collector.restore(under(f"collectors.{index}", stored))
        template = {name: getattr(self, name) for name in self.kept()}
        for name, value in from_named(template, stored).items():
            setattr(self, name, value)
        self.alive.copy_(self.diverged_at == NEVER)

    def kept(self) -> tuple[str, ...]:
        """The attributes, each a tree of tensors, that a snapshot holds."""
        return "state", "sampling", "diverged_at"

    def close(self) -> None:
        for collector in self.collectors.values():
            collector.close()


def crosses(start: int, end: int, period: int) -> bool:
    """Whether a multiple of `period` lies after `start`, up to and including `end`."""
    return end // period > start // period


def next_key(stream: Tensor) -> tuple[Tensor, Tensor]:
    """The stream's next position, and a key to use now."""
    return stream + 1, random.fold_in(stream, 0)


def is_healthy(state: Any) -> Tensor:
    finite = [leaf.isfinite().all() for leaf in leaves(state) if leaf.is_floating_point()]
    weights = leaves([learned_weights(net) for net in named_nets(state).values()])
    small = [(weight.abs() < DIVERGED_WEIGHT).all() for weight in weights]
    return torch.stack(finite + small).all()
