"""How a loss, or another function that is passed as a setting, gets called.

Its first parameters take tensors. Any later one that is named like a swept setting receives
that setting. A keyword-only one with a float default declares a new swept setting:

    def my_loss(ratio, advantage, clip, *, beta=0.5): ...

A loss returns a scalar, or a scalar and a dict of metrics.
"""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor

from fnrl.core.errors import FnrlError, unknown
from fnrl.core.ordinary.mode import ordinary_torch
from fnrl.core.user_code import is_fnrls

Metrics = dict[str, Tensor]
Loss = Callable[..., Tensor | tuple[Tensor, Metrics]]

SYNONYMS = {"returns": "target"}  # for the built-in losses' names of their tensors


def _later_parameters(loss: Loss, inputs: int) -> list[inspect.Parameter]:
    """The parameters after the tensors, less those that a `partial` has already fixed."""
    signature = inspect.signature(loss)
    taken = {*signature.bind_partial(*range(inputs)).arguments}
    taken |= {*loss.keywords} if isinstance(loss, partial) else set()
    return [
        parameter
        for parameter in signature.parameters.values()
        if parameter.name not in taken
        and parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    ]


def declared_settings(
    name: str, loss: Loss, inputs: Sequence[str], existing: Collection[str]
) -> dict[str, float]:
    """The swept settings that a loss of the tensors `inputs` adds to `existing`, with defaults."""
    takes = f"{name} takes ({', '.join(inputs)})"
    try:
        parameters = _later_parameters(loss, len(inputs))
    except (TypeError, ValueError) as error:
        raise FnrlError(
            f"{name} must be a Python function of {len(inputs)} arguments, ({', '.join(inputs)}): "
            f"{error}"
        ) from None
    for given, taken in zip(inputs, inspect.signature(loss).parameters, strict=False):
        if SYNONYMS.get(taken, taken) in set(inputs) - {given}:
            raise FnrlError(f"{takes} in that order, so its {taken!r} would get {given}; swap them")
    for parameter in parameters:
        if parameter.name not in existing and parameter.default is parameter.empty:
            lacking = unknown("swept setting", parameter.name, existing)
            raise FnrlError(f"{takes}, and after those only settings: {lacking}")
    return {word: x for word, x in declarable(loss, inputs).items() if word not in existing}


def declarable(loss: Loss, inputs: Sequence[str]) -> dict[str, float]:
    """Its keyword-only parameters with float defaults. A function that does not fit has none."""
    with suppress(TypeError, ValueError):
        return {
            parameter.name: parameter.default
            for parameter in _later_parameters(loss, len(inputs))
            if parameter.kind is parameter.KEYWORD_ONLY and isinstance(parameter.default, float)
        }
    return {}


def refuse_lost_defaults(
    name: str, loss: Loss, inputs: Sequence[str], defaults: Mapping[str, Any]
) -> None:
    """A parameter with a default of its own, such as an expectile's `tau`, means something else."""
    for parameter in _later_parameters(loss, len(inputs)):
        word, default = parameter.name, parameter.default
        if word in defaults and default is not parameter.empty and default != defaults[word]:
            raise FnrlError(
                f"{name} has {word}={default!r}, but would get the setting {word!r} in its place; "
                "rename the parameter or fix it with functools.partial, or drop its default"
            )


def settings_taken(function: Callable[..., Any], inputs: int) -> set[str]:
    """The names of its parameters after the first `inputs`."""
    return {parameter.name for parameter in _later_parameters(function, inputs)}


def call_with_settings(
    function: Callable[..., Any], settings: Mapping[str, Tensor], *inputs: Any
) -> Any:
    names = settings_taken(function, len(inputs)) & settings.keys()
    with ordinary_torch(not is_fnrls(function)):
        return function(*inputs, **{name: settings[name] for name in sorted(names)})


def call_loss(loss: Loss, settings: Mapping[str, Tensor], *inputs: Any) -> tuple[Tensor, Metrics]:
    """The loss's value `[]` and its own metrics, if any."""
    result = call_with_settings(loss, settings, *inputs)
    value, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    label = getattr(loss, "__name__", "a loss")
    if not isinstance(value, Tensor) or value.ndim != 0:
        got = f"shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise FnrlError(f"{label} must return a scalar tensor, such as a mean; got {got}")
    if not isinstance(metrics, dict) or not all(isinstance(m, Tensor) for m in metrics.values()):
        raise FnrlError(f"the metrics that {label} returns must be a dict of tensors")
    return value, metrics
