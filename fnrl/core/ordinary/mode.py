"""Puts the forms in place of torch's functions, only while the user's code runs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fnrl.core.ordinary import (  # noqa: F401  (they add forms)
    attention,
    autograd,
    draws,
    formulas,
    gamma,
    linalg,
    validation,
    writes,
)
from fnrl.core.ordinary.forms import FORMS
from fnrl.core.torch_private import function_modes


@contextmanager
def ordinary_torch(wanted: bool = True) -> Iterator[None]:
    """It costs microseconds for each call of torch, so fnrl's own code goes without."""
    if not wanted or any(isinstance(mode, _Mode) for mode in function_modes()):
        yield
    else:
        with _Mode(), autograd.any_function(ordinary_torch):
            yield


@contextmanager
def seeded(key: Tensor) -> Iterator[None]:
    """Meanwhile, torch's own random functions and distributions draw from `key`."""
    with ordinary_torch(), draws.drawing_from(key, "seeded"):
        yield


def _opened(function: Any) -> Callable[..., Any]:
    """A copy of a function of torch's that shows a mode the calls within it, and not itself."""
    tests = [name for name in function.__globals__ if name.startswith("has_torch_function")]
    names = function.__globals__ | dict.fromkeys(tests, lambda *_: False)
    return FunctionType(function.__code__, names, argdefs=function.__defaults__)


_OPENED = {
    function: _opened(function)
    for function in (
        functional.multi_head_attention_forward,
        functional.gumbel_softmax,
        functional.gaussian_nll_loss,
    )
}


class _Mode(TorchFunctionMode):
    """That a mode is on also keeps torch's transformers from their fused operators."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _OPENED:
            with self:
                return _OPENED[func](*args, **kwargs)
        if func in FORMS and (result := FORMS[func](*args, **kwargs)) is not NotImplemented:
            return result
        return func(*args, **kwargs)
