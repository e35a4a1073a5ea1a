"""Environments with the flaws that real ones have."""

import random
import time
from typing import ClassVar

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

WIND = [0.0]


class Lottery(gym.Env):
    """Sound: three steps, whose rewards add up to a uniform draw from [0, 10]."""

    observation_space = spaces.Box(0, 10, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.prize = 0, self.draw()
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        return self.observe(), self.prize / 3, False, self.time == 3, {}

    def observe(self):
        return np.float32([self.prize])

    def draw(self):
        return self.np_random.uniform(0, 10)


class OwnGenerator(Lottery):
    def __init__(self, seed=5):
        self.generator = np.random.default_rng(seed)

    def draw(self):
        return self.generator.uniform(0, 10)


class Entropic(OwnGenerator):
    def __init__(self):
        super().__init__(None)


class Global(Lottery):
    """Seeds a global generator in `reset`, and draws from it in `step`."""

    seed_with, uniform = staticmethod(np.random.seed), staticmethod(np.random.random)

    def reset(self, *, seed=None, options=None):
        self.seed_with(seed % 2**32)
        return super().reset(seed=seed)

    def step(self, action):
        self.prize = 10 * float(self.uniform())
        return super().step(action)


class PythonGlobal(Global):
    seed_with, uniform = staticmethod(random.seed), staticmethod(random.random)


class TorchGlobal(Global):
    seed_with, uniform = staticmethod(torch.manual_seed), staticmethod(lambda: torch.rand(()))


class ClassAttribute(Lottery):
    board: ClassVar = [0.0]

    def draw(self):
        self.board[0] = super().draw()
        return self.board[0]

    def observe(self):
        return np.float32(self.board)


class ModuleGlobal(Lottery):
    def draw(self):
        WIND[0] = super().draw()
        return WIND[0]

    def observe(self):
        return np.float32(WIND)


class WearsOut(Lottery):
    """Changes after the check's first two plays, just as a second instance comes."""

    steps = 0

    def step(self, action):
        self.steps += 1
        self.prize *= self.steps <= 60
        return super().step(action)


class PastTheEnd(Lottery):
    """Observes 3 in a `Discrete(3)`, once it has been reset `after` times."""

    observation_space = spaces.Discrete(3)

    def __init__(self, after=0):
        self.resets = -after

    def observe(self):
        self.resets += self.time == 0
        return 3 if self.resets > 0 and self.time == 1 else 0


class OutOfBounds(Lottery):
    observation_space = spaces.Box(0, 0.01, (1,))


class Endless(Lottery):
    def step(self, action):
        return self.observe(), 0.0, False, False, {}


class Licensed(Lottery):
    """Only `limit` may be open at once."""

    live = peak = made = 0

    def __init__(self, limit=1, seconds=0.0):
        if Licensed.live >= limit:
            raise ConnectionError("no licence is free")
        time.sleep(seconds)
        self.is_open = True
        Licensed.live, Licensed.made = Licensed.live + 1, Licensed.made + 1
        Licensed.peak = max(Licensed.peak, Licensed.live)

    def close(self):
        Licensed.live, self.is_open = Licensed.live - self.is_open, False
