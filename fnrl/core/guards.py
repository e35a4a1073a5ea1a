"""Checks each index and integer divisor of the user's code, and puts a safe one in place of a bad.

This happens above `vmap`, whose own rules add offsets to indices, so every backend runs the same
checks. None ever sees a bad index, which on a GPU would end the process's use of it.
"""

import math
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial, wraps
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fnrl.core.checks import Checks, running
from fnrl.core.errors import FnrlError
from fnrl.core.ordinary.autograd import keeps_its_rule
from fnrl.core.ordinary.mode import ordinary_torch
from fnrl.core.torch_private import function_modes, untracked
from fnrl.core.user_code import is_fnrls, line_within, user_line

Out = TypeVar("Out")
_LAYERS = str(Path(torch.nn.modules.__file__).parent)
_BY_ZERO = "an integer is divided by zero"
_CASTS = {"long", "int", "short", "char", "byte", "to", "type", "type_as", "as_tensor"}


def checked(checks: Checks, function: Callable[..., Out], *args: Any) -> tuple[Out, Tensor | None]:
    """`function(*args)` for one member, and the code of its checks if it made any."""
    is_covered = not checks.guarded or any(isinstance(m, _Guards) for m in function_modes())
    with checks, nullcontext() if is_covered else _Guards(), ordinary_torch(checks.guarded):
        result = function(*args)
    return result, checks.code()


class _Site:
    """One call of an operator."""

    def __init__(self, checks: Checks, name: str) -> None:
        self._checks, self._name = checks, name

    def index(self, index: Any, size: int, wraps: bool = False, ignored: int | None = None) -> Any:
        """`index`, with 0 wherever it is out of range. If it `wraps`, -1 is the last."""
        if not _is_whole(index) or not index.numel() or size < 1:
            return index
        wrong = (index.long() < -size * wraps) | (index.long() >= size)
        wrong = wrong if ignored is None else wrong & (index.long() != ignored)
        self._checks.fail_where(wrong, self._out_of_range(size, wraps))
        return index.masked_fill(wrong, 0)

    def listed(self, index: Any, size: int) -> None:
        """Check a list or an array of indices, which is the same for every member."""
        numbers = np.asarray(index)
        if numbers.dtype.kind == "i" and ((numbers < -size) | (numbers >= size)).any():
            raise FnrlError(user_line() + self._out_of_range(size, True))

    def divisor(self, dividend: Any, divisor: Any) -> Any:
        """`divisor`, with 1 in place of 0 if both are integers."""
        if not all(isinstance(x, int) or _is_whole(x, booleans=True) for x in (dividend, divisor)):
            return divisor
        if isinstance(divisor, Tensor):
            self._checks.fail_where(wrong := divisor == 0, _BY_ZERO)
            return divisor.masked_fill(wrong, 1)
        if divisor == 0:
            always = dividend.new_ones((), dtype=torch.bool)
            self._checks.fail_where(always, _BY_ZERO)
        return divisor or 1

    def _out_of_range(self, size: int, wraps: bool) -> str:
        name = "x[index]" if self._name.startswith("__") else self._name
        return f"an index is out of range in {name}, which takes {-size * wraps} to {size - 1}"


def _is_whole(x: Any, booleans: bool = False) -> bool:
    if not isinstance(x, Tensor) or x.is_floating_point() or x.is_complex():
        return False
    return booleans or x.dtype != torch.bool


Arguments = dict[str, Any]


def _along(site: _Site, given: Arguments) -> Arguments:
    dim = given["dim" if "dim" in given else "axis"]
    return {"index": site.index(given["index"], (given["input"].shape or (1,))[dim])}


def _filled(site: _Site, given: Arguments) -> Arguments:
    """`vmap` would let a negative index fill the previous member."""
    size = (given["input"].shape or (1,))[given["dim"]]
    return {"index": site.index(given["index"], size, wraps=True) % max(size, 1)}


def _flat(site: _Site, given: Arguments) -> Arguments:
    return {"index": site.index(given["index"], given["input"].numel(), wraps=True)}


def _taken_along(site: _Site, given: Arguments) -> Arguments:
    """With a `dim`, torch takes every index modulo the size."""
    if given.get("dim", given.get("axis")) is not None:
        return {}
    return {"indices": site.index(given["indices"], given["input"].numel())}


def _embedded(site: _Site, given: Arguments) -> Arguments:
    """`torch.embedding` and `functional.embedding` take their two tensors in opposite orders."""
    names = [name for name in ("input", "weight", "indices") if name in given]
    index, table = sorted(names, key=lambda name: given[name].is_floating_point())[:2]
    return {index: site.index(given[index], len(given[table]))}


def _classes(ignored: int | None, site: _Site, given: Arguments) -> Arguments:
    classes = given["input"].shape[:2][-1]
    ignored = given.get("ignore_index", ignored)
    return {"target": site.index(given["target"], classes, ignored=ignored)}


def _unpooled(axes: int, site: _Site, given: Arguments) -> Arguments:
    """An index is a place in one channel of the output, flattened."""
    kernel, stride, padding = given["kernel_size"], given["stride"], given["padding"]
    steps = np.subtract(given["input"].shape[-axes:], 1)
    shape = given["output_size"] or steps * (stride or kernel) + kernel - np.multiply(2, padding)
    return {"indices": site.index(given["indices"], int(math.prod(shape[-axes:])))}


def _subscript(site: _Site, given: Arguments) -> Arguments:
    key, shape = given["indices"], given["input"].shape
    is_many = isinstance(key, tuple) or (
        isinstance(key, list) and any(isinstance(part, Tensor | slice) for part in key)
    )
    parts = [*key] if is_many else [key]
    dim = 0
    for place, part in enumerate(parts):
        if part is Ellipsis:
            dim = len(shape) - sum(map(_axes_taken, parts[place + 1 :]))
        elif not _is_mask(part) and 0 <= dim < len(shape):
            if isinstance(part, Tensor):
                # Torch would read a scalar that `grad` has wrapped, though `vmap` batches it.
                parts[place] = untracked(site.index(part, shape[dim], wraps=True))
            elif _is_listed(part):
                site.listed(part, shape[dim])
        dim += _axes_taken(part)
    return {"indices": (tuple if isinstance(key, tuple) else list)(parts) if is_many else parts[0]}


def _is_listed(part: Any) -> bool:
    if isinstance(part, list | tuple):
        return all(isinstance(x, int | np.integer | np.bool_) or _is_listed(x) for x in part)
    return isinstance(part, np.ndarray | range)


def _is_mask(part: Any) -> bool:
    if isinstance(part, Tensor):
        return part.dtype in (torch.bool, torch.uint8)
    return (isinstance(part, bool) or _is_listed(part)) and np.asarray(part).dtype == bool


def _axes_taken(part: Any) -> int:
    if part is None or part is Ellipsis:
        return 0
    return np.ndim(part) if _is_mask(part) else 1


def _divided(site: _Site, given: Arguments) -> Arguments:
    return {"other": site.divisor(given["input"], given["other"])}


def _divided_if_rounded(site: _Site, given: Arguments) -> Arguments:
    return _divided(site, given) if given.get("rounding_mode") else {}


Guard = Callable[[_Site, Arguments], Arguments]
"""From an operator's arguments by name, to those that replace some of them."""

_TABLE: Sequence[tuple[str, str, Guard]] = (
    ("gather scatter scatter_add scatter_reduce", "input dim index", _along),
    ("index_select index_add index_copy index_reduce", "input dim index", _along),
    ("index_fill", "input dim index", _filled),
    ("take put", "input index", _flat),
    ("take_along_dim", "input indices dim", _taken_along),
    ("embedding embedding_bag", "input weight", _embedded),
    ("nll_loss cross_entropy", "input target weight _ ignore_index", partial(_classes, -100)),
    ("multi_margin_loss", "input target", partial(_classes, None)),
    ("multilabel_margin_loss", "input target", partial(_classes, -1)),
    *((f"max_unpool{n}d", "input indices kernel_size", partial(_unpooled, n)) for n in (1, 2, 3)),
    ("__getitem__ __setitem__ index_put", "input indices", _subscript),
    ("floor_divide remainder fmod __floordiv__ __ifloordiv__", "input other", _divided),
    ("__mod__ __imod__", "input other", _divided),
    ("__rfloordiv__ __rmod__", "other input", _divided),
    ("div divide", "input other", _divided_if_rounded),
)
_GUARDS = {
    name + in_place: (parameters.split(), guard)
    for names, parameters, guard in _TABLE
    for name in names.split()
    for in_place in ("", "_")
}


class _Guards(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").partition(".")[0], kwargs or {}
        if name == "custom_function_call":
            if keeps_its_rule(args[0]):
                return func(_guarded_function(args[0]), *args[1:], **kwargs)
            with self, ordinary_torch():  # it was called through an alias
                return args[0].apply(*args[1:], **kwargs)
        if name == "register_hook" and len(args) == 2:
            return func(args[0], _guarded(args[1], ordinary_torch))
        if func is torch.autograd.grad:  # a GPU's own thread would not see the running checks
            with torch.autograd.set_multithreading_enabled(False):
                return func(*args, **kwargs)
        if name not in _GUARDS and name not in _CASTS:
            return func(*args, **kwargs)
        if (checks := running.get()) is None or not _is_the_users(checks):
            return func(*args, **kwargs)
        if name in _CASTS:
            result, source = func(*args, **kwargs), args[0] if args else None
            if _is_whole(result) and isinstance(source, Tensor) and source.is_floating_point():
                checks.note_cast(source)
            return result
        parameters, guard = _GUARDS[name]
        try:
            safe = guard(_Site(checks, name), dict(zip(parameters, args, strict=False)) | kwargs)
        except (AttributeError, LookupError, TypeError):
            safe = {}  # torch has the better words for a malformed call
        args = [*map(safe.get, parameters, args), *args[len(parameters) :]]
        return func(*args, **{key: safe.get(key, x) for key, x in kwargs.items()})


class _Refusals(Checks):
    def fail_where(self, *_: Any, **__: Any) -> None:
        raise FnrlError(
            f"{user_line()}this cannot be checked for each member, since torch runs the Function "
            "beneath vmap; give it no vmap or jvp method"
        )


def _guarded(function: Callable[..., Out], context: Callable[[], Any]) -> Callable[..., Out]:
    """For code that torch calls back, which it does with every mode turned off."""

    @wraps(function)
    def run(*args: Any, **kwargs: Any) -> Out:
        with _Guards(), context():
            return function(*args, **kwargs)

    return run


def _guarded_function(function: Any) -> type:
    """An `autograd.Function` whose `backward` is checked. Its `forward` runs beneath `vmap`."""
    methods = {"backward": _guarded(function.backward, ordinary_torch)}
    if not is_fnrls(function):
        names = ["forward", *["vmap"] * (function.vmap is not torch.autograd.Function.vmap)]
        methods |= {n: _guarded(getattr(function, n), partial(_Refusals, {})) for n in names}
    return type(function.__name__, (function,), {n: staticmethod(f) for n, f in methods.items()})


def _is_the_users(checks: Checks) -> bool:
    """Whether their code is behind the running call. fnrl's own indices need no check."""
    if line_within(checks.root):
        return True
    # A network may be made only of torch's own layers.
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code is checks.root:
            break
        if frame.f_code.co_filename.startswith(_LAYERS):
            return True
    return False
