"""What both compilers do with each aten operator of a phase before they record it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fnrl.core.errors import FnrlError
from fnrl.core.torch_private import (
    LAZY_ZEROS,
    LINALG_CHECK,
    DispatchMode,
    storage_id,
    written_arguments,
)
from fnrl.core.user_code import user_line

aten = torch.ops.aten
CHANGES_INPUT = "changes its input in place; make a new tensor, as in x = x - 1"
# The result of these is zero, whatever the other operand holds, if one of these operands is.
_ABSORBING = {aten.mul.Tensor: (0, 1), aten.div.Tensor: (0,)}


class Watcher(DispatchMode):
    """Refuses a write to an input, and gives forward-mode autograd real zeros.

    Torch's own zero tangents have no memory, and their arithmetic takes a detour over the `meta`
    device that neither tracer can follow. The real ones keep the rule that zero times anything,
    even infinity, is zero.
    """

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._inputs = {storage_id(tensor) for tensor in inputs}
        self._zeros: dict[int, Tensor] = {}  # kept alive, so that no other storage takes an id

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for tensor in written_arguments(func, args, kwargs):
            if storage_id(tensor) in self._inputs:
                raise FnrlError(f"{user_line()}compiled code {CHANGES_INPUT}")
            self._zeros.pop(storage_id(tensor), None)
        if func is LINALG_CHECK and args[1].startswith("torch.linalg.solve"):
            return None  # only a gradient's solve comes here, and a singular one gives NaN
        if func is LAZY_ZEROS:
            return self._known_zero(self.dispatch(aten.zeros.default, args, kwargs))
        result = self.dispatch(func, args, kwargs)
        if self._zeros and any(self._is_zero(args[i]) for i in _ABSORBING.get(func, ())):
            return self._known_zero(self.dispatch(aten.zeros_like.default, (result,), {}))
        return result

    def dispatch(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return operator(*args, **kwargs)

    def _known_zero(self, zeros: Tensor) -> Tensor:
        self._zeros[storage_id(zeros)] = zeros
        return zeros

    def _is_zero(self, operand: Any) -> bool:
        return isinstance(operand, Tensor) and storage_id(operand) in self._zeros
