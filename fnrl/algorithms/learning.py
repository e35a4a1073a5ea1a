"""The two functions through which the parts enter an update: `features` and `descend`."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, overload

import torch
from torch import Tensor

from fnrl.algorithms.state import Absent, S, Settings, State
from fnrl.core import random
from fnrl.core.errors import FnrlError, unknown
from fnrl.core.losses import Metrics, call_loss
from fnrl.core.ordinary.draws import drawing_from
from fnrl.core.tree import flatten, named_leaves, tree_map
from fnrl.nets.modes import training
from fnrl.nets.module import moded_layer
from fnrl.nets.net import nets_in
from fnrl.optim.learner import Learner, gradient, is_learner, map_learners, step_together

OPTIONAL = ("encoder", "extra", "memory")  # fields that a state may lack


class Past(NamedTuple):
    """What the actor and the critic remember, `[B, memory]` each. An absent one is not run.

    With `ended` `[T, B]`, the observations are `B` sequences of `T` steps, flattened.
    """

    actor: Tensor | Absent = ()
    critic: Tensor | Absent = ()
    ended: Tensor | Absent = ()


class Features(NamedTuple):
    """What the actor and the critic take, and what they remember after a single step."""

    actor: Tensor
    critic: Tensor
    past: Past


@overload
def features(state: State, obs: Tensor) -> Tensor: ...
@overload
def features(state: State, obs: Tensor, past: Past) -> Features: ...
def features(state: State, obs: Tensor, past: Past | None = None) -> Tensor | Features:
    """What the networks take, for normalised `obs` `[..., size]`: the encoder's output, or `obs`.

    Given a `past`, each network also gets the output of its memory, if the state has one.
    """
    encoder, memory = getattr(state, "encoder", ()), getattr(state, "memory", ())
    seen = encoder(obs) if encoder else obs
    if past is None:
        return seen
    if not isinstance(past, Past):
        raise FnrlError(f"past must be a Past(actor, critic); got a {type(past).__name__}")
    return memory.recall(seen, past) if memory else Features(seen, seen, past)


def descend(
    state: S,
    objective: Callable[[S], Tensor | tuple[Tensor, Metrics]],
    rates: Mapping[str, Any],
    key: Tensor | None = None,
) -> tuple[S, Metrics]:
    """Step the learners that `rates` names down `loss, metrics = objective(state)`.

    Those networks are in training mode, and they and the objective draw from `key`. Everything else
    is a constant. Each network is clipped by itself to `max_grad_norm`, decayed, and stepped by
    its optimiser. A learner that holds no network, such as a temperature, gets a plain step.

    Args:
        rates: a learning rate for each field of `state` that is to move. A field holds one
            `Learner` or several, and an absent one is skipped. If a rate is a dict, its field is
            one network in parts, each with a rate of its own.

    Returns:
        The state, and the metrics with each network's `<name>_grad_norm` before clipping.
    """
    if not isinstance(rates, Mapping):
        raise FnrlError('descend\'s rates must be a dict by field, such as {"actor": lr}')
    parts = {name: part for name in rates if (part := _learners_in(state, name))}
    if not parts:
        raise FnrlError(f"descend has nothing to step, since the state lacks {[*rates]}")

    def loss(params: dict[str, Any]) -> tuple[Tensor, Metrics]:
        tried = map_learners(lambda learner, new: learner._replace(params=new), parts, params)
        return call_loss(objective, {}, state._replace(**tried))

    first = next(iter(parts))
    with drawing_from(key, f"loss of {first}"):
        key = layers_key(key, first) if key is not None and moded_layer(parts) else None
        grads, _, metrics = gradient(loss, map_learners(lambda each: each.params, parts), key)
    for name, part in parts.items():
        parts[name], norms = _step(name, part, grads[name], rates[name], state.settings)
        metrics = metrics | norms
    return state._replace(**parts), metrics


def with_statistics(learner: Learner, *inputs: Tensor, key: Tensor | None = None) -> Learner:
    """After a pass in training mode, which moves its running statistics and nothing else."""
    with training(learner.params, key) as mode:
        learner(*inputs)
    return learner._replace(params=tree_map(lambda x: mode.moved.get(x, x), learner.params))


def layers_key(key: Tensor, first: str) -> Tensor:
    """What random layers draw from. So two steps that share a key still differ in their masks."""
    return random.fold_in(key, f"layers of {first}")


def fit(
    learner: Learner,
    objective: Callable[[Any], tuple[Tensor, Metrics]],
    lr: Tensor,
    settings: Settings,
    key: Tensor | None = None,
) -> tuple[Learner, Metrics]:
    """`descend` for a network that is no field of a state. `objective` takes its parameters."""
    key = None if key is None else layers_key(key, "net")
    grads, _, metrics = gradient(objective, learner.params, key)
    [moved], _ = step_together([learner], [grads], [lr], settings)
    return moved, metrics


def _step(name: str, part: Any, grads: Any, rate: Any, settings: Settings) -> tuple[Any, Metrics]:
    """One field after its step, and its gradients' norms."""
    paths, structure = named_leaves(part, is_learner), flatten(part, is_learner)[1]
    learners = list(paths.values())
    grads = structure.flatten_up_to(grads)
    if rate is None or (isinstance(rate, Mapping) and rate.keys() != paths.keys()):
        raise FnrlError(f"the rate of {name} must be a number, or a dict with one for each part")
    if isinstance(rate, Mapping):
        moved, norm = step_together(learners, grads, [rate[path] for path in paths], settings)
        return structure.unflatten(moved), {f"{name}_grad_norm": norm}
    moved, norms = [], {}
    for path, learner, slope in zip(paths, learners, grads, strict=True):
        if nets_in(learner.params):
            [learner], norms[path] = step_together([learner], [slope], [rate], settings)
        else:
            learner, _ = learner.step(slope, rate)
        moved.append(learner)
    return structure.unflatten(moved), _named_norms(name, norms)


def _named_norms(name: str, norms: Metrics) -> Metrics:
    """`actor_grad_norm`; `critic_grad_norm` `[N]` for `critics`; `actor_memory_grad_norm`."""
    if norms and all(map(str.isdigit, norms)):
        return {f"{name.removesuffix('s')}_grad_norm": torch.stack([*norms.values()])}
    return {f"{path}_{name}_grad_norm".lstrip("_"): norm for path, norm in norms.items()}


def _learners_in(state: State, name: str) -> Any:
    if not hasattr(state, name) and name not in OPTIONAL:
        raise unknown("field of the state", name, getattr(state, "_fields", ()))
    part = getattr(state, name, ())
    if not all(map(is_learner, flatten(part, is_learner)[0])):
        raise FnrlError(
            f"descend steps learners, but state.{name} holds something else; "
            "build it with self.new_learner(params)"
        )
    return part
