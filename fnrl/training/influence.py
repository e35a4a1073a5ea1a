"""Follows labelled tensors through every operator, to find which of them reach a loop's state."""

from collections.abc import Collection, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from fnrl.core.call import Carry, Out, Step
from fnrl.core.torch_private import DispatchMode, written_arguments
from fnrl.core.tree import leaves, named_leaves, tree_map
from fnrl.engine.eager import Eager

MOST_ROUNDS = 16


class Influence(DispatchMode):
    """A result has the labels of all the tensors whose values went into it, whatever those are.

    Attributes:
        decisive: the labels that have reached a carry, or Python as a number.
        reported: those that have reached a phase's output, such as a metric.
        homes: for a label, a part of the paths at which a carry merely keeps it; by default
            "settings.<label>".
    """

    def __init__(self, homes: dict[str, str]) -> None:
        super().__init__()
        self.homes = homes
        self.decisive: set[str] = set()
        self.reported: set[str] = set()
        self._labels: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()  # by storage

    def label(self, tree: Any, *labels: str) -> None:
        for storage in _storages(tree):
            self._labels.setdefault(storage, set()).update(labels)

    def labels_of(self, tree: Any) -> set[str]:
        return {label for storage in _storages(tree) for label in self._labels.get(storage, ())}

    def note(self, carry: Any, out: Any) -> None:
        self.reported |= self.labels_of(out)
        for path, leaf in named_leaves(carry).items():
            news = self.labels_of(leaf) - self.decisive
            self.decisive |= {x for x in news if not self._is_home(x, path)}

    def _is_home(self, label: str, path: str) -> bool:
        return f"{self.homes.get(label, f'settings.{label}')}." in f"{path}."

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result, name = operator(*args, **(kwargs := kwargs or {})), operator.__name__
        takes_a_shape = name.startswith("new_") or "_like" in name
        if not (operator.is_view or takes_a_shape) and (labels := self.labels_of((args, kwargs))):
            self.label((result, written_arguments(operator, args, kwargs)), *labels)
            if isinstance(result, int | float):
                self.decisive |= labels
        return result


def _storages(tree: Any) -> list[Any]:
    return [leaf.untyped_storage() for leaf in leaves(tree) if isinstance(leaf, Tensor)]


class Rehearsal(Eager):
    """A `Call` that runs a scan's body once, and shows each step's result to `influence`.

    Attributes:
        followed: the ends of paths in a step's output. A tensor at one gets it as a label.
        answer: what `any` says, until that would keep a loop going for ever.
    """

    def __init__(self, influence: Influence, followed: Collection[str]) -> None:
        self.influence, self.followed = influence, followed
        self.answer, self.questions = True, 0

    def step(
        self, phase: Step[Carry, Out], carry: Carry, *args: Any, where: Tensor | None = None
    ) -> tuple[Carry, Out]:
        carry, out = super().step(phase, carry, *args, where=where)
        for path, leaf in named_leaves(out).items():
            self.influence.label(leaf, *filter(path.endswith, self.followed))
        self.influence.note(carry, out)
        return carry, out

    def scan(
        self,
        phase: Step[Carry, Out],
        carry: Carry,
        xs: Any,
        *args: Any,
        where: Tensor | None = None,
    ) -> tuple[Carry, Out]:
        length = xs if isinstance(xs, int) else leaves(xs)[0].shape[1]
        first = () if isinstance(xs, int) else (tree_map(lambda x: x[:, 0], xs),)
        carry, out = self.step(phase, carry, *first, *args, where=where)
        return carry, tree_map(lambda x: x[:, None].repeat_interleave(length, 1), out)

    def settle(self, codes: Any, problems: tuple[str, ...], values: Any, result: Out) -> Out:
        return result  # its data are made up, so a failed check shows nothing

    def any(self, flag: Tensor) -> bool:
        self.influence.decisive |= self.influence.labels_of(flag)
        self.questions += 1
        return self.answer != (self.questions % MOST_ROUNDS == 0)
