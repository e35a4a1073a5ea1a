"""An environment that draws from a global generator is as sound as one that follows its seed."""

import random
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import fnrl
from fnrl.envs.generators import ALL, watched
from fnrl.envs.gymnasium.bridge import Bridge
from fnrl.envs.source import resolve
from tests.experiment.runs import assert_same_run, same_tensors, stop_at, train
from tests.support import thorough_for

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
DRAWS = {
    "numpy": lambda: np.random.rand() + np.random.randn(),
    "python": lambda: random.random() + random.gauss(),
    "torch": lambda: torch.rand(()).item(),
}


class Noisy(gym.Env):
    """Episodes of six steps, which draw at these times. Time 0 is reset, and -1 is `__init__`."""

    observation_space, action_space = gym.spaces.Box(-99, 99, (1,)), gym.spaces.Discrete(2)

    def __init__(self, generator="numpy", times=range(7)):
        self.generator, self.times, self.time = generator, times, -1
        self.level = self.draw()

    def draw(self):
        return DRAWS[self.generator]() if self.time in self.times else 0.0

    def reset(self, *, seed=None, options=None):
        self.time = 0
        self.place = self.level + self.draw()
        return np.float32([self.place]), {}

    def step(self, action):
        self.time += 1
        self.place += self.draw() + 0.1 * action
        return np.float32([self.place]), self.place, self.time == 6, False, {}


ENVS = {
    **{name: partial(Noisy, name) for name in DRAWS},
    "only late": partial(Noisy, "python", [5]),
    "under a reward normaliser": lambda: gym.wrappers.NormalizeReward(Noisy()),
    "only when made": partial(Noisy, "numpy", [-1]),
    "in a vector": lambda: SyncVectorEnv([partial(Noisy, "torch", [5])] * 2),
    "in processes": lambda: AsyncVectorEnv([Noisy] * 2),
}


@pytest.mark.parametrize("name", thorough_for("in processes", ENVS))
def test_a_member_depends_only_on_its_seed_and_resumes_exactly(name):
    how = {"env": ENVS[name], "steps": 48}
    together = train(**how, seeds=[0, 1], dir="unbroken")
    alone = train(**how, seeds=[1], eval_every=8, max_envs=6)
    train(**how, seeds=[0, 1], dir="broken", callback=stop_at(16))
    train(**how, seeds=[0, 1], dir="broken")

    assert_same_run("broken", "unbroken")
    assert same_tensors(alone.members[0].params, together.members[1].params)
    assert alone.members[0].score == together.members[1].score
    assert len(np.unique(together.evaluate(4))) == 8


@pytest.mark.parametrize("generator", DRAWS)
def test_the_scripts_own_generator_is_left_as_it_was(generator):
    source = resolve(ENVS[generator])
    assert source.draws == {generator}
    with closing(source.open(torch.arange(1), 1)) as envs:
        assert watched(envs.step, torch.zeros(1, 1).long(), None)[1] == set()


def test_a_batch_of_separate_environments_does_not_depend_on_its_neighbours():
    env = fnrl.Batched(lambda seeds: SyncVectorEnv([Noisy] * len(seeds)))
    together, alone = (train(env=env, seeds=seeds) for seeds in ([0, 1], [1]))
    assert alone.members[0].score == together.members[1].score != together.members[0].score


@pytest.mark.parametrize("times", [[0], [1], [4], [6]])
@pytest.mark.parametrize("generator", DRAWS)
def test_isolating_at_the_first_draw_gives_what_isolating_from_the_start_does(generator, times):
    make, keys = partial(Noisy, generator, times), torch.tensor([3, 4])
    late, early = (Bridge(make, keys, 2, isolated=names) for names in ((), ALL))
    for step in range(14):
        action = np.array([[0, 1], [step % 2, 1]])
        np.testing.assert_equal(late.step(action), early.step(action))
        np.testing.assert_equal(late.obs, early.obs)


@pytest.mark.parametrize("generator", DRAWS)
def test_the_watch_names_the_generator_that_was_used(generator):
    np.random.randn(), random.gauss()  # each may leave a spare value
    assert watched(DRAWS[generator])[1] == {generator}
    assert watched(float)[1] == set()


def test_a_spare_normal_value_is_no_way_past_the_watch():
    for name, module, draw in (
        ("numpy", np.random, np.random.randn),
        ("python", random, random.gauss),
    ):
        module.seed(0)
        draw()
        assert watched(draw)[1] == {name}
