"""Gymnasium environments as an `EnvBatch`, in this process or spread over several."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fnrl.core.tree import tree_map
from fnrl.envs.batch import HostOutputs
from fnrl.envs.gymnasium.action_log import kept_steps
from fnrl.envs.gymnasium.parts import Part, open_parts
from fnrl.envs.outcome import Outcome


class GymnasiumBatch:
    """Each of `processes` steps some of the members. Their results do not depend on how many."""

    def __init__(
        self, make: Callable[[], Any], keys: Tensor, num_envs: int, processes: int
    ) -> None:
        with ExitStack() as stack:
            self._parts: list[Part] = open_parts(make, keys.cpu(), num_envs, processes, stack)
            obs = np.concatenate([part.receive() for part in self._parts])
            self._closing = stack.pop_all()
        self._outputs = HostOutputs(obs.shape, keys.device)
        self._arrays = self._outputs.arrays
        self._arrays[0][:] = obs
        self._outputs.upload()

    def observe(self) -> Tensor:
        return self._outputs.obs

    def step(self, action: Any, active: Tensor | None) -> Outcome[Tensor]:
        given = action.numpy(force=True) if isinstance(action, Tensor) else tree_map(_array, action)
        for part in self._parts:
            rows = part.members
            own = {k: x[rows] for k, x in given.items()} if isinstance(given, dict) else given[rows]
            part.send("step", own, None if active is None else active.numpy()[rows])
        for part in self._parts:
            for array, values in zip(self._arrays, part.receive(), strict=True):
                array[part.members] = values
        self._outputs.upload()
        return self._outputs.outcome

    def snapshot(self) -> dict[str, Tensor]:
        for part in self._parts:
            part.send("snapshot")
        pieces = [part.receive() for part in self._parts]
        return {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}

    def restore(self, snapshot: Mapping[str, Tensor]) -> Tensor:
        # The members' actions are laid end to end. Everything else has a row for each member.
        ends = np.cumsum([0, *kept_steps(snapshot["length"].numpy()).max(1)])
        for part in self._parts:
            steps = slice(ends[part.members.start], ends[part.members.stop])
            own = {
                n: x[steps if n.startswith("actions") else part.members]
                for n, x in snapshot.items()
            }
            part.send("restore", own)
        lost = np.zeros_like(self._arrays[-1])
        for part in self._parts:
            self._arrays[0][part.members], lost[part.members] = part.receive()
        self._outputs.upload()
        return torch.from_numpy(lost).to(self._outputs.obs.device)

    def close(self) -> None:
        self._closing.close()


def _array(x: Tensor) -> np.ndarray:
    return x.numpy(force=True)
