"""Copies of what a rollout changes in the loop state, to go back to if an environment fails."""

from collections.abc import Callable
from typing import Any

import torch

from fnrl.core.torch_private import copy_each
from fnrl.core.tree import leaves, tree_map
from fnrl.training.loop_state import LoopState


class Backup:
    """A recording keeps one loop state, so that walking its tree once is enough."""

    def __init__(self, part: Callable[[LoopState], Any]) -> None:
        self._part = part
        self._loop: LoopState | None = None
        self._leaves: tuple[list[torch.Tensor], list[torch.Tensor]] = [], []

    def of(self, loop: LoopState) -> Any:
        """A copy of that part of `loop`. The next call may overwrite it."""
        if loop is self._loop:
            copy_each(*self._leaves)
        else:
            part = self._part(loop)
            self._loop, self._copy = loop, tree_map(torch.clone, part)
            self._leaves = leaves(self._copy), leaves(part)
        return self._copy
