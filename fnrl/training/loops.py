"""The loops, by the name that an algorithm gives in `loop`."""

from collections.abc import Sequence
from typing import Any

import torch

from fnrl.algorithms.base import Algorithm
from fnrl.core.call import Call
from fnrl.training.episodic import EpisodicTrainer
from fnrl.training.fused import FusedReplayTrainer
from fnrl.training.model_based import ModelBasedTrainer
from fnrl.training.on_policy import OnPolicyTrainer
from fnrl.training.replay import ReplayTrainer
from fnrl.training.staged import StagedTrainer
from fnrl.training.trainer import Sources, Trainer

LOOPS: dict[str, type[Trainer[Any]]] = {
    "on_policy": OnPolicyTrainer,
    "replay": ReplayTrainer,
    "episodic": EpisodicTrainer,
    "staged": StagedTrainer,
    "model_based": ModelBasedTrainer,
}


def make_trainer(
    members: Sequence[Algorithm],
    seeds: Sequence[int],
    env: Sources,
    call: Call,
    device: torch.device | str = "cpu",
    steps: int | None = None,
) -> Trainer[Any]:
    """The loop for one shard. `members[i]` holds the swept settings that go with `seeds[i]`.

    On a GPU, replay has room for `steps` at most. On a CPU it takes memory only as it fills, and
    keeps one size so that other `steps` need no compilation.
    """
    place = torch.device(device)
    fused = FusedReplayTrainer.suits(members[0], env, call, place)
    loop: type[Trainer[Any]] = FusedReplayTrainer if fused else LOOPS[members[0].loop]
    return loop(members, seeds, env, call, place, None if place.type == "cpu" else steps)


def iteration_steps(algo: Algorithm) -> int:
    """The environment steps that one iteration adds for each member."""
    return LOOPS[algo.loop].rollout_steps(algo) * algo.num_envs
