"""A compiled step overwrites its carry, which must not mislead a user's `run_update`."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from fnrl.algorithms.base import Algorithm
from fnrl.core.call import Call, Carry, Out, Step, Where
from fnrl.core.losses import Metrics
from fnrl.core.torch_private import storage_id, without_function_modes
from fnrl.core.tree import flatten, leaves, named_leaves, tree_map
from fnrl.core.user_code import is_fnrls, user_line
from fnrl.engine.phase import phase_name
from fnrl.training.influence import Influence, Rehearsal


def updated(algo: Algorithm, call: Call, state: Any, batch: Any, noise: Any) -> tuple[Any, Metrics]:
    """`run_update`, with a copy of each metric that is a part of the state."""
    state, metrics = algo.run_update(call, state, batch, noise)
    if is_fnrls(type(algo).run_update):
        return state, metrics
    found, structure = flatten(metrics)
    with without_function_modes():  # to a recording, this would look like work between phases
        kept = {storage_id(x) for x in leaves(state) if isinstance(x, Tensor)}
        parts = {
            i: x for i, x in enumerate(found) if isinstance(x, Tensor) and storage_id(x) in kept
        }
    copies = call.step(_copy, (), parts)[1] if parts else {}
    return state, structure.unflatten([copies.get(i, x) for i, x in enumerate(found)])  # type: ignore[return-value]


def _copy(nothing: tuple[()], tensors: dict[int, Tensor]) -> tuple[tuple[()], dict[int, Tensor]]:
    """A step, so that a member which takes no update reports nothing."""
    return (), tree_map(torch.clone, tensors)


def rehearsal_for(algo: Algorithm) -> type[Rehearsal]:
    return Rehearsal if is_fnrls(type(algo).run_update) else _Overwriting


def stale_use(influence: Influence, results: Any) -> str | None:
    """After a rehearsal: the refusal, if a step or its `results` depend on an overwritten value."""
    reached = influence.decisive | influence.reported | influence.labels_of(results)
    label = min((x for x in reached if isinstance(x, _Overwritten)), default=None)
    return label and (
        f"{label}, but run_update goes on to use its old value; have an earlier phase return "
        "that, since what a phase returns is a copy"
    )


class _Overwritten(str):
    """The label of what a step has overwritten. It says which step, and which tensor."""


class _Overwriting(Rehearsal):
    """Labels the old tensors of a carry that a compiled step would have overwritten."""

    def step(
        self, phase: Step[Carry, Out], carry: Carry, *args: Any, where: Where = None
    ) -> tuple[Carry, Out]:
        moved, out = super().step(phase, carry, *args, where=where)
        if flatten(moved)[1] != flatten(carry)[1]:
            return moved, out  # compiled code refuses this by itself
        # As in compiled code, only what a step leaves alone shares memory with what it was given.
        moved = tree_map(lambda a, b: b if _share(a, b) else b.clone(), carry, moved)
        out, holders = tree_map(torch.clone, out), Counter(map(storage_id, leaves((carry, args))))
        for (path, old), new in zip(named_leaves(carry).items(), leaves(moved), strict=True):
            if not _share(old, new) and holders[storage_id(old)] == 1:  # else it is copied first
                what = repr(path) if path else "its carry"
                label = _Overwritten(f"{user_line()}{phase_name(phase)} overwrites {what}")
                self.influence.label(old, label)
        return moved, out


def _share(a: Tensor, b: Tensor) -> bool:
    return storage_id(a) == storage_id(b)
