"""Small environments with goals: a walk on a line, which has a pit at one end."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

import fnrl

PIT = -2
PLACE = spaces.Box(-20, 20, (1,))
PICTURE = spaces.Box(0, 255, (3, 3), np.uint8)


def pay(achieved, desired):
    return -abs(achieved - desired).sum(-1)


class Walk(gym.Env):
    """`observation` holds a number that names the episode, and the steps taken."""

    observation_space = spaces.Dict(
        achieved_goal=PLACE, desired_goal=PLACE, observation=spaces.Box(0, 1e6, (2,))
    )

    def __init__(self, continuous=False, picture=False):
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)
        if picture:
            self.observation_space = spaces.Dict({"picture": PICTURE, **self.observation_space})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.name, self.place, self.goal, self.time = self.np_random.integers(10**6), 0, 2, 0
        return self.observe(), {}

    def observe(self):
        parts = [self.place], [self.goal], [self.name, self.time]
        names = "achieved_goal", "desired_goal", "observation"
        obs = {name: np.float32(part) for name, part in zip(names, parts, strict=True)}
        picture = {"picture": np.full((3, 3), 50 + self.place, np.uint8)}
        return obs | (picture if "picture" in self.observation_space.spaces else {})

    def step(self, action):
        self.place, self.time = self.place + (1 if np.sum(action) > 0 else -1), self.time + 1
        obs, ends = self.observe(), self.place in (self.goal, PIT)
        return obs, float(pay(obs["achieved_goal"], obs["desired_goal"])), ends, self.time == 5, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return pay(achieved_goal, desired_goal)

    def compute_terminated(self, achieved_goal, desired_goal, info):
        """It gives one answer for a whole batch, as PointMaze's does."""
        return bool(np.linalg.norm(achieved_goal - desired_goal) < 0.5)


class TensorWalk(fnrl.TensorEnv):
    observation_space = Walk.observation_space
    max_steps = 5

    def __init__(self, continuous=False):
        self.action_space = Walk(continuous).action_space

    def reset(self, key):
        name = fnrl.random.randint(key, (1,), 10**6).to(torch.get_default_dtype())
        zero = 0 * name
        rest = torch.cat([name, zero])
        return {"achieved_goal": zero, "desired_goal": zero + 2, "observation": rest}

    def observe(self, state):
        return state

    def step(self, state, action, key):
        place, goal = state["achieved_goal"] + 2 * (action.sum() > 0) - 1, state["desired_goal"]
        rest = state["observation"] + torch.arange(2, device=key.device)
        ends = ((place == goal) | (place == PIT)).any()
        return state | {"achieved_goal": place, "observation": rest}, pay(place, goal), ends

    def compute_reward(self, achieved_goal, desired_goal, info):
        return pay(achieved_goal, desired_goal)

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all()
