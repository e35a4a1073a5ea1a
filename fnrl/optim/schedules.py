"""Schedules: functions of `remaining`, which falls from 1 to 0 over a run and then holds."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

Schedule = Callable[[Tensor], Tensor]

SCHEDULES: dict[str, Schedule] = {
    "constant": torch.ones_like,
    "linear": lambda remaining: remaining,
    "cosine": lambda remaining: 0.5 - 0.5 * torch.cos(math.pi * remaining),
}


def remaining(steps: Tensor, horizon: Tensor) -> Tensor:
    """`max(0, 1 - steps / horizon)`."""
    return (1 - steps / horizon).clamp(min=0.0)


def factor(schedule: str | Schedule, remaining: Tensor) -> Tensor:
    """The value of a named schedule, or of the user's own."""
    return (SCHEDULES[schedule] if isinstance(schedule, str) else schedule)(remaining)
