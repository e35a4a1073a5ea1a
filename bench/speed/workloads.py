"""The speed workloads, as plain data under fnrl's setting names.

All are float32, with separate actor and critic networks, and count member-steps a second:
environment steps summed over members, with collection and updates both timed. `train_freq` counts
vector steps; `learning_starts` counts environment steps, and `target_interval` counts updates.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Workload:
    """One job. With `update_only`, `env` just gives the shapes and a step is one update."""

    algorithm: str
    env: str
    members: int
    steps: int
    settings: Mapping[str, Any]
    peers: tuple[str, ...]
    update_only: bool = False


_ON_POLICY = {"hidden": (64, 64), "activation": "tanh"}
_OFF_POLICY = {
    "hidden": (64, 64),
    "activation": "relu",
    "num_envs": 1,
    "batch_size": 256,
    "train_freq": 1,
    "gradient_steps": 1,
    "learning_starts": 256,
    "buffer_size": 5_000,
}

WORKLOADS = {
    "ppo-cartpole": Workload(
        "ppo",
        "CartPole-v1",
        members=64,
        steps=100_000,
        settings=_ON_POLICY | {"num_envs": 4, "rollout_steps": 128, "epochs": 4, "batch_size": 128},
        peers=("rejax", "rejax-default", "sb3"),
    ),
    "sac-pendulum": Workload(
        "sac",
        "Pendulum-v1",
        members=32,
        steps=5_000,
        settings=_OFF_POLICY,
        peers=("rejax", "rejax-default", "sb3"),
    ),
    "sac-small": Workload(
        "sac",
        "Pendulum-v1",
        members=32,  # 16 on each of two cores
        steps=10_000,
        settings=_OFF_POLICY | {"batch_size": 100, "learning_starts": 100, "buffer_size": 10_000},
        peers=(),
    ),
    "td3-pendulum": Workload(
        "td3",
        "Pendulum-v1",
        members=32,
        steps=5_000,
        settings=_OFF_POLICY | {"policy_delay": 2},
        peers=("rejax", "rejax-default", "sb3"),
    ),
    "dqn-cartpole": Workload(
        "dqn",
        "CartPole-v1",
        members=64,
        steps=50_000,
        settings=_OFF_POLICY
        | {"num_envs": 4, "batch_size": 64, "buffer_size": 50_000, "target_interval": 250},
        peers=("rejax", "rejax-default", "sb3"),
    ),
    "trpo-cartpole": Workload(
        "trpo",
        "CartPole-v1",
        members=32,
        steps=100_000,
        settings=_ON_POLICY
        | {"num_envs": 4, "rollout_steps": 256, "cg_iters": 10, "critic_iters": 10},
        peers=("sb3",),
    ),
    "sac-wide": Workload(
        "sac",
        "HalfCheetah-v5",  # 17 observations, 6 actions
        members=8,
        steps=1_000,
        settings=_OFF_POLICY | {"hidden": (256, 256)},
        peers=("sb3",),
        update_only=True,
    ),
    "ppo-halfcheetah": Workload(
        "ppo",
        "HalfCheetah-v5",
        members=8,
        steps=20_480,
        settings=_ON_POLICY
        | {"num_envs": 1, "rollout_steps": 2048, "epochs": 10, "batch_size": 64},
        peers=("sb3", "bare-env"),
    ),
}
