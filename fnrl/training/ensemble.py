"""`fnrl.ensemble`: one member's update, or any pure function, for stacked members."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from fnrl.algorithms.base import Algorithm
from fnrl.core.call import Call
from fnrl.core.errors import FnrlError
from fnrl.core.tree import leaves, tree_map
from fnrl.engine.calls import check_compile, check_speed_of, checked_precision, make_call
from fnrl.engine.compiled import expect_changes
from fnrl.engine.precision import phases_in
from fnrl.nets.module import refuse_shared_draws
from fnrl.training.donation import updated


def ensemble(
    target: Algorithm | Callable[..., Any],
    *,
    compile: bool | str = True,
    donate: bool = False,
    precision: str | torch.dtype = "float32",
) -> Callable[..., Any]:
    """The batched form of `target`. Every tensor in and out has a leading member axis.

    Args:
        target: an algorithm, which gives `update(state, batch, noise)`; or a pure function
            of trees of tensors. It is compiled at its first call with each set of shapes.
        compile: False runs the same code eagerly; "inductor" always uses `torch.compile`.
        donate: let an algorithm's update overwrite the state that it is given, to save a copy.
        precision: as in `train`, but for all of `target`.
    """
    if not isinstance(target, Algorithm) and (not callable(target) or isinstance(target, type)):
        raise FnrlError(
            f"ensemble takes an algorithm, such as PPO(), or a function; got {target!r}"
        )
    check_compile(compile, device=None)
    name, is_checked = checked_precision(precision), False

    @cache
    def call_on(device: torch.device) -> Call:
        call = make_call(compile, device)
        check_speed_of(name, compile, device)
        return call

    @phases_in(name)
    def batched(*args: Any) -> Any:
        nonlocal is_checked
        call = call_on(_shared_device(args))
        expect_changes(call)
        if not is_checked:
            refuse_shared_draws(args)
            is_checked = True
        if not isinstance(target, Algorithm):
            return call(target, *args)
        state, batch, noise = args
        state = state if donate else tree_map(torch.clone, state)
        return updated(target, call, state, batch, noise)

    return batched


def _shared_device(args: Any) -> torch.device:
    tensors = leaves(args)
    for leaf in tensors:
        if not isinstance(leaf, torch.Tensor):
            raise FnrlError(
                f"an ensemble takes trees of tensors, but got a {type(leaf).__name__}; "
                "bind fixed values with functools.partial"
            )
    widths = {tuple(leaf.shape[:1]) for leaf in tensors}
    if len(widths) != 1 or () in widths:
        raise FnrlError(
            "every tensor must lead with the same member axis, but the leading sizes are "
            f"{sorted(map(list, widths))}; build the arguments with fnrl.stack"
        )
    return tensors[0].device
