"""Watches the tensor work that a function does between its phases, while it is recorded."""

import operator
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fnrl.core.tree import Static, nodes
from fnrl.engine.compiled import CompiledCall

_MASK_PHASES: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("__and__", "bitwise_and", "logical_and"), operator.and_),
    **dict.fromkeys(("__or__", "bitwise_or", "logical_or"), operator.or_),
    **dict.fromkeys(("__xor__", "bitwise_xor", "logical_xor"), operator.xor),
    **dict.fromkeys(("__invert__", "bitwise_not", "logical_not"), operator.invert),
}
_READS_NO_VALUE = {"shape", "dtype", "device", "ndim", "__len__", "size", "dim", "numel"}


class BetweenPhases(TorchFunctionMode):
    """Sees the work between phases. Masks are combined by phases, and anything else is noted.

    It is also the `Call` of the recorded function, and the phases themselves run outside the mode.

    Attributes:
        held: what the phases' arguments and results hold besides tensors: the classes of named
            tuples, and the values of `Static`s.
    """

    def __init__(self, compiled: CompiledCall) -> None:
        super().__init__()
        self.is_repeatable, self._call = True, compiled
        self.held: dict[Hashable, None] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in _MASK_PHASES and not kwargs and all(_is_mask(x, args[0]) for x in args):
            return self._call(_MASK_PHASES[name], *args)
        self.is_repeatable &= name in _READS_NO_VALUE
        return func(*args, **(kwargs or {}))

    def __call__(self, phase: Callable[..., Any], *args: Any) -> Any:
        return self._outside(self._call, phase, *args)

    def step(self, *args: Any, **keywords: Any) -> Any:
        return self._outside(self._call.step, *args, **keywords)

    def scan(self, *args: Any, **keywords: Any) -> Any:
        return self._outside(self._call.scan, *args, **keywords)

    def any(self, flag: Tensor) -> bool:
        return self._call.any(flag)  # the mode sees it read a value

    def _outside(self, method: Any, *args: Any, **keywords: Any) -> Any:
        self.__exit__(None, None, None)
        try:
            result = method(*args, **keywords)
            for node in nodes((args[1:], result)):
                if isinstance(node, tuple | Static):
                    held = node.value if isinstance(node, Static) else type(node)
                    self.held[held] = None
            return result
        finally:
            self.__enter__()


def _is_mask(x: Any, like: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype == torch.bool and x.ndim == 1 and len(x) == len(like)
