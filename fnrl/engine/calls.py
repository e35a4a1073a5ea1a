"""Chooses the `Call` for an ensemble."""

import torch

from fnrl.core.call import Call
from fnrl.engine.eager import Eager


def make_call(compile: bool | str, device: torch.device | str = "cpu") -> Call:
    if compile:
        raise NotImplementedError
    return Eager()
