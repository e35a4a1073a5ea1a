"""An environment whose every step is a whole episode."""

from typing import Any

import torch
from gymnasium import spaces

import fnrl


class OneStep(fnrl.TensorEnv):
    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)
    max_steps = 1

    def reset(self, key: torch.Tensor) -> torch.Tensor:
        return fnrl.random.uniform(key, (1,))

    def observe(self, state: torch.Tensor) -> torch.Tensor:
        return state

    def step(self, state: torch.Tensor, action: Any, key: torch.Tensor) -> tuple[Any, Any, Any]:
        return state, state[0] * action, state[0] >= 0
