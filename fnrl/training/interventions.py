"""An `intervention`: a user's function that changes a member's state every so many steps.

It runs as plain Python, for one member at a time on the CPU, so it may branch and build modules.
"""

from collections import Counter
from typing import Any

from torch import Tensor

from fnrl.algorithms.base import Algorithm
from fnrl.core import random
from fnrl.core.errors import FnrlError
from fnrl.core.losses import call_with_settings
from fnrl.core.torch_private import storage_id
from fnrl.core.tree import flatten, leaves, named_leaves, take, tree_map
from fnrl.nets.module import seeded
from fnrl.training.loop_state import NEVER, LoopState


def next_intervention(algo: Algorithm, steps: int) -> int:
    """One is made before the first iteration that starts at or beyond each multiple of the period.

    So none follows a run's last step, and a resumed run makes the same ones.
    """
    if algo.intervention is None or not (period := algo.intervene_every):
        return NEVER
    return (steps // period + 1) * period


def with_intervention(algo: Algorithm, loop: LoopState, roots: Tensor, steps: int) -> LoopState:
    """For each living member. `roots` `[members]` are those of their streams."""
    keys = random.fold_in(random.fold_in(roots.cpu(), "intervention"), steps)
    state = _unshared(loop)
    for member in loop.alive.nonzero().flatten().tolist():
        kept = take(state, member)
        given = tree_map(lambda x: x.to("cpu", copy=True), kept)
        tree_map(Tensor.copy_, kept, intervened(algo, given, keys[member]))
    return loop._replace(state=state)


def _unshared(loop: LoopState) -> Any:
    """The state, safe to overwrite. Its tensors stay put if they can, so that recordings hold."""
    sharers = Counter(map(storage_id, leaves(loop)))
    return tree_map(
        lambda x: x if x.is_contiguous() and sharers[storage_id(x)] == 1 else x.clone(), loop.state
    )


def intervened(algo: Algorithm, state: Any, key: Tensor) -> Any:
    """One member's state after the algorithm's intervention, if it has one."""
    if (intervention := algo.intervention) is None:
        return state
    before, structure = _forms(state), flatten(state)[1]
    with seeded(int(key)):
        moved = call_with_settings(intervention, state.settings, state, key)
    if type(moved) is not type(state):
        raise FnrlError(f"an intervention must return the state; it gave a {type(moved).__name__}")
    after = _forms(moved)
    for path in before | after:
        if before.get(path) != after.get(path):
            raise FnrlError(
                f"the intervention changes {path!r} from {before.get(path, 'nothing')} to "
                f"{after.get(path, 'nothing')}; keep the state's form, as learner.reset(key) does"
            )
    if flatten(moved)[1] != structure:
        raise FnrlError("the intervention changes a network's architecture or a container's type")
    return tree_map(Tensor.detach, moved)


def _forms(state: Any) -> dict[str, str]:
    return {
        path: f"{x.dtype} {list(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
        for path, x in named_leaves(state).items()
    }
