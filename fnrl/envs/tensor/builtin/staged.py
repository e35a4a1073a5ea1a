"""Two small multi-stage tasks whose best policies are known exactly.

The observation is `Dict(stage=Discrete(K), state=...)`. A step that changes `stage` finishes it.
"""

from dataclasses import dataclass

import torch
from gymnasium import spaces
from torch import Tensor

from fnrl.core import random
from fnrl.envs.tensor.builtin.common import symmetric_box
from fnrl.envs.tensor.env import TensorEnv

State = dict[str, Tensor]

START_CELL, GOAL_CELL, LAST_CELL = 3, 5, 6
LAST_POINT_STAGE = 2


@dataclass(frozen=True)
class StagedCorridor(TensorEnv):
    """Cells 0 to 6, starting in 3. Action 0 moves left, and 1 moves right.

    Stage 0 ends in cell 0, which pays 0.1, or in cell 6, which pays nothing. Stage 1 goes on from
    there and terminates in cell 5, which pays 1. With gamma 0.9 the best return is 0.729, by way
    of cell 6; a first stage that looks only at its own reward goes left and gets 0.5593.
    """

    observation_space = spaces.Dict(stage=spaces.Discrete(2), state=spaces.Discrete(LAST_CELL + 1))
    action_space = spaces.Discrete(2)
    max_steps = 30

    def reset(self, key: Tensor) -> State:
        return {"stage": torch.zeros_like(key), "state": torch.full_like(key, START_CELL)}

    def observe(self, state: State) -> State:
        return state

    def step(self, state: State, action: Tensor, key: Tensor) -> tuple[State, Tensor, Tensor]:
        first = state["stage"] == 0
        cell = (state["state"] + 2 * action - 1).clamp(0, LAST_CELL)
        stage = torch.where((cell == 0) | (cell == LAST_CELL), 1, state["stage"])
        arrived = ~first & (cell == GOAL_CELL)
        reward = torch.where(first & (cell == 0), 0.1, 0.0) + arrived
        return {"stage": stage, "state": cell}, reward, arrived


@dataclass(frozen=True)
class StagedPoint(TensorEnv):
    """Three stages of one step each, moving a point: `x' = x + a`, from `x` uniform in [-1, 1].

    The reward is `-a²`, and `-a² - x'²` in the last stage. With gamma 0.9 the best mean return is
    -0.072776; if each stage looks only at its own reward, it is -0.135.
    """

    observation_space = spaces.Dict(
        stage=spaces.Discrete(LAST_POINT_STAGE + 1), state=symmetric_box(4)
    )
    action_space = symmetric_box(1)
    max_steps = LAST_POINT_STAGE + 2  # never reached

    def reset(self, key: Tensor) -> State:
        return {"stage": torch.zeros_like(key), "state": random.uniform(key, (1,), -1.0, 1.0)}

    def observe(self, state: State) -> State:
        return state

    def step(self, state: State, action: Tensor, key: Tensor) -> tuple[State, Tensor, Tensor]:
        last = state["stage"] == LAST_POINT_STAGE
        x = state["state"] + action
        cost = action[0] * action[0] + torch.where(last, x[0] * x[0], 0.0)
        stage = (state["stage"] + 1).clamp(max=LAST_POINT_STAGE)
        return {"stage": stage, "state": x}, -cost, last
