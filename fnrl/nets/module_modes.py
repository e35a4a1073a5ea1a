"""Puts a user's module in training mode or in evaluation mode, through its own methods."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

from torch import nn

_NAMES_OF_A_MODE = ("mode", "training", "is_training")


def set_mode(module: nn.Module, is_training: bool) -> None:
    """A part that the user put in evaluation mode stays so."""
    resting = [part for part in module.modules() if not part.training]
    _switch(module, is_training)
    for part in resting:
        if part.training and set(part.modules()) <= set(resting):
            _switch(part, is_training=False)
        part.training = False


@contextmanager
def in_mode(module: nn.Module, is_training: bool) -> Iterator[None]:
    """Afterwards, whatever the change of mode assigned is put back."""
    parts = [(vars(part), dict(vars(part))) for part in module.modules()]
    assigned: list[tuple[dict[str, Any], dict[str, Any], str]] = []
    try:
        try:
            set_mode(module, is_training)
        finally:
            for now, was in parts:
                assigned += [(now, was, n) for n in now if n not in was or now[n] is not was[n]]
        yield
    finally:
        for now, was, name in assigned:
            now.update({name: was[name]}) if name in was else now.pop(name)


def has_own_switch(part: nn.Module) -> bool:
    """Whether it overrides how its mode is set."""
    return _has_own_eval(part) or (_overrides(part, "train") and _takes_a_mode(part.train))


def _switch(module: nn.Module, is_training: bool) -> None:
    """An agent's `train(batch)` or `eval(obs)` sets no mode, so torch's own stands in for it."""
    if is_training and _has_own_eval(module) and _parameters(module.train) == []:
        module.train()
        return
    with ExitStack() as stand_ins:
        for part in module.modules():
            if _overrides(part, "train") and not _takes_a_mode(part.train):
                stand_ins.enter_context(patch.object(part, "train", partial(nn.Module.train, part)))
        module.eval() if not is_training and _has_own_eval(module) else module.train(is_training)


def _overrides(part: nn.Module, name: str) -> bool:
    return getattr(getattr(part, name), "__func__", None) is not getattr(nn.Module, name)


def _has_own_eval(part: nn.Module) -> bool:
    return _overrides(part, "eval") and _parameters(part.eval) == []


def _takes_a_mode(train: Any) -> bool:
    return any(
        first.name in _NAMES_OF_A_MODE
        or isinstance(first.default, bool)
        or first.annotation in (bool, "bool")
        or first.kind is first.VAR_POSITIONAL
        for first in (_parameters(train) or [])[:1]
    )


def _parameters(method: Any) -> list[inspect.Parameter] | None:
    return [*inspect.signature(method).parameters.values()] if callable(method) else None
