"""Small tasks with known returns, and wrappers as users write them."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from fnrl.core import random
from fnrl.envs.batch import episode_seed


class Pays(gym.Env):
    """Ten steps that pay 5."""

    observation_space, action_space = spaces.Box(0, 100, (1,)), spaces.Discrete(2)
    length, pay = 10, 5.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        self.time += 1
        return np.float32([self.time % 100]), self.pay, self.time == self.length, False, {}


class Game(Pays):
    """Three lives of four steps, worth 10, 20 and 30. Each pays in its second step."""

    @property
    def lives(self):
        return 3 - self.time // 4

    def step(self, action):
        self.time += 1
        reward = 10.0 * (4 - self.lives) * (self.time % 4 == 2)
        return np.float32([self.time]), reward, not self.lives, False, {"lives": self.lives}


class EndsAtEachLife(gym.Wrapper):
    """Its reset starts a new game."""

    def step(self, action):
        before = self.unwrapped.lives
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.is_over = terminated or truncated
        return obs, reward, terminated or self.unwrapped.lives < before, truncated, info


class GoesOnAfterALife(EndsAtEachLife):
    is_over = True

    def reset(self, **how):
        if self.is_over:
            return self.env.reset(**how)
        obs, *_, info = self.env.step(0)
        return obs, info


class EpisodicLifeEnv(GoesOnAfterALife):
    """Under the name that CleanRL and SB3 give theirs."""


class Doubles(gym.RewardWrapper):
    def reward(self, reward):
        return 2 * reward


class AddsOne(gym.Wrapper):
    def step(self, action):
        obs, reward, *others = self.env.step(action)
        return obs, reward + 1, *others


class Names(Pays):
    """It shows 95 or 105, and pays 1 for saying which."""

    observation_space = spaces.Box(0, 200, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.answer = int(self.np_random.integers(2))
        return np.float32([95 + 10 * self.answer]), {}

    def step(self, action):
        return np.float32([100]), float(action == self.answer), True, False, {}


def stacked(env, *wrappers):
    """A factory. The wrappers go from the inside out."""

    def make():
        made = env()
        for wrap in wrappers:
            made = wrap(made)
        return made

    return make


def final_seeds(member):
    """Those of the ten episodes of its final evaluation."""
    key = random.fold_in(random.fold_in(random.key(member.seed), "evaluation"), "final")
    return [episode_seed(int(random.fold_in(key, 0)), index, 0) for index in range(10)]


def played(policy, env, member):
    """The mean return of those episodes, played by hand."""
    total = 0.0
    for seed in final_seeds(member):
        obs, ended = env.reset(seed=seed)[0], False
        while not ended:
            obs, reward, terminated, truncated, _ = env.step(policy.act(obs))
            total, ended = total + reward, terminated or truncated
    return total / 10
