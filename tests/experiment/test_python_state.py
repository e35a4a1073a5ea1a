"""Python state in the user's code, through `fnrl.train`."""

import random
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import fnrl
from fnrl import FnrlError
from fnrl.core.tree import leaves
from fnrl.experiment.plan.sweep import make_sweep
from fnrl.experiment.running.unseen_changes import CallbackBesideWorkers

SMALL = {"hidden": (4,), "num_envs": 2, "rollout_steps": 8, "batch_size": 16, "epochs": 1}
LINE = r"test_python_state.py:\d+"


def train(algo, env="CartPole-v1", steps=64, **options):
    return fnrl.train(algo, env, steps=steps, progress=False, **{"workers": 1, **options})


def noisy_loss(value, target):
    return (value - target + np.random.rand()).square().mean()


class WarmsUp(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * (self.calls > 10_000)


def sometimes_penalty(nets, batch, key):
    return nets.critic(batch.obs).square().mean() * (random.random() < 0.001)


@dataclass(frozen=True, kw_only=True)
class ActsOnACoin(fnrl.PPO):
    def act(self, *args):
        random.random()
        return super().act(*args)


def counting_updates(scale):
    notes = SimpleNamespace(updates=0)

    def loss(value, target):
        return (value - target).square().mean() * scale(notes)

    @dataclass(frozen=True, kw_only=True)
    class Counting(fnrl.PPO):
        def run_update(self, *args):
            notes.updates += 1
            return super().run_update(*args)

    return Counting(value_loss=loss, **SMALL), notes


DRAWING = {
    "a loss": lambda: fnrl.PPO(value_loss=noisy_loss, **SMALL),
    "an extra loss": lambda: fnrl.DQN(extra_loss=sometimes_penalty, learning_starts=10**6),
    "act": ActsOnACoin,
}
COUNTING = {
    "a module": (lambda: fnrl.PPO(critic_network=WarmsUp, **SMALL), "changes WarmsUp.calls"),
    "run_update": (
        lambda: counting_updates(lambda notes: notes.updates > 100)[0],
        "notes.updates changes at each update",
    ),
}


@pytest.mark.parametrize(
    ("case", "compile"), [("a loss", False), ("a loss", "inductor"), *((x, True) for x in DRAWING)]
)
def test_a_draw_in_python_is_refused_before_training(case, compile):
    with pytest.raises(FnrlError, match=f"{LINE}: this draws from .* fnrl.random"):
        train(DRAWING[case](), compile=compile, dir="run")

    assert not [*Path("run").glob("shards/*")]


@pytest.mark.parametrize("compile", [True, "inductor"])
@pytest.mark.parametrize("case", COUNTING)
def test_a_counter_that_compiled_code_reads_is_refused_before_training(case, compile):
    make, cause = COUNTING[case]

    with pytest.raises(FnrlError, match=f"{LINE}: .*{cause}.* compile=False"):
        train(make(), compile=compile, dir="run")

    assert not [*Path("run").glob("shards/*")]


@pytest.mark.parametrize("case", COUNTING)
def test_uncompiled_code_may_count(case):
    assert train(COUNTING[case][0](), compile=False).members[0].status == "finished"


class Walk(fnrl.TensorEnv):
    observation_space, action_space, max_steps = spaces.Box(-9, 9, (1,)), spaces.Discrete(2), 4
    t = 0

    def reset(self, key):
        return torch.zeros(1, device=key.device)

    def observe(self, state):
        return state

    def step(self, state, action, key):
        return state + action, self.reward(), False


class Gusty(Walk):
    def reward(self):
        return float(np.random.rand() < 1e-9)


class Hardening(Walk):
    def reward(self):
        self.t += 1
        return float(self.t < 10_000)


class Ticking(Walk):
    def reward(self):
        self.t += 1
        return float(self.t)


@pytest.mark.parametrize(
    ("env", "compile", "cause"),
    [
        (Gusty, False, f"not pure: .*{LINE} draws from NumPy's global generator"),
        (Ticking, False, f"not pure: .*{LINE} changes Ticking.t"),
        (Hardening, True, f"{LINE}: each call changes Hardening.t"),
        (Hardening, "inductor", f"{LINE}: each call changes Hardening.t"),
    ],
)
def test_a_tensor_environment_keeps_nothing_in_python(env, compile, cause):
    with pytest.raises(FnrlError, match=cause):
        train(fnrl.PPO(**SMALL), env(), compile=compile)


def weighted(weight):
    return lambda value, target: (value - target).square().mean() * weight[0]


def by_a_callback(compile, weight):
    def callback(progress):
        if progress.steps >= 32:
            weight[0] = 0.0

    algo = fnrl.PPO(value_loss=weighted(weight), **SMALL)
    return train(algo, compile=compile, callback=callback)


def by_an_intervention(compile, weight):
    def switch_off(state, key):
        weight[0] = 0.0
        return state

    algo = fnrl.PPO(
        value_loss=weighted(weight), intervention=switch_off, intervene_every=32, **SMALL
    )
    return train(algo, compile=compile)


@pytest.mark.parametrize(
    "compile",
    [
        pytest.param(True, marks=pytest.mark.compiled),
        pytest.param("inductor", marks=pytest.mark.inductor),
    ],
)
@pytest.mark.parametrize("way", [by_a_callback, by_an_intervention])
def test_a_coefficient_that_is_changed_in_training_acts_as_it_does_eagerly(way, compile):
    algo = fnrl.PPO(value_loss=weighted([1.0]), **SMALL)
    unchanged = train(algo, compile=False)
    runs = way(compile, [1.0]), way(False, [1.0]), unchanged, way(False, [0.0])
    compiled, eager, *others = (leaves(run.members[0].params) for run in runs)

    torch.testing.assert_close(compiled, eager, atol=1e-6, rtol=1e-5)
    for other in others:
        assert max((a - b).abs().max() for a, b in zip(eager, other, strict=True)) > 1e-4


@pytest.mark.compiled
@pytest.mark.filterwarnings("error:.*keeps changing")
def test_run_update_may_keep_a_counter_that_no_phase_reads():
    algo, notes = counting_updates(lambda notes: 1.0)
    counts = []

    train(algo, callback=lambda _: counts.append(notes.updates))

    assert np.diff(counts).tolist() == [1, 1, 1]


class Experiment:
    def __init__(self):
        self.weight, self.history, self.seen = 1.0, [], []

    def loss(self, value, target):
        self.seen.append(value.shape)
        return (value - target).square().mean() * self.weight

    def note(self, progress):
        self.history.append(progress.steps)
        self.seen.clear()

    def anneal(self, progress):
        self.note(progress)
        if len(self.history) == 2:
            self.weight *= 0.5


@pytest.mark.slow
def test_a_change_that_workers_would_miss_stops_the_run_with_nothing_lost():
    experiment = Experiment()
    algo = fnrl.PPO(value_loss=experiment.loss, **SMALL)
    start = partial(train, algo, steps=10**6, seeds=2, compile=False, dir="run")

    with pytest.raises(FnrlError, match=rf"{LINE}: the callback changed \w+.weight.* workers=1"):
        start(workers=2, callback=experiment.anneal)
    assert len(experiment.history) == 2
    saved = max(member.steps for member in fnrl.load("run").members)

    resumed = start(callback=lambda progress: progress.stop())
    assert max(member.steps for member in resumed.members) >= saved > 0


def test_a_change_to_an_environment_that_workers_would_miss_is_refused():

    config = SimpleNamespace(limit=5, best=0)

    def make():
        return gym.make("CartPole-v1", max_episode_steps=config.limit)

    sweep = make_sweep(fnrl.PPO(), make, None, None, None, None, None)
    callback = CallbackBesideWorkers(partial(setattr, config, "best"), sweep)
    callback(1)

    with pytest.raises(FnrlError, match=r"changed config\.limit, which the environment reads"):
        CallbackBesideWorkers(partial(setattr, config, "limit"), sweep)(6)
