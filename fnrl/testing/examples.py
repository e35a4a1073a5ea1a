"""Inputs for an algorithm's update, made by letting it act in an environment of pure noise."""

from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from gymnasium import Space, spaces
from torch import Tensor

from fnrl.algorithms.base import Algorithm, OffPolicy, OnPolicy
from fnrl.algorithms.multistage import MultiStage, StageBatch
from fnrl.core import random
from fnrl.core.errors import FnrlError
from fnrl.core.tree import stack, take, tree_map
from fnrl.engine.eager import Eager, vmapped
from fnrl.envs.source import resolve
from fnrl.envs.tensor.env import TensorEnv
from fnrl.training.collectors import open_collector
from fnrl.training.loop_state import LoopState
from fnrl.training.sources import Sources, by_task, first_state

FEATURES, STAGES = 3, 2
REPLAY_STEPS = 16


class Inputs(NamedTuple):
    """The arguments of `update`."""

    state: Any
    batch: Any
    noise: Any


@dataclass(frozen=True, eq=False)
class NoiseEnv(TensorEnv):
    """Random observations and rewards. Episodes often terminate, and are often truncated."""

    action_space: Space
    max_steps = 3
    observation_space = spaces.Dict(
        stage=spaces.Discrete(STAGES), state=spaces.Box(-1, 1, (FEATURES,))
    )

    def reset(self, key: Tensor) -> dict[str, Tensor]:
        return {"stage": torch.zeros_like(key), "state": random.uniform(key, (FEATURES,), -1, 1)}

    def observe(self, state: Any) -> Any:
        return state

    def step(self, state: Any, action: Any, key: Tensor) -> tuple[Any, Tensor, Tensor]:
        reward, ends, moves_on = random.uniform(random.fold_in(key, "outcome"), (3,)).unbind()
        stage = (state["stage"] + (moves_on < 0.5)).clamp(max=STAGES - 1)
        return self.reset(key) | {"stage": stage}, reward, ends < 0.3


def suitable_envs(algo: Algorithm) -> list[Sources]:
    """Noise environments with continuous and with discrete actions, less any that are refused."""
    envs = [resolve(NoiseEnv(space)) for space in (spaces.Box(-1, 1, (2,)), spaces.Discrete(3))]
    if algo.multi_task:
        return [{"continuous": envs[0], "discrete": envs[1]}]
    suitable: list[Sources] = []
    for env in envs:
        try:
            first_state(algo, 0, env)
            suitable.append(env)
        except FnrlError:
            if env is envs[-1] and not suitable:
                raise
    return suitable


def example_inputs(algo: Algorithm, env: Sources, members: int) -> list[Inputs]:
    """Inputs for each of `members` seeds, after `observe` has seen the rollout behind them."""
    steps = algo.rollout_steps if isinstance(algo, OnPolicy) else REPLAY_STEPS
    state = stack([first_state(algo, seed, env) for seed in range(members)])
    keys = random.bits(random.key(0), (members,))
    rollouts = {}
    for task, source in by_task(env).items():
        with closing(open_collector(algo.for_task(task), source, keys, 0, steps, 1)) as collector:
            collecting = (vmapped(collector.actor.start, state, keys),)
            alive = torch.ones_like(keys, dtype=torch.bool)
            loop = collector.prepare(Eager(), LoopState(state, collecting, keys, alive, keys, {}))
            _, rollouts[task], _ = collector.collect(Eager(), loop)
    rollout = rollouts.get(None, rollouts)
    state, _ = vmapped(algo.observe, state, rollout)
    batch = vmapped(partial(_as_batch, algo), state, rollout)
    inputs = Inputs(state, batch, vmapped(algo.update_noise, state, keys))
    return [take(inputs, member) for member in range(members)]


def _as_batch(algo: Algorithm, state: Any, rollout: Any) -> Any:
    if not isinstance(algo, OffPolicy):
        return rollout
    rows = tree_map(lambda x: x.flatten(0, 1), rollout)
    index = torch.arange(algo.batch_size) % len(rows.reward)
    if not isinstance(algo, MultiStage):
        return take(rows, index)
    began = (state.stages.is_in(stage, rows.obs) for stage in range(len(state.units)))
    return tuple(
        StageBatch(take(rows, (~own).argsort(stable=True)[index % own.sum().clamp(1)]), own.any())
        for own in began
    )
