"""PPO's `memory`: a cell for the actor and one for the critic, in `state.memory`.

Each network takes the features, and then its cell's output. Without memory the state lacks that
field, and each function here changes nothing.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnrl.algorithms.common.wider_states import added_field
from fnrl.core import random
from fnrl.core.errors import FnrlError
from fnrl.core.losses import Metrics
from fnrl.core.masks import MaskSpan
from fnrl.core.settings import added, added_value, choice, count, warn_unused
from fnrl.core.tree import Static
from fnrl.data.transition import Transition
from fnrl.nets.cells import GRU, LSTM, Cell, unrolled
from fnrl.nets.module import ModuleFactory
from fnrl.nets.module_cells import users_cell
from fnrl.nets.net import Net
from fnrl.optim.learner import Learner

CELLS = {"gru": GRU, "lstm": LSTM}
ROLES = ("actor", "critic")
SIZE = 64
LONGEST_DEFAULT_SEQUENCE = 32
NEXT = "next_critic_memory"  # of a step's extras: what its episode would have gone on with


@dataclass(frozen=True, kw_only=True)
class MemorySettings:
    memory: str | ModuleFactory | None = added(choice(*CELLS, or_function=True))
    memory_size: int | None = added(count(None, high=8192))
    sequence_length: int | None = added(count(None, high=2**20))  # steps that a gradient goes back


class Cells(NamedTuple):
    actor: Learner
    critic: Learner
    mask: Static[MaskSpan | None]  # in the features


def check_settings(algo: Any) -> None:
    if added_value(algo, "memory") is None:
        warn_unused(algo, "without memory", "memory_size", "sequence_length")
    elif math.gcd(algo.rollout_steps, algo.batch_size) % (length := sequence_length(algo)):
        raise FnrlError(
            f"sequence_length {length} must divide both rollout_steps {algo.rollout_steps} and "
            f"batch_size {algo.batch_size}; change one of them"
        )
    elif length == 1 and added_value(algo, "sequence_length") is None:
        raise FnrlError(
            f"memory learns on sequences, but no length from 2 to {LONGEST_DEFAULT_SEQUENCE} "
            "divides both rollout_steps and batch_size; change one of them, or set sequence_length"
        )


def sequence_length(algo: Any) -> int:
    common = math.gcd(algo.rollout_steps, algo.batch_size)
    fitting = max(n for n in range(1, LONGEST_DEFAULT_SEQUENCE + 1) if common % n == 0)
    return added_value(algo, "sequence_length") or fitting


def new_cells(
    algo: Any, key: Tensor, inputs: int, mask: MaskSpan | None
) -> tuple[Cells | tuple[()], int]:
    """They, and the number of inputs that the actor and the critic then have."""
    if (kind := added_value(algo, "memory")) is None:
        return (), inputs
    size, key = added_value(algo, "memory_size") or SIZE, random.fold_in(key, "memory")
    cell = users_cell(kind, inputs, size) if callable(kind) else CELLS[kind](inputs, size)
    actor, critic = (Learner.of(Net.init(cell, random.fold_in(key, role))) for role in ROLES)
    return Cells(actor, critic, Static(mask)), inputs + size


def weights_of(state: Any) -> dict[str, Net]:
    cells = added_field(state, "memory")
    return {role: getattr(cells, role).params for role in ROLES} if cells else {}


def blank(state: Any, *batch: int) -> Any:
    """`[*batch, memory_size]`: as an episode starts."""
    if not weights_of(state):
        return ()
    return state.settings["lr"].new_zeros(*batch, _form(state).memory_size)


def recalled(state: Any, role: str, features: Tensor, memory: Any) -> tuple[Tensor, Any]:
    """One step: what that network takes, and the next memory."""
    if not (cells := weights_of(state)):
        return features, memory
    memory = cells[role](_seen(state, features), memory)
    return torch.cat([features, memory[..., : _form(state).size]], -1), memory


def acted(state: Any, features: Tensor, carry: Any) -> tuple[Tensor, Tensor, Any, Metrics]:
    """The same for both networks: what each takes, the next carry, and extras to store."""
    if not weights_of(state):
        return features, features, carry, {}
    (for_actor, for_critic), after = zip(
        *(recalled(state, role, features, own) for role, own in zip(ROLES, carry, strict=True)),
        strict=True,
    )
    extras = {"actor_memory": carry[0], "critic_memory": carry[1], NEXT: after[1]}
    return for_actor, for_critic, after, extras


def outputs_of(state: Any, features: Tensor, extras: Metrics) -> Metrics:
    """Each cell's output for stored rows, from the memory that they were met with."""
    return {
        f"{role}_output": cell(_seen(state, features), extras[f"{role}_memory"])[
            ..., : _form(state).size
        ]
        for role, cell in weights_of(state).items()
    }


def minibatches(algo: Any, key: Tensor) -> Tensor:
    """`[minibatches, length, sequences]`: the rows of each gradient step, over all epochs."""
    length, envs = sequence_length(algo), algo.num_envs
    total, each = algo.rollout_steps // length * envs, algo.batch_size // length
    order = random.permutations(key, algo.epochs, total)[:, : total - total % each]
    starts = (order // envs * length * envs + order % envs).reshape(-1, 1, each)
    return starts + envs * torch.arange(length, device=key.device)[:, None]


def along_sequences(
    state: Any, cells: dict[str, Net], features: Tensor, rollout: Transition | None, index: Tensor
) -> tuple[Tensor, Tensor]:
    """What the actor and the critic take, for the `features` of a minibatch's rows."""
    if not cells or rollout is None:
        return features, features
    xs = _seen(state, features).unflatten(0, index.shape)
    ended = (rollout.terminated | rollout.truncated).flatten()[index]

    def inputs(role: str) -> Tensor:
        first = rollout.extras[f"{role}_memory"].flatten(0, 1)[index[0]]
        return torch.cat([features, unrolled(cells[role], first, xs, ended).flatten(0, 1)], -1)

    return inputs("actor"), inputs("critic")


def step(state: Any, grads: dict[str, Net], lr: Tensor) -> tuple[Any, Metrics]:
    metrics, max_norm = {}, state.settings.get("max_grad_norm")
    for role, own in grads.items():
        moved, norm = getattr(state.memory, role).step(own, lr, max_norm)
        state = state._replace(memory=state.memory._replace(**{role: moved}))
        metrics[f"{role}_memory_grad_norm"] = norm
    return state, metrics


def _form(state: Any) -> Cell:
    return state.memory.actor.params.architecture


def _seen(state: Any, features: Tensor) -> Tensor:
    mask = state.memory.mask.value
    return mask.seen(features) if mask else features
