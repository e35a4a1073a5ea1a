"""`Call`s for measuring: one that times another, and one that runs a lone member without vmap."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fnrl.core.call import Call, direct
from fnrl.core.tree import leaves, tree_map
from fnrl.engine.phase import phase_name


@dataclass
class Usage:
    """A phase's time, and how often it ran, counting each member and each step of a scan."""

    seconds: float = 0.0
    runs: int = 0


class Stopwatch:
    """Times the phases that `call` runs, while `running`. `call` may be replaced at any time."""

    def __init__(self, call: Call, device: torch.device) -> None:
        self.call, self.device = call, device
        self.running = False
        self.usage: dict[str, Usage] = defaultdict(Usage)

    def __call__(self, phase: Callable[..., Any], *args: Any) -> Any:
        return self._timed(self.call, phase, args, 1)

    def step(self, phase: Callable[..., Any], *args: Any, where: Tensor | None = None) -> Any:
        return self._timed(self.call.step, phase, args, 1, where=where)

    def scan(self, phase: Callable[..., Any], *args: Any, where: Tensor | None = None) -> Any:
        steps = args[1] if isinstance(args[1], int) else leaves(args[1])[0].shape[1]
        return self._timed(self.call.scan, phase, args, steps, where=where)

    def any(self, flag: Tensor) -> bool:
        return self.call.any(flag)

    def _timed(self, method: Any, phase: Any, args: Any, steps: int, **mask: Any) -> Any:
        if not self.running:
            return method(phase, *args, **mask)
        name, where = phase_name(phase), mask.get("where")
        usage = self.usage[name]
        usage.runs += steps * (len(leaves(args)[0]) if where is None else int(where.sum()))
        with torch.profiler.record_function(name):
            start = now(self.device)
            result = method(phase, *args, **mask)
            usage.seconds += now(self.device) - start
        return result


class Alone:
    """Plain eager PyTorch for a shard of one member."""

    def __call__(self, phase: Callable[..., Any], *args: Any) -> Any:
        return tree_map(torch.clone, _alone(direct, phase, args))

    def step(self, phase: Callable[..., Any], *args: Any, where: Tensor | None = None) -> Any:
        return _alone(direct.step, phase, args, **_mask(where))

    def scan(self, phase: Callable[..., Any], *args: Any, where: Tensor | None = None) -> Any:
        return _alone(direct.scan, phase, args, **_mask(where))

    def any(self, flag: Tensor) -> bool:
        return direct.any(flag)


def now(device: torch.device) -> float:
    """The time, once the device has finished its work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def _mask(where: Tensor | None) -> dict[str, Tensor]:
    return {} if where is None or where.all() else {"where": where[0]}


def _alone(method: Any, phase: Any, args: Any, **mask: Tensor) -> Any:
    member = tree_map(lambda x: x[0] if isinstance(x, Tensor) else x, args)
    return tree_map(lambda x: x[None], method(phase, *member, **mask))
