"""Any number of critics: which of them give the target, and how their values are combined.

With none of these settings it is the smallest value, of one critic or of twins.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fnrl.algorithms.common.critics import lowest_q, networks
from fnrl.core import random
from fnrl.core.errors import FnrlError
from fnrl.core.losses import call_with_settings
from fnrl.core.settings import added, added_value, choice, count, function_of, warn_unused
from fnrl.core.tree import stack, take
from fnrl.nets.modes import training
from fnrl.nets.module import moded_layer
from fnrl.nets.net import Net

MAX_CRITICS = 64  # each one is a part of the compiled code


@dataclass(frozen=True, kw_only=True)
class EnsembleSettings:
    critics: int | None = added(count(None, high=MAX_CRITICS))
    critic_subset: int | None = added(count(None, high=MAX_CRITICS))  # drawn for each target
    combine_targets: Callable[..., Tensor] | None = added(function_of("values", "key"))
    actor_q: str | None = added(choice("min", "mean", "first"))  # the value that the actor climbs
    target_mode: str | None = added(choice("eval", "train"))  # of critics that are not being fitted


def number(algo: Any, usual: int) -> int:
    return added_value(algo, "critics") or usual


def check_settings(algo: Any, usual: int) -> None:
    critics, subset = number(algo, usual), added_value(algo, "critic_subset") or 0
    if subset > critics:
        raise FnrlError(f"critic_subset is {subset}, but critics is {critics}; raise critics")
    if critics == 1:
        warn_unused(algo, "with one critic", "actor_q", "critic_subset")


def check_state(algo: Any, state: Any) -> None:
    if not moded_layer(state.critics):
        warn_unused(algo, "unless critic_network has a layer such as Dropout", "target_mode")


def needs_keys(algo: Any) -> bool:
    return any(added_value(algo, name) for name in ("critic_subset", "combine_targets"))


def target_q(algo: Any, state: Any, obs: Tensor, action: Tensor) -> Tensor:
    """`[B]`: the smallest of the targets' values, or what `combine_targets` makes of them."""
    critics, key = state.targets, state.critics[0].key
    if subset := added_value(algo, "critic_subset"):  # as in REDQ (Chen et al. 2021)
        order = random.permutations(random.fold_in(key, "subset"), 1, len(critics))[0]
        chosen = take(stack(critics), order[:subset])
        critics = tuple(take(chosen, place) for place in range(subset))
    with _mode(algo, critics, key, "target"):
        if (combine := added_value(algo, "combine_targets")) is None:
            return lowest_q(critics, obs, action)
        values = torch.stack([critic(obs, action) for critic in critics])
    value = call_with_settings(combine, state.settings, values, random.fold_in(key, "combine"))
    if not isinstance(value, Tensor) or value.shape != values.shape[1:]:
        got = f"shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise FnrlError(f"combine_targets must map values [critics, B] to [B]; it gave {got}")
    return value


def actor_q(algo: Any, state: Any, obs: Tensor, action: Tensor, usual: str) -> Tensor:
    """`[B]`: the value that the actor climbs. With a `critic_subset` the mean is usual."""
    how = added_value(algo, "actor_q") or ("mean" if added_value(algo, "critic_subset") else usual)
    critics = networks(state.critics)[: 1 if how == "first" else None]
    with _mode(algo, critics, state.critics[0].key, "actor"):
        if how == "mean":
            return torch.stack([critic(obs, action) for critic in critics]).mean(0)
        return lowest_q(critics, obs, action)


def _mode(algo: Any, critics: tuple[Net, ...], key: Tensor | None, use: str) -> Any:
    if added_value(algo, "target_mode") != "train" or key is None:
        return nullcontext()
    return training(critics, random.fold_in(key, use))
