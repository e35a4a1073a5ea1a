"""Small environments whose every transition is known."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from fnrl.core import random
from fnrl.envs.tensor.env import TensorEnv


class Counter(gym.Env):
    """Observes 0, 1, ... in one reused array, and truncates at `limit`. It records its actions."""

    observation_space = spaces.Box(0, 100, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, limit=3, action_space=None):
        self.limit = limit
        self.action_space = self.action_space if action_space is None else action_space
        self.count = np.zeros(1, np.float32)
        self.actions = []
        self.closed = False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count[:] = 0
        return self.count, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.actions.append(action)
        self.count += 1
        return self.count, float(self.count[0]), False, bool(self.count[0] >= self.limit), {}

    def close(self):
        self.closed = True


class Drifting(Counter):
    """Each episode starts one higher than the last, so a replay cannot restore it."""

    episodes = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count[:] = self.episodes / 64
        return self.count, {}

    def step(self, action):
        result = super().step(action)
        self.episodes += result[3]
        return result


class Faulty(Counter):
    """Its second step returns whatever `fault` makes of the proper result."""

    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def step(self, action):
        result = super().step(action)
        return self.fault(*result) if self.count[0] == 2 else result


class TensorCounter(TensorEnv):
    """Counts steps up to 3, with a random reward. Action 1 terminates."""

    observation_space = spaces.Box(0, 100, (1,))
    action_space = spaces.Discrete(2)
    max_steps = 3

    def reset(self, key):
        return {"count": torch.zeros(1, device=key.device)}

    def observe(self, state):
        return state["count"]

    def step(self, state, action, key):
        return {"count": state["count"] + 1}, random.uniform(key, ()), action == 1
