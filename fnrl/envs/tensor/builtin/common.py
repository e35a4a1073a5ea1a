"""Pieces that several built-in environments use."""

import math

import numpy as np
from gymnasium import spaces
from torch import Tensor


def symmetric_box(*limits: float) -> spaces.Box:
    """Float32 vectors whose entry `i` lies within `±limits[i]`."""
    high = np.array(limits, np.float32)
    return spaces.Box(-high, high)


def wrap_angle(angle: Tensor) -> Tensor:
    """The same direction, between -pi and pi."""
    return angle - math.tau * (angle * (1 / math.tau)).round()
