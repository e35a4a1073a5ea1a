"""Parameters together with their optimiser, and the gradient that moves them."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from fnrl.core.errors import FnrlError
from fnrl.core.gradients import grad_and_aux
from fnrl.core.losses import call_with_settings, declarable, settings_taken
from fnrl.core.ordinary.draws import drawing_from
from fnrl.core.ordinary.mode import ordinary_torch
from fnrl.core.tree import flatten, leaves, named_leaves, node, tree_map
from fnrl.core.user_code import is_fnrls
from fnrl.nets.modes import training
from fnrl.nets.module import fixed_names
from fnrl.nets.net import Net, Weights, first_real, is_net, nets_in
from fnrl.nets.unit_norm import projected
from fnrl.optim.clipping import clip_by_norm
from fnrl.optim.optimizers import DEFAULT, UPDATE_INPUTS, Optimizer, as_optimizer

Params = TypeVar("Params")
Aux = TypeVar("Aux")
Scalar = Tensor | float

on_step: ContextVar[Callable[..., None] | None] = ContextVar("on_step", default=None)
"""It is shown each step of a lone learner: that before and after, and the gradient's norm."""


def gradient(
    loss: Callable[[Params], tuple[Tensor, Aux]], params: Params, key: Tensor | None = None
) -> tuple[Params, Tensor, Aux]:
    """For `value, aux = loss(params)`: the gradient of `value`, then `value` and `aux`.

    The networks in `params` run in training mode, and they and `loss` draw from `key`.
    In a buffer's place the gradient has its old value less its new one, for `Learner.step`.
    """
    tensors, structure = flatten(params)
    draws = drawing_from(key, "loss")
    reals = [index for index, x in enumerate(tensors) if x.is_floating_point()]

    def on_leaves(*traced: Tensor) -> tuple[Tensor, Any]:
        flat = [*(dict(enumerate(tensors)) | dict(zip(reals, traced, strict=True))).values()]
        with training(flat, key) as mode, draws, ordinary_torch(not is_fnrls(loss)):
            value, aux = loss(structure.unflatten(flat))  # type: ignore[arg-type]
        moves = {i: _less(x, mode.moved[x]) for i, x in enumerate(flat) if x in mode.moved}
        return value, (value, aux, moves)

    slopes, (value, aux, moves) = grad_and_aux(on_leaves, *(tensors[i] for i in reals))
    found = dict(zip(reals, slopes, strict=True)) | moves
    grads = [found[i] if i in found else torch.zeros_like(x) for i, x in enumerate(tensors)]
    return structure.unflatten(grads), value, aux  # type: ignore[return-value]


def _less(a: Tensor, b: Tensor) -> Tensor:
    """`a - b`, for booleans too, so that `a - (a - b)` is `b`."""
    return a ^ b if a.dtype == torch.bool else a - b


@node("optimizer")
@dataclass(frozen=True)
class OptimizerState:
    """All that a step needs.

    Attributes:
        steps: those taken so far.
        inner: the optimiser's own state.
        settings: the values of the optimiser's keywords, and any `weight_decay`.
    """

    steps: Tensor
    inner: Any
    settings: dict[str, Tensor]
    optimizer: Optimizer


class Learner(NamedTuple):
    """Any pytree of parameters, with its optimiser's state."""

    params: Any
    adam: OptimizerState

    @classmethod
    def of(
        cls, params: Any, optimizer: Any = DEFAULT, settings: Mapping[str, Tensor] | None = None
    ) -> "Learner":
        """`optimizer` is a name, or a pure init and update pair; by default Adam.

        It takes its keywords and `weight_decay` from `settings`, where those have them.
        """
        optimizer, like = as_optimizer(optimizer or DEFAULT), first_real(params)
        defaults = declarable(optimizer.update, UPDATE_INPUTS)
        values = {name: like.new_full((), value) for name, value in defaults.items()}
        values |= tree_map(torch.clone, optimizer_settings(optimizer, settings or {}))
        weights, steps = learned(params, params), like.new_zeros((), dtype=torch.int64)
        inner = optimizer.init(weights) if weights else ()
        return cls(params, OptimizerState(steps, inner, values, optimizer))

    def __call__(self, *inputs: Tensor) -> Any:
        """Apply the network that `params` is."""
        return self.params(*inputs)

    def step(
        self, grads: Any, lr: Scalar, max_grad_norm: Scalar | None = None
    ) -> tuple["Learner", Tensor]:
        """The learner after one clipped step, and the gradient's norm before clipping."""
        clipping: Any = {} if max_grad_norm is None else {"max_grad_norm": max_grad_norm}
        [moved], norm = step_together([self], [grads], [lr], clipping)
        return moved, norm

    def reset(self, key: Tensor) -> "Learner":
        """With its network drawn anew from `key`, and an optimiser that has taken no step."""
        return restarted(self, Net.init(self.params.architecture, key))


def restarted(learner: Learner, params: Any) -> Learner:
    """Other `params`, with the same optimiser in its first state."""
    return Learner.of(params, learner.adam.optimizer, learner.adam.settings)


def step_together(
    learners: list[Learner], grads: list[Any], rates: list[Any], settings: Mapping[str, Tensor]
) -> tuple[list[Learner], Tensor]:
    """Clip the learners' gradients as one, to any `max_grad_norm`, and step each.

    `settings` take the place of those that their optimisers began with.
    """
    slopes = [learned(learner.params, g) for learner, g in zip(learners, grads, strict=True)]
    if leaves(slopes):
        slopes, norm = clip_by_norm(slopes, settings.get("max_grad_norm"))
    else:  # every weight is frozen
        norm = first_real(grads).new_zeros(())
    each = zip(learners, grads, slopes, rates, strict=True)
    moved = [_stepped(*arguments, settings) for arguments in each]
    if len(moved) == 1 and (note := on_step.get()):
        note(*learners, *moved, norm)
    return moved, norm


def _stepped(
    learner: Learner, grads: Any, slopes: Weights, lr: Scalar, settings: Mapping[str, Tensor]
) -> Learner:
    """Decay by `1 - lr weight_decay` (Loshchilov and Hutter 2019), and step down `slopes`.

    A buffer moves by the whole of what `gradient` put in its place. Any `UnitNorm` then projects.
    """
    params, state = learner
    optimizer, weights, inner = state.optimizer, learned(params, params), state.inner
    if weights:
        values = state.settings | optimizer_settings(optimizer, settings)
        if "weight_decay" in values or optimizer.weight_decay:
            keep = 1 - lr * values.get("weight_decay", optimizer.weight_decay)
            weights = tree_map(lambda p: p * keep, weights)
        result = call_with_settings(optimizer.update, values, weights, slopes, inner, lr)
        is_pair = isinstance(result, tuple) and len(result) == 2
        if not is_pair or flatten(result[0])[1] != flatten(weights)[1]:
            raise FnrlError("an optimizer's update must return (params, state)")
        weights, inner = result
    triples = zip(weight_names(params), leaves(params), leaves(grads), strict=True)
    moved = [weights[name] if name in weights else _less(p, g) for name, p, g in triples]
    state = replace(state, steps=state.steps + 1, inner=inner)
    params = flatten(params)[1].unflatten(moved)
    return Learner(tree_map(projected, params, is_leaf=is_net), state)


def optimizer_settings(optimizer: Optimizer, settings: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those of `settings` that a step of `optimizer` reads."""
    names = settings_taken(optimizer.update, len(UPDATE_INPUTS)) | {"weight_decay"}
    return {name: settings[name] for name in sorted(names) if name in settings}


def learned(params: Any, tree: Any) -> Weights:
    """By name, the leaves of `tree` whose like in `params` are neither buffers nor frozen."""
    nets = nets_in(params)
    fixed = {net.weights[name] for net in nets for name in fixed_names(net.architecture)}
    triples = zip(weight_names(params), leaves(params), leaves(tree), strict=True)
    return {name: leaf for name, weight, leaf in triples if weight not in fixed}


def weight_names(params: Any) -> list[str]:
    return [path.removeprefix("weights.") for path in named_leaves(params)]


def is_learner(part: object) -> bool:
    return isinstance(part, Learner)


def named_learners(tree: Any) -> dict[str, Learner]:
    """Every learner in `tree`, by its dotted path."""
    return {path: x for path, x in named_leaves(tree, is_learner).items() if is_learner(x)}


def map_learners(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """`tree_map` over the learners in `tree`. Its other leaves stay."""

    def each(part: Any, *beside: Any) -> Any:
        return function(part, *beside) if is_learner(part) else part

    return tree_map(each, tree, *others, is_leaf=is_learner)
