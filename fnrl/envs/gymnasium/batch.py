"""Gymnasium environments as an `EnvBatch`, in this process or spread over several."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fnrl.core.tree import take
from fnrl.envs.batch import HostOutputs
from fnrl.envs.generators import ALL
from fnrl.envs.gymnasium.action_log import kept_steps
from fnrl.envs.gymnasium.bridge import Bridge
from fnrl.envs.gymnasium.parts import InlinePart, Part, open_parts
from fnrl.envs.outcome import Outcome


class GymnasiumBatch:
    """Each of `processes` steps some of the members. Their results do not depend on how many."""

    def __init__(
        self,
        make: Callable[[], Any],
        keys: Tensor,
        num_envs: int,
        processes: int,
        logged: Sequence[str] = (),
        is_shaped: bool = False,
        isolated: Collection[str] = ALL,
    ) -> None:
        with ExitStack() as stack:
            opening = partial(
                Bridge,
                make,
                num_envs=num_envs,
                logged=logged,
                is_shaped=is_shaped,
                isolated=isolated,
            )
            self._parts: list[Part] = open_parts(opening, keys.cpu(), processes, stack)
            obs = np.concatenate([part.receive() for part in self._parts])
            self._closing = stack.pop_all()
        first = self._parts[0]
        self._here = here = first.envs if isinstance(first, InlinePart) else None
        self._outputs = (
            HostOutputs((here.obs, here.logged, *here.outcome), keys.device)
            if here
            else HostOutputs.blank(obs.shape, len(logged) + 2 * is_shaped, keys.device)
        )
        self._arrays, self.dtypes = self._outputs.arrays, here.dtypes if here else {}
        self._arrays[0][:] = obs
        self._outputs.upload()

    def observe(self) -> Tensor:
        return self._outputs.obs

    def logged(self) -> Tensor:
        return self._outputs.logged

    def restart(self, seeds: np.ndarray | None, anew: bool = False) -> None:
        """As `Bridge.restart`."""
        for part in self._parts:
            part.send("restart", None if seeds is None else seeds[part.members], anew)
        for part in self._parts:
            self._arrays[0][part.members] = part.receive()
        self._outputs.upload()

    def step(self, action: Any, active: Tensor | None) -> Outcome[Tensor]:
        given, moving = self._outputs.download(action), None if active is None else active.numpy()
        if self._here:
            self._here.step(given, moving)
        else:
            self._step_parts(given, moving)
        self._outputs.upload()
        return self._outputs.outcome

    def _step_parts(self, action: Any, active: np.ndarray | None) -> None:
        for part in self._parts:
            part.send("step", *take((action, active), part.members))
        for part in self._parts:
            for array, values in zip(self._arrays, part.receive(), strict=True):
                array[part.members] = values

    def mark(self) -> None:
        self._here.mark() if self._here else self._ask_all("mark")

    def roll_back(self) -> None:
        self._ask_all("roll_back")

    def _ask_all(self, request: str) -> list[Any]:
        for part in self._parts:
            part.send(request)
        return [part.receive() for part in self._parts]

    def snapshot(self) -> dict[str, Tensor]:
        pieces = self._ask_all("snapshot")
        return {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}

    def restore(self, snapshot: Mapping[str, Tensor]) -> Tensor:
        # The members' actions are laid end to end. Everything else has a row for each member.
        ends = np.cumsum([0, *kept_steps(snapshot["length"].numpy()).max(1)])
        for part in self._parts:
            steps = slice(ends[part.members.start], ends[part.members.stop])
            share = {
                n: x[steps if n.startswith("actions") else part.members]
                for n, x in snapshot.items()
            }
            part.send("restore", share)
        lost = np.zeros_like(self._arrays[-1])
        for part in self._parts:
            self._arrays[0][part.members], lost[part.members] = part.receive()
        self._outputs.upload()
        return torch.from_numpy(lost).to(self._outputs.obs.device)

    def close(self) -> None:
        self._closing.close()
