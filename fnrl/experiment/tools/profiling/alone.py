"""The `Call` that a profile compares with: one member in plain PyTorch."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fnrl.core.call import direct, overwriting
from fnrl.core.tree import tree_map
from fnrl.engine.eager import apart_from


class Alone:
    """Runs a shard of one member with no `vmap`.

    Attributes:
        overhead: the seconds spent removing and adding the member axis.
    """

    def __init__(self) -> None:
        self.overhead = 0.0

    def __call__(self, phase: Callable[..., Any], *args: Any) -> Any:
        return tree_map(torch.clone, self._run(direct, phase, args))

    def step(self, phase: Callable[..., Any], *args: Any, where: Tensor | None = None) -> Any:
        result = self._run(direct.step, overwriting(phase, where), args, **_mask(where))
        return apart_from(args[1:], result)

    def scan(self, phase: Callable[..., Any], *args: Any, where: Tensor | None = None) -> Any:
        return apart_from(args[1:], self._run(direct.scan, phase, args, **_mask(where)))

    def any(self, flag: Tensor) -> bool:
        return direct.any(flag)

    def _run(self, method: Any, phase: Any, args: Any, **mask: Tensor) -> Any:
        began = time.process_time()
        member = tree_map(lambda x: x[0] if isinstance(x, Tensor) else x, args)
        entered = time.process_time()
        result = method(phase, *member, **mask)
        left = time.process_time()
        result = tree_map(lambda x: x[None], result)
        self.overhead += entered - began + time.process_time() - left
        return result


def _mask(where: Tensor | None) -> dict[str, Tensor]:
    return {} if where is None or where.all() else {"where": where[0]}
