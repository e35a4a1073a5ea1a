"""A case is a module whose `forward` gives a loss for a batch."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

ROWS, OBS, ACTIONS, CONTROLS, HIDDEN, STEPS = 12, 8, 4, 3, 16, 4
GAMMA = 0.97
CASES: dict[str, type[nn.Module]] = {}


class Batch(NamedTuple):
    """`ROWS` transitions, which also serve as `STEPS` steps of a few sequences."""

    obs: Tensor
    next_obs: Tensor
    action: Tensor  # one of `ACTIONS`
    control: Tensor  # `[CONTROLS]`, within (-1, 1)
    reward: Tensor
    done: Tensor  # 0.0 or 1.0
    log_prob: Tensor  # of the behaviour policy

    def in_time(self) -> "Batch":
        return Batch(*(x.reshape(STEPS, -1, *x.shape[1:]) for x in self))


def random_batch() -> Batch:
    return Batch(
        obs=torch.randn(ROWS, OBS),
        next_obs=torch.randn(ROWS, OBS),
        action=torch.randint(ACTIONS, (ROWS,)),
        control=torch.rand(ROWS, CONTROLS) * 1.9 - 0.95,
        reward=2 * torch.randn(ROWS),
        done=(torch.rand(ROWS) < 0.25).to(torch.get_default_dtype()),
        log_prob=-0.5 - torch.rand(ROWS),
    )


def case(cls: type[nn.Module]) -> type[nn.Module]:
    CASES[cls.__name__] = cls
    return cls


def mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, outputs))
