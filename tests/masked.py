"""Environments in which some actions are illegal, and ones whose actions have several parts."""

from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

import fnrl
from fnrl import parts, random


class Gates(gym.Env):
    """A few actions are legal, drawn anew each step, and any other raises. Low ones pay most."""

    def __init__(self, convention="info", actions=70, legal=15):
        self.convention, self.legal = convention, legal
        self.action_space = spaces.Discrete(actions, start=1)
        self.observation_space = spaces.Box(-5, 5, (2,))
        if convention == "entry":
            flags = spaces.MultiBinary(actions)
            self.observation_space = spaces.Dict(state=self.observation_space, action_mask=flags)
        if convention == "method":
            self.action_masks = lambda: self.mask.astype(bool).tolist()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._observe()

    def step(self, action):
        assert self.mask[action - 1], f"the action {action} is illegal"
        self.steps += 1
        ends = self.np_random.random() < 0.1
        obs, info = self._observe(0 if ends else self.legal)
        return obs, 1 - action / self.action_space.n, ends, self.steps == 5, info

    def _observe(self, legal=None):
        legal = self.legal if legal is None else legal
        self.mask = (self.np_random.permutation(self.action_space.n) < legal).astype(np.int8)
        state = self.np_random.uniform(1, 5, 2).astype(np.float32)
        obs = {"state": state, "action_mask": self.mask} if self.convention == "entry" else state
        return obs, {"action_mask": self.mask} if self.convention == "info" else {}


@dataclass(frozen=True)
class Corridor(fnrl.TensorEnv):
    """It needs memory and masks: a cue shows the door, and only the mask shows the way there.

    The right door pays 1, and an illegal action ends the episode with -1.
    """

    observation_space = spaces.Box(0, 1, (4,))
    action_space = spaces.Discrete(6)
    max_steps = 6

    def reset(self, key):
        return random.randint(key, (), 3), torch.zeros_like(key), self._way(key)

    def _way(self, key):
        return 3 + random.randint(random.fold_in(key, "way"), (), 3)

    def observe(self, state):
        door, place, _ = state
        cue = (torch.arange(3, device=door.device) == door) & (place == 0)
        return torch.cat([cue, (place == 5)[None]]).to(torch.get_default_dtype())

    def action_masks(self, state):
        _, place, way = state
        actions = torch.arange(6, device=way.device)
        return torch.where(place == 5, actions < 3, actions == way)

    def step(self, state, action, key):
        door, place, way = state
        is_legal = torch.where(place == 5, action < 3, action == way)
        reward = torch.where(is_legal, 1.0 * (action == door), -1.0)
        return (door, place + 1, self._way(key)), reward, ~is_legal | (place == 5)


PARTS = spaces.Dict(
    aim=spaces.Box(-2, 4, (2,)),
    dials=spaces.MultiDiscrete([[3, 2]], start=[[-1, 5]]),
    rest=spaces.Tuple(
        [spaces.Discrete(3, start=7), spaces.MultiBinary(2), spaces.Box(-1, 1, (1,), np.int32)]
    ),
)


class Panel(gym.Env):
    """It takes any action space, and pays for high values. With `masked`, the highest are out."""

    observation_space = spaces.Box(-1, 1, (2,))

    def __init__(self, action_space=PARTS, masked=False):
        self.action_space, self.masked = action_space, masked

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._observe()

    def step(self, action):
        assert self.action_space.contains(action), action
        if self.masked:
            assert action["dials"].tolist() in ([[-1, 5]], [[0, 5]]), action
            assert action["rest"][0] != 9, action
            assert action["rest"][1][1] == 1, action
        self.steps += 1
        obs, info = self._observe()
        reward = sum(float(np.sum(part)) for part in parts.leaves(action))
        return obs, reward, False, self.steps == 3, info

    def _observe(self):
        mask = {"dials": ([1, 1, 0], [1, 0]), "rest": ([1, 1, 0], [[1, 1], [0, 1]], [1, 1, 1])}
        obs = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return obs, {"action_mask": mask} if self.masked else {}
