"""The shortcuts that compiled loops take give what the plain eager loops give."""

from functools import partial

import gymnasium as gym
import pytest
import torch
from torch.testing import assert_close

import fnrl
from fnrl.core.tree import named_leaves, take, tree_map
from fnrl.engine.calls import make_call
from fnrl.engine.compiled import repeated
from fnrl.training.fused import FusedReplayTrainer
from tests.support import run, tiny

pytestmark = pytest.mark.compiled


def everything(trainer):
    rows = {
        name: tree_map(lambda x: x[:, :-1], replay.rows) for name, replay in trainer.buffers.items()
    }
    return trainer.snapshot() | named_leaves({"rows": rows, "log": trainer.drain().episodes[None]})


@pytest.mark.parametrize(("name", "updates"), [("dqn", 1), ("td3", 2)])
def test_the_fused_replay_loop(name, updates):
    algo, env = tiny(name)
    algo = algo.replace(train_freq=1, gradient_steps=updates, buffer_size=23)
    fused, plain = (run([algo] * 2, [0, 1], env, compile, steps=60) for compile in (True, False))
    assert isinstance(fused, FusedReplayTrainer)
    assert [each.backend for each in fused.call.call.compilations if each.fallback] == []
    assert_close(everything(fused), everything(plain), atol=2e-4, rtol=2e-3)

    fused.alive[0] = False
    frozen = tree_map(torch.clone, take(fused.state, 0))
    fused.iterate()
    assert_close(named_leaves(take(fused.state, 0)), named_leaves(frozen), atol=0, rtol=0)
    assert fused.state.experience.steps.tolist() == [60, 62]


@pytest.mark.parametrize("name", ["ppo", "ddpg"])
def test_acting_in_gymnasium(name):
    algo, env = tiny(name)
    make = partial(gym.make, env, max_episode_steps=5)
    fast, plain = (run([algo] * 2, [0, 1], make, compile, steps=48) for compile in (True, False))
    assert_close(everything(fast), everything(plain), atol=2e-4, rtol=2e-3)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_repeated_step_sees_its_arguments_change(stride):
    def accumulate(total, x):
        return total + x.sum(), total

    x = torch.zeros(1, 2 * stride)[:, ::stride]
    steps, outputs = repeated(make_call(True), accumulate, torch.zeros(1), x), []
    for value in (1, 2, 3, 4):
        x.fill_(value)
        total, before = next(steps)
        outputs.append(before.item())
    assert (total.item(), outputs) == (20, [0, 2, 6, 12])


def test_the_fused_replay_loop_resumes_to_the_same_bits():
    algo, env = tiny("dqn")
    algo = algo.replace(train_freq=1, buffer_size=23, schedule_steps=100)
    for directory, steps in [("halves", 40), ("halves", 80), ("whole", 80)]:
        fnrl.train(algo, env, seeds=2, steps=steps, dir=directory, workers=1, progress=False)
    halves, whole = (fnrl.load(directory).members[1].params for directory in ("halves", "whole"))
    assert_close(halves, whole, atol=0, rtol=0)
