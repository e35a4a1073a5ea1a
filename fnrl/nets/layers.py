"""The torch functions behind Dropout, BatchNorm and spectral normalisation, in a form that vmaps.

Random numbers come from keys. A buffer that is written to is always a copy.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fnrl.core import random
from fnrl.core.errors import FnrlError
from fnrl.core.gradients import stop_gradient

NextKey = Callable[[], Tensor]


def _dropout(
    shared_axes: int,
    next_key: NextKey,
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
) -> Tensor:
    """`x keep / (1 - p)`, with one draw for all positions along the last `shared_axes`."""
    if not training or p == 0:
        return input
    fewest = 2 * (shared_axes == 2 and input.ndim == 3)
    axes = min(input.ndim, max(input.ndim - shared_axes, fewest))
    keep = random.uniform(next_key(), (*input.shape[:axes], *[1] * (input.ndim - axes))) >= p
    dropped = torch.where(keep, input * (1 / (1 - p) if p < 1 else 0.0), 0.0)
    return input.copy_(dropped) if inplace else dropped


def _noise_like(draw: Callable[..., Tensor], next_key: NextKey, input: Tensor) -> Tensor:
    return draw(next_key(), input.shape).to(input.dtype)


def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`weight (x - mean) / sqrt(variance + eps) + bias`, for each channel of `[B, C, ...]`.

    In training the moments are the batch's, and the running ones move `momentum` of the way to its
    mean and its unbiased variance (Ioffe and Szegedy 2015).
    """
    x, mean, variance = input.movedim(1, -1), running_mean, running_var
    if training:
        axes, count = tuple(range(x.ndim - 1)), x[..., 0].numel()
        if count < 2:
            raise FnrlError("BatchNorm cannot learn from a single row; raise batch_size")
        mean = x.mean(axes)
        variance = (x - mean).square().mean(axes)
        for running, new in ((running_mean, mean), (running_var, variance * count / (count - 1))):
            if running is not None:
                running.copy_(running + momentum * (stop_gradient(new) - running))
    assert mean is not None and variance is not None
    scale = (variance + eps).rsqrt()
    x = (x - mean) * (scale if weight is None else scale * weight)
    return (x if bias is None else x + bias).movedim(-1, 1)


def _normalize(*args: Any, out: Tensor | None = None, **kwargs: Any) -> Tensor:
    unit = functional.normalize(*args, **kwargs)
    return unit if out is None else out.copy_(unit)


_RANDOM: dict[Any, Callable[..., Tensor]] = {
    functional.dropout: partial(_dropout, 0),
    functional.dropout1d: partial(_dropout, 1),
    functional.dropout2d: partial(_dropout, 2),
    functional.dropout3d: partial(_dropout, 3),
    torch.rand_like: partial(_noise_like, random.uniform),
    torch.randn_like: partial(_noise_like, random.normal),
}
_OTHERS: dict[Any, Callable[..., Tensor]] = {
    functional.batch_norm: _batch_norm,
    functional.normalize: _normalize,
    torch.vdot: lambda a, b: (a * b).sum(),
}
_POWER_ITERATION = (torch.mv, functional.normalize, Tensor.clone, Tensor.t, Tensor.H.__get__)  # type: ignore[attr-defined]


class PureLayers(TorchFunctionMode):
    def __init__(self, next_key: NextKey) -> None:
        super().__init__()
        self._next_key, self._has_grad = next_key, torch.is_grad_enabled()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _RANDOM:
            return _RANDOM[func](self._next_key, *args, **(kwargs or {}))
        if func in _POWER_ITERATION and self._has_grad and not torch.is_grad_enabled():
            with torch.enable_grad():  # `no_grad` would also hide it from a gradient of the update
                args = [stop_gradient(x).clone() if isinstance(x, Tensor) else x for x in args]
                return self.__torch_function__(func, types, args, kwargs)
        return _OTHERS.get(func, func)(*args, **(kwargs or {}))
