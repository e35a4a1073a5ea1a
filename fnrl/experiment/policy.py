"""One member's greedy policy as an `nn.Module`, from raw observations to raw actions."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from fnrl.algorithms.base import Algorithm
from fnrl.core.errors import FnrlError
from fnrl.core.spaces import observation_size, one_line
from fnrl.core.torch_private import DispatchMode, storage_id
from fnrl.core.tree import flatten, leaves, named_leaves, tree_map
from fnrl.envs.codecs import action_decoder, observation_encoder
from fnrl.nets.net import named_weights


class Policy(nn.Module):
    """Encodes and normalises the observation, acts greedily, and scales the action to its space.

    Its parameters and buffers are the parts of the member's state that acting reads.
    """

    observation_space: Space
    action_space: Space

    def __init__(
        self, algo: Algorithm, state: Any, observation_space: Space, action_space: Space
    ) -> None:
        super().__init__()
        self.observation_space, self.action_space = observation_space, action_space
        self._algo, dtype = algo, state.settings["lr"].dtype
        self._leaves, self._structure = flatten(state)
        with _Reads() as reads:
            algo.greedy(state, torch.zeros(1, observation_size(observation_space), dtype=dtype))
        weights = {weight: name for name, weight in named_weights(state).items()}
        self._names: dict[int, str] = {}
        for index, (path, leaf) in enumerate(named_leaves(state).items()):
            if storage_id(leaf) in reads.storages:
                name = self._names[index] = weights.get(leaf, path).replace(".", "_")
                if leaf in weights:
                    self.register_parameter(name, nn.Parameter(leaf, requires_grad=False))
                else:
                    self.register_buffer(name, leaf)

    def forward(self, obs: Any) -> Any:
        """Tensors nested as the spaces are, with any leading batch axes."""
        features = observation_encoder(self.observation_space)(obs)
        return action_decoder(self.action_space)(self._greedy(features))

    def act(self, obs: Any) -> Any:
        """The action for what `env.step` returned, or for a batch of that. NumPy in and out."""
        try:
            features = torch.from_numpy(observation_encoder(self.observation_space)(obs))
        except FnrlError:
            raise
        except (TypeError, ValueError, LookupError) as error:
            raise FnrlError(
                f"act takes an observation of {one_line(self.observation_space):.200}, or a batch; "
                f"got {one_line(obs):.80}; note that env.reset() returns (observation, info)"
            ) from error
        with torch.no_grad():
            action = self._greedy(features)
        raw = action_decoder(self.action_space)(tree_map(lambda x: x.numpy(force=True), action))
        return tree_map(lambda x: x[()], raw)

    def export(self, path: str | Path) -> None:
        """Write a `.pt2` file for `torch.export.load`. It takes a batch, and needs only torch."""
        example = _example(self.observation_space, next(self.parameters()).device)
        batch = torch.export.Dim("batch")
        shapes = tree_map(lambda _: {0: batch}, example)
        program = torch.export.export(self, (example,), dynamic_shapes=(shapes,))
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # torch's own
            program = program.run_decompositions({})  # torch 2.11 cannot store a network's `vmap`
        torch.export.save(program, path)

    def _greedy(self, features: Tensor) -> Any:
        own = {index: getattr(self, name) for index, name in self._names.items()}
        state = self._structure.unflatten([own.get(i, x) for i, x in enumerate(self._leaves)])
        return self._algo.greedy(state, features.to(next(self.parameters())))


class _Reads(DispatchMode):
    """Notes the memory of every tensor that an operator is given."""

    def __init__(self) -> None:
        super().__init__()
        self.storages: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = leaves((args, kwargs))
        self.storages |= {storage_id(x) for x in given if isinstance(x, Tensor)}
        return func(*args, **(kwargs or {}))


def _example(space: Any, device: torch.device) -> Any:
    """A batch of two observations."""
    if isinstance(space, spaces.Dict):
        return {name: _example(part, device) for name, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_example(part, device) for part in space)
    return torch.from_numpy(np.zeros((2, *space.shape), space.dtype)).to(device)
