"""When the replay loops update, with `train_freq` in steps and in episodes."""

import pytest
import torch

from fnrl import DDPG, TD3
from fnrl.core.tree import take, tree_map
from tests.algorithms.off_policy_support import Still, assert_same, iterated, stored, trainer_for

SMALL = {"hidden": (), "batch_size": 2, "buffer_size": 50, "learning_starts": 0}
EPISODIC = SMALL | {"train_freq_unit": "episode"}


def updates_after_each(trainer, iterations):
    return [int(iterated(trainer, 1).state.critics[0].adam.steps) for _ in range(iterations)]


@pytest.mark.parametrize(("gradient_steps", "expected"), [(1, [0, 0, 1]), (-1, [0, 0, 4])])
def test_rounds_begin_once_more_than_learning_starts_are_collected(gradient_steps, expected):
    settings = {"learning_starts": 8, "num_envs": 2, "train_freq": 2}
    algo = DDPG(**SMALL | settings, gradient_steps=gradient_steps)
    assert updates_after_each(trainer_for(algo, Still()), 3) == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"gradient_steps": -1, "learning_starts": 2}, [0, 0, 0, 2]),
        ({"gradient_steps": -1, "train_freq": 2}, [0, 0, 0, 4]),
        ({"gradient_steps": 1, "num_envs": 3, "train_freq": 2}, [0, 1, 1, 3]),
    ],
)
def test_the_end_of_an_episode_brings_its_updates(settings, expected):
    trainer = trainer_for(DDPG(**EPISODIC | settings), Still(max_steps=2))
    assert updates_after_each(trainer, 4) == expected


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.compiled)])
def test_each_member_pays_its_own_debt_whatever_its_neighbour_does(compile):
    algo, env = TD3(**EPISODIC, gradient_steps=-1), Still(ends=0.4)
    first, second = (iterated(trainer_for(algo, env, [3, seed], compile), 6) for seed in (4, 5))
    ends = [
        stored(t, member).terminated.nonzero()[:, 0].tolist()
        for t, member in ((first, 0), (first, 1), (second, 1))
    ]
    assert len({tuple(steps) for steps in ends}) == 3
    assert first.state.critics[0].adam.steps.tolist() == [ends[0][-1] + 1, ends[1][-1] + 1]
    assert_same(*(take((t.state, t.current.sampling, t.current.debt), 0) for t in (first, second)))


def test_a_snapshot_holds_the_debt():
    algo, env = DDPG(**EPISODIC, gradient_steps=-1, train_freq=2), Still(max_steps=2)
    unbroken, resumed = iterated(trainer_for(algo, env), 3), trainer_for(algo, env)
    resumed.restore(unbroken.snapshot())
    tree_map(torch.Tensor.copy_, resumed.buffers["replay"].rows, unbroken.buffers["replay"].rows)
    resumed.buffers["replay"].added.copy_(unbroken.buffers["replay"].added)
    assert_same(iterated(resumed, 1).state, iterated(unbroken, 1).state)
    assert resumed.state.actor.adam.steps == 4
