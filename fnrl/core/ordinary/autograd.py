"""The uses of autograd that `torch.func` refuses: a plain `Function`, and `requires_grad_`."""

import copy
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from fnrl.core.errors import FnrlError
from fnrl.core.ordinary.forms import replaces
from fnrl.core.torch_private import is_tracked, set_requires_grad, transform_level
from fnrl.core.user_code import user_line

Within = Callable[[], AbstractContextManager[Any]]


@replaces(Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
def requiring_grad(x: Tensor, requires_grad: bool = True) -> Tensor:
    """The loss's own gradient then also records what `torch.autograd.grad` needs."""
    if not (requires_grad or x.requires_grad):
        return x
    if is_tracked(x):
        return set_requires_grad(x, requires_grad)
    if not requires_grad:
        return NotImplemented
    raise FnrlError(
        f"{user_line()}requires_grad can be set only on a tensor that a loss has made; "
        "there use x.clone().requires_grad_(), and elsewhere torch.func.grad"
    )


class _Context:
    """The `ctx` that a user's `Function` gets."""

    saved_tensors: tuple[Any, ...] = ()
    constants: tuple[Tensor, ...] = ()
    needs_input_grad: tuple[bool, ...] = ()

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self.constants = tensors

    def set_materialize_grads(self, _: bool) -> None:
        """A gradient of zeros means what None would."""

    def mark_dirty(self, *_: Tensor) -> None:
        raise FnrlError(f"{user_line()}a Function cannot write to its input; return a new tensor")


def _applied(function: Any, within: Within, *args: Any, **kwargs: Any) -> Any:
    """Runs `forward` as ordinary code, and then attaches `backward` to its results."""
    context = _Context()
    context.needs_input_grad = tuple(isinstance(x, Tensor) for x in args)
    with torch.no_grad():
        if function.setup_context is Function.setup_context:
            result = function.forward(context, *args, **kwargs)
        else:
            bound = inspect.signature(function.forward).bind(*args, **kwargs)
            bound.apply_defaults()
            args, result = bound.args, function.forward(*bound.args)
            function.setup_context(context, args, result)
    outputs = result if isinstance(result, tuple) else (result,)
    named = {name: x for name, x in vars(context).items() if isinstance(x, Tensor)}
    kept = (*context.saved_tensors, *named.values())
    ins, outs = len(args), len(outputs)
    # A saved output is the attached one, so that a second derivative passes through it.
    from_output = [next((i for i, y in enumerate(outputs) if y is x), None) for x in kept]
    is_constant = [any(y is x for x in context.constants) for y in outputs]

    class Attached(Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(*given: Any) -> tuple[Any, ...]:
            return (*(y.clone() for y in given[ins : ins + outs]),)

        @staticmethod
        def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
            pairs = zip(inputs[ins + outs :], from_output, strict=True)
            ctx.save_for_backward(*(x if i is None else output[i] for x, i in pairs))

        @staticmethod
        def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
            restored, count = copy.copy(context), len(context.saved_tensors)
            restored.saved_tensors = ctx.saved_tensors[:count]
            restored.needs_input_grad = ctx.needs_input_grad[:ins]
            vars(restored).update(zip(named, ctx.saved_tensors[count:], strict=True))
            with within():  # unwrapped from `once_differentiable`, which sets requires_grad
                found = inspect.unwrap(function.backward)(restored, *grads)
            found = found if isinstance(found, tuple) else (found,)
            return (*found[:ins], *[None] * (outs + len(kept)))

    attached = Attached.apply(*args, *(y.detach() for y in outputs), *kept)
    attached = [y.detach() if fixed else y for y, fixed in zip(attached, is_constant, strict=True)]
    return (*attached,) if isinstance(result, tuple) else attached[0]


def keeps_its_rule(function: Any) -> bool:
    """Whether torch must run it. Otherwise its `forward` runs as ordinary code, and is checked."""
    is_library = function.__module__.startswith(("fnrl.", "torch."))
    needs_torch = is_library or function.jvp is not Function.jvp
    return function.vmap is not Function.vmap or (function.generate_vmap_rule and needs_torch)


_TORCHS_APPLY = vars(Function)["apply"]
_lock = threading.Lock()
_threads: list[int] = []  # those within `any_function`, once for each time


@contextmanager
def any_function(within: Within) -> Iterator[None]:
    """Meanwhile, a `Function` needs no rule for `vmap`. Its `backward` runs `within()`.

    No mode sees a call of `Function.apply`, so it is replaced, and put back by the last to leave.
    """

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if keeps_its_rule(cls) or not transform_level() or threading.get_ident() not in _threads:
            return _TORCHS_APPLY.__func__(cls, *args, **kwargs)
        return _applied(cls, within, *args, **kwargs)

    with _lock:
        _threads.append(threading.get_ident())
        Function.apply = classmethod(apply)  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        with _lock:
            _threads.remove(threading.get_ident())
            if not _threads:
                Function.apply = _TORCHS_APPLY  # type: ignore[method-assign]
