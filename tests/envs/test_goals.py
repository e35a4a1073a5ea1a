"""Which environments suit hindsight, and how their methods are called."""

from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import fnrl
from fnrl.envs.codecs import observation_encoder
from fnrl.envs.goals import PythonGoals, goals_of
from fnrl.envs.source import resolve
from fnrl.testing.examples import GOALS, NoiseEnv
from tests.goals import Walk, pay


class NeedsInfo(Walk):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return info["cost"]


class Bonus(Walk):
    """No walk comes as far as its goal."""

    def observe(self):
        self.goal = 9
        return super().observe()

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1) * 1.0

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, 0.0, *rest


class Magnified(Bonus):
    def compute_reward(self, *goals):
        return super().compute_reward(*goals) - 1

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, -10.0, *rest


class Progress(Walk):
    """It pays for coming nearer, which `compute_reward` does not."""

    def step(self, action):
        before = -abs(self.place - self.goal)
        obs, reward, *rest = super().step(action)
        return obs, reward - before, *rest


def without_method():
    env = gym.Env()
    walk = Walk()
    for name in ("observation_space", "action_space", "reset", "step"):
        setattr(env, name, getattr(walk, name))
    return env


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ("CartPole-v1", "needs a Dict observation with the arrays achieved_goal and desired_goal"),
        (NoiseEnv(spaces.Discrete(2), (GOALS[0], ("desired_goal", (3,)))), "one shape"),
        (NoiseEnv(spaces.Discrete(2), GOALS), "compute_reward.*which NoiseEnv lacks"),
        (without_method, "compute_reward.*which Env lacks"),
        (NeedsInfo, "KeyError in compute_reward .*empty info"),
        (lambda: gym.wrappers.TransformReward(Walk(), abs), "paid ., but compute_reward gives -"),
        (
            lambda: gym.wrappers.TransformReward(Bonus(), lambda r: 9 * r),
            "what a goal pays",
        ),
        (Progress, "cannot tell whether the rest depends on the goal"),
        (Magnified, "paid -10, but compute_reward gives -1"),
        (lambda: gym.vector.SyncVectorEnv([Walk]), "a single environment"),
    ],
)
def test_an_environment_that_does_not_fit_is_refused_before_training(env, cause, monkeypatch):
    monkeypatch.delattr("fnrl.training.trainer.Trainer.__init__")
    with pytest.raises(fnrl.FnrlError, match=cause):
        fnrl.train(fnrl.DQN(hindsight=4), env, steps=10)


@pytest.mark.parametrize(
    ("reward", "calls"),
    [
        (pay, 1),
        (lambda a, d: -float(np.abs(a - d).sum()), 20),
        (lambda a, d: pay(a, d) - (len(a) - 1), 20),  # the right shape, with wrong values
    ],
)
def test_a_method_takes_a_whole_batch_only_if_it_can(reward, calls):
    seen = []

    class Counted(Walk):
        def compute_reward(self, achieved_goal, desired_goal, info):
            seen.append(info)
            return reward(achieved_goal, desired_goal)

    achieved, asked = torch.arange(40.0).view(2, 20, 1), torch.arange(40).view(2, 20) < 20
    with closing(goals_of(resolve(Counted))) as goals:
        goals.judge(achieved, achieved, asked)
        seen.clear()
        rewards, reached = goals.judge(achieved, torch.full_like(achieved, 3), asked)
    assert len(seen) == calls
    assert torch.equal(rewards[0], -(achieved[0, :, 0] - 3).abs())
    assert reached.nonzero().tolist() == [[0, 3]]


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(5, start=-2),
        spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[0, 1], [-1, 0]]),
        spaces.MultiBinary(3),
        spaces.Box(0, 255, (2, 3), np.uint8),
    ],
)
def test_goals_are_given_as_their_space_has_them(space):
    space.seed(0)
    raw = np.stack([space.sample() for _ in range(6)])
    flat = torch.tensor(observation_encoder(space)(raw))
    assert np.array_equal(PythonGoals((), (), None, space).decode(flat), raw)


def test_an_environment_may_vouch_for_the_rest_of_its_reward():
    vouching = type("Vouching", (Progress,), {"rest_of_reward_ignores_goal": True})
    assert goals_of(resolve(vouching)).knows_endings


@pytest.mark.slow
def test_pointmaze_fits():
    source = resolve("gymnasium_robotics:PointMaze_UMaze-v3", {"continuing_task": False})
    apart = torch.tensor([[0.1, 0.0], [1.0, 0.0], [0.0, 0.4]])
    with closing(goals_of(source)) as goals:
        reward, reached = goals.judge(apart, 0 * apart, torch.ones(3, dtype=torch.bool))
    assert (reward.tolist(), reached.tolist()) == ([1, 0, 1], [True, False, True])
