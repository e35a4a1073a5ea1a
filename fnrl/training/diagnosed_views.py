"""The `nets` and the `batch` that `diagnose` is given, for each task or stage of an algorithm."""

from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor

from fnrl.algorithms.base import Algorithm
from fnrl.algorithms.common.memory import Cells, with_outputs
from fnrl.algorithms.diagnostics import Trained
from fnrl.algorithms.extra_loss import networks_of
from fnrl.algorithms.learning import OPTIONAL
from fnrl.algorithms.multistage import MultiStage
from fnrl.algorithms.shared_ppo import SharedPPOState
from fnrl.core.tree import Static, leaves, node
from fnrl.core.user_code import is_fnrls
from fnrl.data.transition import Transition
from fnrl.nets.net import Net, Weights, named_nets, named_weights, nets_in
from fnrl.nets.shared import Parts, apply_parts
from fnrl.optim.learner import Learner, is_learner, named_learners


class View(NamedTuple):
    """Its metrics are named with the `prefix`, and hold only if it `is_ready`."""

    prefix: str
    nets: SimpleNamespace
    batch: Transition
    is_ready: Tensor | None = None


def views(algo: Algorithm, state: Any, batch: Any, key: Tensor) -> Iterator[View]:
    """`batch` is raw `[B]` rows: as they are, in a dict by task, or in a `StageBatch` by stage."""
    if isinstance(batch, Transition):
        batch = state.experience.normalize(batch)
        has_cells = isinstance(getattr(state, "memory", ()), Cells)
        yield View("", _nets(state), with_outputs(state, batch) if has_cells else batch)
    elif isinstance(batch, dict):
        for task, rows in batch.items():
            experience = getattr(state.experience, "tasks", {}).get(task, state.experience)
            nets = _shared(state, task) if isinstance(state, SharedPPOState) else _nets(state)
            yield View(f"{task}/", nets, experience.normalize(rows))
    else:
        for stage, (rows, is_ready) in enumerate(batch):
            if isinstance(algo, MultiStage):
                unit, rows = state.units[stage], algo._hand_over(state, Static(stage), rows, key)
            else:
                unit, rows = state, state.experience.normalize(rows)
            yield View(f"stage{stage}_", _nets(unit), rows, is_ready)


def _nets(state: Any) -> SimpleNamespace:
    """Those of an extra loss, any that have no optimiser, as TRPO's actor has none, and a list."""
    own = {name: x for name, x in state._asdict().items() if _is_own_net(name, x, state)}
    bare = {name: Learner(x, ()) for name, x in own.items()}  # type: ignore[arg-type]
    nets = networks_of(state._replace(**bare))
    nets.trained = _trained(state._replace(**bare))
    return nets


def _is_own_net(name: str, part: Any, state: Any) -> bool:
    """One that is built as a learner's is, is a target network, whatever it is called."""
    if not isinstance(part, Net) or "target" in name:
        return False
    learned = nets_in([x.params for x in named_learners(state).values()])
    return name == "actor" or all(net.architecture != part.architecture for net in learned)


def network_name(state: Any, path: str) -> str:
    """As `descend` has it: `critic` for `critics.0`, and `actor_memory` for `memory.actor`."""
    words = [word for word in path.split(".") if word]
    named = [word for word in words if not word.isdigit()]
    is_keyed = words[0] == "memory" or isinstance(getattr(state, words[0]), dict)
    name = "_".join([*named[1:], named[0]] if is_keyed else named)
    return name if named == words else name.removesuffix("s")


def _trained(state: Any) -> dict[str, Trained]:
    """Those in one tuple share a name."""
    found: dict[str, Trained] = {}
    for path, learner in named_learners(state).items():
        if not any(x.ndim for x in leaves(learner.params)):
            continue
        field = getattr(state, first := path.partition(".")[0])
        is_a_part = first in OPTIONAL or (is_fnrls(type(field)) and not is_learner(field))
        for inner, net in (named_nets(learner.params) or {"": learner.params}).items():
            entry = Trained([], isinstance(net, Net) and not is_a_part)
            found.setdefault(network_name(state, f"{path}.{inner}"), entry).networks.append(net)
    return found


@node("task")
@dataclass(frozen=True)
class _InTask:
    """A network of SharedPPO, as one task uses it."""

    parts: Parts
    task: str

    @property
    def weights(self) -> Weights:
        return named_weights(self.parts)

    def __call__(self, obs: Tensor) -> Any:
        return apply_parts(self.parts, self.task, obs)


def _shared(state: SharedPPOState, task: str) -> SimpleNamespace:
    both = {
        role: _InTask({part: x.params for part, x in getattr(state, role).items()}, task)
        for role in ("actor", "critic")
    }
    trained = {role: Trained([net], sees_features=True) for role, net in both.items()}
    others = {"critics": (both["critic"],), "encoder": lambda obs: obs, "extra": None}
    return SimpleNamespace(**both, **others, trained=trained)
