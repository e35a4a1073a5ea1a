"""A user's encoder, which gets observations as their space has them, and a body on top of one."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from fnrl.core import random
from fnrl.core.errors import FnrlError
from fnrl.core.spaces import nested, observation_size, observation_spans, one_line
from fnrl.core.tree import under
from fnrl.core.user_code import user_line
from fnrl.nets.module import TRIAL_ROWS, FromModule, fixed_names, seeded
from fnrl.nets.net import Architecture, Weights

EncoderFactory = Callable[[Space], nn.Module]
NEEDS_FACTORY = "encoder must be 'cnn', or a function from the observation space to an nn.Module"


def structured(space: Space, obs: Tensor) -> Any:
    """Flat observations `[B, features]`, nested, shaped and typed as `space` has them.

    A floating-point Box keeps the dtype of `obs`, which is that of the weights.
    """
    leaves = {path: _leaf(leaf, obs[:, span]) for path, leaf, span in observation_spans(space)}
    return nested(space, leaves)


def _leaf(leaf: Any, flat: Tensor) -> Tensor:
    if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
        counts = np.ravel(leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec).tolist()
        hot = zip(flat.split(counts, 1), np.ravel(leaf.start).tolist(), strict=True)
        flat = torch.stack([part.argmax(1) + start for part, start in hot], 1)
    values = flat.reshape(-1, *leaf.shape)
    is_real = np.issubdtype(leaf.dtype, np.floating)
    return values if is_real else values.to(getattr(torch, str(leaf.dtype)))


class _OnFlatRows(nn.Module):
    def __init__(self, space: Space, encoder: nn.Module) -> None:
        super().__init__()
        self._space, self.encoder = space, encoder

    def forward(self, obs: Tensor) -> Any:
        return self.encoder(structured(self._space, obs))


@dataclass(frozen=True)
class _Building:
    """`factory` as `FromModule` calls it. `described` stands for the space, which has no hash."""

    factory: EncoderFactory
    described: str
    space: Space = field(compare=False)

    def __call__(self, inputs: int, outputs: int) -> nn.Module:
        module = self.factory(self.space)
        if not isinstance(module, nn.Module) or not list(module.parameters()):
            raise FnrlError(f"{NEEDS_FACTORY} with parameters; it gave a {type(module).__name__}")
        return _OnFlatRows(self.space, module)


def users_encoder(factory: EncoderFactory, space: Space) -> FromModule:
    """Its width is found by a trial."""
    if isinstance(factory, nn.Module):
        raise FnrlError(f"{NEEDS_FACTORY}; got a {type(factory).__name__} that is built already")
    building, inputs = _Building(factory, one_line(space), space), observation_size(space)
    try:
        with seeded(0):
            out = building(inputs, 0)(torch.zeros(TRIAL_ROWS, inputs))
    except (RuntimeError, TypeError, ValueError, LookupError, AttributeError) as error:
        raise FnrlError(
            f"{user_line(error)}the encoder fails ({one_line(error):.200}); it is built from the "
            f"space alone, and gets a batch of {one_line(space):.200}, with that dtype"
        ) from error
    if not isinstance(out, Tensor) or out.ndim != 2 or len(out) != TRIAL_ROWS:
        got = list(out.shape) if isinstance(out, Tensor) else f"a {type(out).__name__}"
        raise FnrlError(
            f"the encoder must give [batch, features]; for a batch of {TRIAL_ROWS} it gave {got}, "
            "so end it with nn.Flatten()"
        )
    return FromModule(building, inputs, out.shape[1])


@dataclass(frozen=True)
class Encoded:
    """`body(encoder(x))` as one network. The encoder's weights are under `encoder.`."""

    encoder: Architecture
    body: Architecture

    def init(self, key: Tensor) -> Weights:
        first = self.encoder.init(random.fold_in(key, "encoder"))
        return {f"encoder.{name}": weight for name, weight in first.items()} | self.body.init(key)

    def apply(self, weights: Weights, x: Tensor) -> Any:
        return self.body.apply(weights, self.encoder.apply(under("encoder", weights), x))

    def fixed_names(self) -> set[str]:
        return {f"encoder.{name}" for name in fixed_names(self.encoder)} | fixed_names(self.body)
