"""Small environments with images."""

from copy import deepcopy
from typing import ClassVar

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

import fnrl


class Noise(gym.Env):
    """Any observation space, filled at random. Episodes last from 1 to `longest` steps."""

    def __init__(self, space=None, longest=5, continuous=False):
        self.observation_space = space or spaces.Box(0, 255, (6, 6), np.uint8)
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)
        self.longest, self._sampler = longest, spaces.Dict(own=self.observation_space)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._sampler = deepcopy(self._sampler)
        self._sampler.seed(int(self.np_random.integers(2**31)))
        self.left, self.is_cut = (
            self.np_random.integers(1, self.longest + 1),
            self.np_random.random() < 0.5,
        )
        return self._sampler.sample()["own"], {}

    def step(self, action):
        self.left -= 1
        ended, reward = bool(self.left == 0), float(np.sum(action))
        return (
            self._sampler.sample()["own"],
            reward,
            ended and not self.is_cut,
            ended and self.is_cut,
            {},
        )


def stacked(**options):
    return gym.wrappers.FrameStackObservation(Noise(**options), 4)


MIXED = spaces.Dict(
    before=spaces.Box(-5, 5, (2,)),
    camera=spaces.Box(0, 255, (5, 6, 3), np.uint8),
    choice=spaces.Discrete(3, start=-1),
    depth=spaces.Box(0, 1, (1, 4, 4)),
    flags=spaces.Box(0, 1, (3,), bool),
)


class Dot(fnrl.TensorEnv):
    """A dot drifts over two stacked frames. The reward is for naming the half that it is in."""

    observation_space: ClassVar = spaces.Box(0, 255, (2, 4, 4), np.uint8)
    action_space: ClassVar = spaces.Discrete(2)
    max_steps = 5

    def reset(self, key):
        return fnrl.random.randint(key, (), 16)

    def observe(self, place):
        places = torch.arange(16, device=place.device)
        return torch.stack([places == (place - 5) % 16, places == place]).view(2, 4, 4).byte() * 255

    def step(self, place, action, key):
        return (place + 5) % 16, (action == place // 8).float(), False
