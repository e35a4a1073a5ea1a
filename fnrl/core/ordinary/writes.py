"""Writes in place that `vmap` would refuse, or would do for one member at a time."""

import dis
from functools import lru_cache, partial
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from fnrl.core.ordinary.forms import Form, caller, replaces
from fnrl.core.torch_private import vmap_positions
from fnrl.core.user_code import FNRL_DIRECTORY


def _own_for_each_member(make: Form, *args: Any, **kwargs: Any) -> Tensor:
    """All members would share a tensor such as `torch.zeros(n)`, and so none could write to it.

    It stays shared in code that writes to nothing, which may keep it for later or read it.
    """
    if not _writes_in_place(caller().f_code):
        return NotImplemented
    made = make(*args, **kwargs)
    if made.requires_grad or not (positions := vmap_positions(made.device)):
        return made
    each = sum(positions[1:], positions[0])
    return each.new_empty(made.shape, dtype=made.dtype).copy_(made)


@lru_cache(1024)
def _writes_in_place(code: CodeType) -> bool:
    """Whether the user's function has `x[i] = y`, `x += y` or a method such as `x.add_(y)`."""
    if code.co_filename.startswith(FNRL_DIRECTORY):
        return False
    return any(name.endswith("_") and not name.endswith("__") for name in code.co_names) or any(
        step.opname in ("STORE_SUBSCR", "STORE_SLICE")
        or (step.opname == "BINARY_OP" and step.argrepr.endswith("="))
        for step in dis.get_instructions(code)
    )


for _name in ("zeros", "ones", "empty", "full"):
    for _make in (getattr(torch, _name), getattr(torch, f"{_name}_like")):
        replaces(_make)(partial(_own_for_each_member, _make))
    replaces(_make := getattr(Tensor, f"new_{_name}"))(partial(_own_for_each_member, _make))
replaces(torch.eye)(partial(_own_for_each_member, torch.eye))


@replaces(torch.tensor)
def _start_of_a_sum(data: Any, **options: Any) -> Tensor:
    is_zero = isinstance(data, float) and data == 0
    return _own_for_each_member(torch.tensor, data, **options) if is_zero else NotImplemented


@replaces(Tensor.new)
def _new(x: Tensor, *sizes: Any, **options: Any) -> Tensor:
    shape = sizes[0] if sizes and isinstance(sizes[0], torch.Size) else sizes
    is_shape = sizes and all(isinstance(size, int) for size in shape)
    if not is_shape:
        return NotImplemented
    own = _own_for_each_member(x.new_empty, shape, **options)
    return x.new_empty(shape, **options) if own is NotImplemented else own


@replaces(Tensor.__setitem__)
def _set_where(x: Tensor, index: Any, value: Any) -> Any:
    """`x[mask] = number`, whose shapes do not depend on the mask's values."""
    is_mask = isinstance(index, Tensor) and index.dtype == torch.bool
    is_number = isinstance(value, int | float) or (isinstance(value, Tensor) and not value.ndim)
    if not (is_mask and is_number and index.shape == x.shape[: index.ndim]):
        return NotImplemented
    filled = value.to(x.dtype) if isinstance(value, Tensor) else torch.full_like(x, value)
    x.copy_(filled.where(index[(..., *[None] * (x.ndim - index.ndim))], x))
    return None


def _through_a_copy(pure: Form, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    result = pure(x.clone(), *args, **kwargs)  # a gradient may need the old values
    return x.copy_(result) if torch.can_cast(result.dtype, x.dtype) else NotImplemented


_WITHOUT_RULES = (
    "addcdiv addcmul addmm baddbmm clamp clip cumprod cumsum eq floor_divide fmod ge gt index_copy "
    "le lerp lt ne pow remainder scatter square tril triu"
)
for _name in _WITHOUT_RULES.split():
    replaces(getattr(Tensor, f"{_name}_"))(partial(_through_a_copy, getattr(Tensor, _name)))


@replaces(Tensor.fill_diagonal_)
def _fill_diagonal(x: Tensor, fill_value: float, wrap: bool = False) -> Tensor:
    if x.ndim != 2 or wrap:
        return NotImplemented
    x.diagonal().fill_(fill_value)
    return x
