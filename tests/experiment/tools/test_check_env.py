import itertools
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from fnrl.experiment.tools.check_env import check_env
from tests.envs.toys import Counter, Drifting, Faulty, TensorCounter


def limited(make):
    return lambda: gym.wrappers.TimeLimit(make(), 50)


def answers(check):
    return check.train.ok, check.resume.ok, check.compile.ok


class Unseeded(Counter):
    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, np.random.default_rng().random(), *rest


class HiddenState(TensorCounter):
    calls = itertools.count()

    def step(self, state, action, key):
        return state, next(self.calls), False


class NanReward(TensorCounter):
    def step(self, state, action, key):
        return {"count": state["count"] + 1}, torch.sqrt(1 - state["count"][0]), False


def test_a_gymnasium_environment_trains_and_resumes_but_does_not_compile():
    check = check_env("Pendulum-v1", {"max_episode_steps": 30})
    assert check.train.ok
    assert [line.split()[:3] for line in str(check).splitlines()] == [
        ["Pendulum-v1"],
        ["train", "yes", "a"],
        ["resume", "exactly", "yes"],
        ["compile", "no", "it"],
        ["follow", "its", "seed"],
        ["independent", "yes", "a"],
        ["keep", "to", "spaces"],
        ["end", "episodes", "yes"],
    ]


def test_vectors_and_dict_actions_are_checked():
    space = spaces.Dict(pick=spaces.Discrete(3), move=spaces.Box(1, 2, (2,)))
    make = partial(gym.vector.SyncVectorEnv, [partial(Counter, 3, space)] * 2)
    assert answers(check_env(make)) == (True, True, False)


@pytest.mark.parametrize(
    ("env", "trains", "reason"),
    [
        (limited(Unseeded), False, "self.np_random"),
        (limited(Drifting), True, "from one episode to the next"),
        (HiddenState, False, "keep all state in `state`"),
    ],
)
def test_the_reason_for_an_inexact_resume(env, trains, reason):
    check = check_env(env)
    assert answers(check) == (trains, False, False)
    assert reason in check.resume.reason


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        ("CartPol-v1", "did you mean"),
        (partial(Counter, action_space=spaces.Box(0, np.inf, (1,))), "unbounded"),
        (partial(Faulty, lambda *_: 1 / 0), "ZeroDivisionError"),
        (NanReward, "NaN or infinity in its reward"),
    ],
)
def test_the_reason_why_it_cannot_train(env, reason):
    check = check_env(env)
    assert not check.train.ok
    assert reason in check.train.reason


@pytest.mark.compiled
def test_a_tensor_environment_does_all_three():
    assert answers(check_env(TensorCounter)) == (True, True, True)
