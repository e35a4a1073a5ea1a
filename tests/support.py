"""One small configuration of every algorithm, shared so that tests share compiled code."""

from dataclasses import replace
from functools import partial

import gymnasium as gym
import pytest
import torch
from torch import nn

from fnrl import random
from fnrl.algorithms.table import ALGORITHMS
from fnrl.data.replay import append
from fnrl.engine.calls import make_call
from fnrl.engine.eager import Eager
from fnrl.envs.source import Tasks
from fnrl.parts import CategoricalHead
from fnrl.training.sources import resolve_sources
from fnrl.training.trainer import make_trainer
from fnrl.training.untrained_policy import trial_policy_for
from tests.masked import Corridor, Panel

ON_POLICY = {"hidden": (8,), "num_envs": 2, "rollout_steps": 8}
OFF_POLICY = {
    "hidden": (8,),
    "num_envs": 2,
    "train_freq": 2,
    "batch_size": 8,
    "buffer_size": 24,
    "learning_starts": 8,
}
MODEL_BASED = OFF_POLICY | {
    "learning_starts": 20,
    "gradient_steps": 1,
    "real_share": 0.25,
    "model_interval": 16,
    "model_hidden": (8,),
    "model_nets": 3,
    "model_elites": 2,
    "model_batch_size": 8,
    "model_batches": 2,
    "model_epochs": 2,
    "model_rollouts": 8,
    "model_buffer_size": 24,
    "rollout_length": 2,
}
WEIGHTING = {
    "recent_rows": 8,
    "weighting_batch_size": 8,
    "discriminator_hidden": (8,),
    "discriminator_steps": 2,
    "dual_hidden": (8,),
    "dual_steps": 2,
}
NORMALIZED = {"normalize_obs": True, "normalize_reward": True, "lr_schedule": "linear"}
DISTRIBUTIONAL = NORMALIZED | {"critic_head": CategoricalHead(7, 5.0, clamp=True)}
DISTRIBUTIONAL |= {"adam_eps": 1e-4}  # before a batch norm, a shift's gradient is only rounding

# Within 48 steps each one has updated several times and wrapped its replay.
TINY = {
    "ppo": ({**ON_POLICY, **NORMALIZED, "batch_size": 8, "epochs": 1}, "CartPole-v1"),
    "sharedppo": (
        {**ON_POLICY, **NORMALIZED, "batch_size": 8, "epochs": 1}
        | {"first_width": 8, "head_widths": (4,)},
        Tasks({"pole": "CartPole-v1", "pendulum": "Pendulum-v1"}),
    ),
    "trpo": (
        {**ON_POLICY, **NORMALIZED, "cg_iters": 2, "max_backtracks": 2, "critic_iters": 2},
        "Pendulum-v1",
    ),
    "sac": ({**OFF_POLICY, **NORMALIZED}, "Pendulum-v1"),
    "ddpg": ({**OFF_POLICY, **NORMALIZED, "exploration": "ou"}, "Pendulum-v1"),
    "td3": ({**OFF_POLICY, **NORMALIZED, "exploration": "gsde"}, "Pendulum-v1"),
    "sacv": ({**OFF_POLICY, **NORMALIZED}, "Pendulum-v1"),
    "xqc": ({**OFF_POLICY, **DISTRIBUTIONAL, "gradient_steps": 1}, "Pendulum-v1"),
    "flashsac": ({**OFF_POLICY, **DISTRIBUTIONAL, "hidden": (4,)}, "Pendulum-v1"),
    "dqn": ({**OFF_POLICY, **NORMALIZED, "target_interval": 2}, "CartPole-v1"),
    "multistage": (
        {**OFF_POLICY, **NORMALIZED, "batch_size": 4, "buffer_size": 12},
        "fnrl/StagedPoint-v0",
    ),
    "mbpo": ({**MODEL_BASED, **NORMALIZED}, "Pendulum-v1"),
    "tom": ({**MODEL_BASED, **WEIGHTING, **NORMALIZED}, "Pendulum-v1"),
}


def moded_network(inputs, outputs):
    layers = nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Tanh()
    return nn.Sequential(nn.Linear(inputs, 8, bias=False), *layers, nn.Linear(8, outputs))


def reward_model(nets, batch, key, *, weight=0.5):
    noisy = nets.encoder(batch.obs) + 0.1 * random.normal(key, batch.obs.shape)
    decay = sum(weight.square().sum() for weight in nets.critic.weights.values())
    return weight * (nets.extra(noisy)[:, 0] - batch.reward).square().mean() + 1e-3 * decay


MODED = {"critic_network": moded_network, "weight_decay": 0.1}
EXTRA = {"extra_loss": reward_model, "extra_network": moded_network}

# Each algorithm's other ways through its code, as changes to its tiny form.
MODES = {
    "ppo-continuous": {"env": "Pendulum-v1", "state_dependent_std": True, "squash": True}
    | {"value_clip": 0.1, "target_kl": 1e-4},
    "ppo-philosophers": {"philosophers": 2, "swap_every": 1},
    "ppo-gymnasium": {"env": partial(gym.make, "CartPole-v1", max_episode_steps=5)},
    "trpo-lbfgs": {"env": "CartPole-v1", "critic_fit": "lbfgs", "lr_schedule": "constant"},
    "sac-raw": {"alpha_form": "raw", "max_grad_norm": 0.1},
    "td3-default": {"exploration": "gaussian", "train_freq": 1},
    "td3-scheduled": {"sde_schedule": torch.neg},
    "td3-episodic": {
        "env": "fnrl/StagedPoint-v0",
        "exploration": "ou",
        "train_freq_unit": "episode",
    },
    "dqn-double": {"double": True},
    "multistage-discrete": {"env": "fnrl/StagedCorridor-v0"},
    "mbpo-endings": {"env": "MountainCarContinuous-v0"},
    "ppo-parts": EXTRA | {"actor_network": moded_network, "adam_eps": 1e-5},
    "dqn-parts": MODED | EXTRA | {"optimizer": "rmsprop", "hidden": (64, 64)},
    "sac-parts": MODED
    | EXTRA
    | {"critics": 3, "critic_subset": 2, "policy_delay": 2, "target_mode": "train"},
    "td3-parts": MODED | EXTRA | {"critics": 3, "optimizer": "sgd"},
    "ppo-memory": {"env": Corridor(), "memory": "lstm", "memory_size": 4, "sequence_length": 4}
    | {"action_mask": True},
    "ppo-cell": {"env": partial(Panel, masked=True), "memory": nn.GRUCell, "memory_size": 4}
    | {"action_mask": True},
    "trpo-structured": {"env": partial(Panel, masked=True), "action_mask": True},
    "dqn-masked": {"env": Corridor(), "action_mask": True},
    "tom-recent": {"occupancy_reward": "recent"}
    | {"discriminator_hidden": (256, 256), "discriminator_steps": 400},
}
EVERY_FORM = [*TINY, *MODES]


def tiny(name):
    """The algorithm or mode, and an environment for it as `fnrl.train` takes one."""
    kind = name.partition("-")[0]
    settings = {"env": TINY[kind][1]} | TINY[kind][0] | MODES.get(name, {})
    env = settings.pop("env")
    return ALGORITHMS[kind](**settings), env


def trained(name, seeds, compile=False, steps=48, device="cpu", **swept):
    """A trainer of `tiny(name)` after `steps`. `swept` gives a setting's value for each member."""
    algo, env = tiny(name)
    members = [
        algo.replace(schedule_steps=100, **{key: values[slot] for key, values in swept.items()})
        for slot in range(len(seeds))
    ]
    return run(members, seeds, env, compile, steps, device)


def run(members, seeds, env, compile, steps, device="cpu"):
    return advanced(new_trainer(members, seeds, env, make_call(compile, device), device), steps)


def new_trainer(members, seeds, env, call, device="cpu", action_repeat=1):
    sources = resolve_sources(env, None, trial_policy_for(members))
    sources = replace(sources, action_repeat=action_repeat) if action_repeat > 1 else sources
    return make_trainer(members, seeds, sources, call, device)


def advanced(trainer, steps):
    while trainer.steps < steps:
        trainer.advance(steps)
    return trainer


def with_rows(rings, rows, where=None):
    """An ensemble's replay with `[members, N, ...]` more rows."""
    return Eager().step(append, rings, rows, where)[0]


def thorough_for(slowest, cases):
    """Parameters, of which only `make test-thorough` runs the `slowest`."""
    assert slowest in cases
    return [pytest.param(x, marks=[pytest.mark.thorough] * (x == slowest)) for x in cases]
