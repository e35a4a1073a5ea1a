"""Training mode, for layers with randomness or state: which weights are in it, and what moves.

A network is in evaluation mode, unless its weights have been named to `training`. So nothing that
wraps a user's module has to pass a key down, or a state up.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor

from fnrl.core import random
from fnrl.core.errors import FnrlError
from fnrl.core.tree import leaves


class Training:
    """One stretch of training mode. Tensors hash by identity.

    Attributes:
        moved: the latest value of each buffer, by the tensor that it began as.
        draws: how many keys have been used.
    """

    def __init__(self, params: Any, key: Tensor | None) -> None:
        self.weights, self._key = set(leaves(params)), key
        self.moved: dict[Tensor, Tensor] = {}
        self.draws = 0

    def next_key(self) -> Tensor:
        if self._key is None:
            raise FnrlError(
                "a network with Dropout or another random layer needs a key to learn; "
                "give descend one, or call gradient(loss, params, key)"
            )
        self.draws += 1
        return random.fold_in(self._key, self.draws)


_stretches: ContextVar[tuple[Training, ...]] = ContextVar("training", default=())


@contextmanager
def training(params: Any, key: Tensor | None) -> Iterator[Training]:
    """Meanwhile, the networks in the tree `params` run in training mode."""
    stretch = Training(params, key)
    token = _stretches.set((stretch, *_stretches.get()))
    try:
        yield stretch
    finally:
        _stretches.reset(token)


def training_of(weights: Iterable[Tensor]) -> Training | None:
    wanted = set(weights)
    return next((stretch for stretch in _stretches.get() if wanted <= stretch.weights), None)
