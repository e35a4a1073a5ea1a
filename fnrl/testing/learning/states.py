"""Finds and changes the parts of a state, whatever its fields are called."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fnrl.core import random
from fnrl.core.tree import flatten, from_named, named_leaves, tree_map
from fnrl.data.normalizers import Experience
from fnrl.nets.module import learned_weights
from fnrl.nets.net import Net, Weights, is_net, named_nets, nets_in
from fnrl.optim.learner import Learner, is_learner, learned, named_learners
from fnrl.testing.learning.roles import has_word

LATE = 2**10 * 3**2 * 5**5 * 7 * 10  # any schedule has run out, and most periods divide it


def map_nets(change: Callable[[str, Net], Net], state: Any) -> Any:
    parts = named_leaves(state, is_net).items()
    return flatten(state, is_net)[1].unflatten([change(p, x) if is_net(x) else x for p, x in parts])


def map_experience(change: Callable[..., Experience], state: Any, *others: Any) -> Any:
    """A multi-task state has one for each task."""
    trees = (each.experience for each in (state, *others))
    changed = tree_map(change, *trees, is_leaf=lambda part: isinstance(part, Experience))
    return state._replace(experience=changed)


def shaken(state: Any, key: Tensor, paths: Any = None, size: float = 0.05) -> Any:
    """With noise on the weights of the networks at `paths`, or of all."""

    def shake(path: str, net: Net) -> Net:
        if paths is not None and path not in paths:
            return net
        moved = {
            name: x + size * random.normal(random.fold_in(key, path + name), x.shape)
            for name, x in learned_weights(net).items()
        }
        return replace(net, weights=net.weights | moved)

    return map_nets(shake, state)


def raised(state: Any, paths: Any) -> Any:
    """With 0.4 added to the learners at `paths` that hold no network, such as a log-std."""
    parts = named_leaves(state, is_learner)
    for path in (path for path in paths if path in parts and not nets_in(parts[path])):
        parts[path] = parts[path]._replace(params=tree_map(lambda x: x + 0.4, parts[path].params))
    return flatten(state, is_learner)[1].unflatten(parts.values())


def numbers_in(state: Any) -> dict[str, Tensor]:
    """The floating-point scalars that belong to no network, learner or normaliser."""
    parts = named_leaves(state, lambda part: isinstance(part, Learner | Net | Experience))
    return {
        p: x
        for p, x in parts.items()
        if torch.is_tensor(x) and x.is_floating_point() and not x.ndim
    }


def with_leaves(state: Any, changes: dict[str, Tensor]) -> Any:
    return from_named(state, named_leaves(state) | changes)


def is_learned(state: Any, path: str) -> bool:
    return any(path.startswith(f"{name}.params") for name in named_learners(state))


def learner_nets(state: Any) -> dict[str, Net]:
    return {path: net for path, net in named_nets(state).items() if is_learned(state, path)}


def short(path: str) -> str:
    """A network's path as a user writes it."""
    return "state." + path.replace(".params", "")


def late(state: Any, count: int = LATE) -> Any:
    """With each count of steps or updates at `count`."""

    def ahead(part: Any) -> Any:
        is_count = not is_learner(part) and part.dtype in (torch.int32, torch.int64)
        is_count = is_count and part.shape == state.experience.steps.shape
        return torch.full_like(part, count) if is_count else part

    return tree_map(ahead, state, is_leaf=is_learner)


def temperatures(state: Any) -> dict[str, Tensor]:
    """The learned weights of an entropy bonus, or their logs."""
    return {
        path: learner.params
        for path, learner in named_learners(state).items()
        if isinstance(learner.params, Tensor) and has_word(path, "alpha|temp|temperature|ent\\w*")
    }


def weights_of(part: Learner | Net) -> Weights:
    """Those that learn."""
    params = part.params if isinstance(part, Learner) else part
    return learned(params, params)


def is_named_target(path: str) -> bool:
    return "targ" in path.lower() or has_word(path, "tgt")


def shapes(net: Net) -> Any:
    return {name: weight.shape for name, weight in net.weights.items()}


def distance(first: Net, second: Net) -> Tensor:
    gaps = tree_map(torch.dist, learned_weights(first), learned_weights(second))
    return torch.tensor([0.0, *gaps.values()]).norm()


def is_copy(first: Net, second: Net) -> bool:
    return shapes(first) == shapes(second) and bool(distance(first, second) < 1e-9)
