"""Two ways to find how far rounding may move the results of eager code."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fnrl.core.torch_private import is_view, written_arguments
from fnrl.core.tree import leaves, tree_map
from fnrl.engine.precision import rounded
from fnrl.engine.reproducible import tf32_is_asked_for
from fnrl.engine.watcher import Watcher

aten = torch.ops.aten
TF32_EPSILON, BFLOAT16_ERROR = 2.0**-10, 2.0**-9
_NARROW = (torch.float32, torch.float16, torch.bfloat16)
# These only move values, and their first operand may be all of replay.
_LOOKUPS = (aten.index, aten.index_select, aten.gather, aten.take, aten.index_put_)
# A GPU's code may round these even where the result is exact, as by multiplying by `1 / n`.
_APPROXIMATE = (aten.div, aten.mean, aten.reciprocal, aten.sqrt, aten.rsqrt, aten.pow)


class Float64Twin(Watcher):
    """Repeats each operator in float64. Indices and masks come from the code's own precision."""

    def __init__(self) -> None:
        super().__init__([])
        self._twins = WeakKeyDictionary[Any, Tensor]()  # of whole storages

    def precise(self, x: Tensor) -> Tensor:
        """What `x` would hold in float64."""
        return self._twin(x) if self._has_twin(x) else x.double() if _is_narrow(x) else x

    def dispatch(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        args = _promoted(operator, args, kwargs)
        if not _may_round(operator, args) and not (
            operator.overloadpacket in _LOOKUPS and self._has_twin(args[0])
        ):
            return operator(*args, **kwargs)
        written = written_arguments(operator, args, kwargs)
        if not all(map(_is_narrow, written)):
            return operator(*args, **kwargs)
        for x in written:
            self._twin(x)
        precise = _in_float64(operator, args, kwargs, self.precise)
        result = operator(*args, **kwargs)
        for x, wide in zip(leaves(result), precise, strict=False):
            if _is_narrow(x) and not written:
                self._twin(x).copy_(wide)
        return result

    def _has_twin(self, x: Tensor) -> bool:
        return _is_narrow(x) and x.untyped_storage() in self._twins

    def _twin(self, x: Tensor) -> Tensor:
        if (storage := x.untyped_storage()) not in self._twins:
            self._twins[storage] = x.as_strided([storage.nbytes() // x.itemsize], [1], 0).double()
        return self._twins[storage].as_strided(x.shape, x.stride(), x.storage_offset())


class RoughRounding(Watcher):
    """Moves each result that was rounded by up to `units` in its last place, at random.

    A sum's error is that of its terms, for which the size of a typical result stands in.
    `-units` moves each the other way, so one of the two crosses any threshold that is near.
    """

    def __init__(self, units: float, seed: int, device: torch.device) -> None:
        super().__init__([])
        self._units, self._generator = units, torch.Generator(device).manual_seed(seed)

    def dispatch(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        args = _promoted(operator, args, kwargs)
        result = operator(*args, **kwargs)
        if not _may_round(operator, args) or written_arguments(operator, args, kwargs):
            return result
        precise = _in_float64(operator, args, kwargs, Tensor.double)
        for x, wide in zip(leaves(result), precise, strict=False):
            if _is_narrow(x) and x.numel() and x.device.type == self._generator.device.type:
                size, epsilon = x.abs(), torch.finfo(x.dtype).eps
                if operator is rounded:  # the last bit of its input may send it the other way
                    epsilon = BFLOAT16_ERROR
                elif torch.Tag.pointwise not in operator.tags:
                    size = size + size.nanmedian()
                    epsilon = max(epsilon, TF32_EPSILON * tf32_is_asked_for())
                draw = torch.empty_like(x).uniform_(-1, 1, generator=self._generator)
                error = (self._units * epsilon * size * draw).nan_to_num(0, 0, 0)
                is_exact = (wide == x) & (operator.overloadpacket not in _APPROXIMATE)
                x.copy_(torch.where(is_exact, x, x + error))
        return result


def _is_narrow(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype in _NARROW


def _promoted(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Any]:
    """Integers as the floats that torch makes of them, as it does in `steps / total`."""
    has_floats = any(isinstance(x, Tensor) and x.is_floating_point() for x in leaves(args))
    if has_floats or torch.Tag.pointwise not in operator.tags:
        return args
    if written_arguments(operator, args, kwargs) or not _is_narrow(y := operator(*args, **kwargs)):
        return args
    return [x.to(y.dtype) if isinstance(x, Tensor) else x for x in args]


def _may_round(operator: Any, args: Sequence[Any]) -> bool:
    moves = is_view(operator) or torch.Tag.inplace_view in operator.tags
    return not (moves or operator.overloadpacket in _LOOKUPS) and any(map(_is_narrow, leaves(args)))


def _in_float64(
    operator: Any, args: Sequence[Any], kwargs: dict[str, Any], widen: Callable[[Tensor], Tensor]
) -> list[Any]:
    """The operator's results, or none if it has no such form."""

    def widened(x: Any) -> Any:
        is_dtype = isinstance(x, torch.dtype) and x in _NARROW
        return torch.float64 if is_dtype else widen(x) if _is_narrow(x) else x

    with suppress(RuntimeError):
        return leaves(operator(*tree_map(widened, args), **tree_map(widened, kwargs)))
    return []
