"""An instance of a Gymnasium environment in a trial, which can be reset and played again."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch

from fnrl.core.errors import FnrlError
from fnrl.core.holders import GLOBAL_GENERATORS
from fnrl.envs.batch import episode_seed
from fnrl.envs.gymnasium.batch import GymnasiumBatch
from fnrl.envs.gymnasium.bridge import Bridge
from fnrl.envs.gymnasium.vectors import local_envs
from fnrl.envs.soundness.places import intercept, note_draws
from fnrl.envs.soundness.plays import Play, Trace
from fnrl.envs.soundness.snapshots import fingerprint, generator_states
from fnrl.envs.trial_policies import TrialPolicy

Guard = Callable[[], AbstractContextManager[Any]]
Resetting = Callable[[Any, Callable[[], Any]], Any]  # takes an environment, and calls its reset
States = dict[tuple[str, int], bytes]  # of generators, by their place's name and their index there


class Instance(Play):
    """
    Args:
        size: the number of environments that one call of `make` gives.
        draws: gains the names of the global generators that it uses.

    Attributes:
        strayed: its `generator_states` as it last began to stray.
    """

    def __init__(
        self,
        make: Callable[[], Any],
        size: int,
        policy: TrialPolicy,
        draws: set[str],
        key: int = 0,
        resetting: Resetting = lambda env, reset: reset(),
    ) -> None:
        self._global_states: States = {}
        self.strayed: States = {}
        self._seeds = np.array([[episode_seed(key, index, 0) for index in range(size)]])
        watched = partial(self._watched, make, draws, resetting)
        self.batch = GymnasiumBatch(partial(Bridge, watched, num_envs=size), torch.tensor([key]))
        super().__init__(self.batch, policy)

    def _watched(self, make: Callable[[], Any], draws: set[str], resetting: Resetting) -> Any:
        """Only within its `reset` and `step` are the global generators its own streams."""

        def reset(call: Callable[[], Any]) -> Any:
            result = resetting(env, call)
            self._global_states = {(k, 0): fingerprint(x) for k, x in GLOBAL_GENERATORS.items()}
            return result

        self.env = env = make()
        for each in local_envs(env):
            note_draws(each, draws, "reset", "step")
        intercept([*local_envs(env), env][0], "reset", reset)
        return env

    def generator_states(self) -> States:
        """Of the global generators, as the last reset left them; and of its own."""
        held = generator_states(self.env).items()
        return self._global_states | {(k, i): x for k, states in held for i, x in enumerate(states)}

    def restart(self, strays: bool = False) -> "Instance":
        """With its first seed, or if it `strays` with another seed and other actions."""
        seeds = self._seeds // 2 if strays else self._seeds if self.strays else None
        self.batch.restart(seeds)  # given seeds may make it anew
        self.number, self.strays = 0, strays
        self._begin()
        if strays:
            self.strayed = self.generator_states()
        return self

    def played_beside(self, other: "Instance", steps: int, guard: Guard = nullcontext) -> Trace:
        """`guard` surrounds each move of the other. A fault cuts the trace short."""
        try:
            with guard():
                other.restart(strays=True)
            for _ in range(steps):
                self.step()
                with guard():
                    other.step()
        except FnrlError:
            return self.trace[:-1]
        return self.trace


Opener = Callable[..., Instance]  # takes any `key` and `resetting`
