"""Steps environments of any kind outside training: for their trial, their evidence and checks."""

from contextlib import ExitStack
from functools import lru_cache
from typing import Any

from torch import Tensor

from fnrl.core import random
from fnrl.core.tree import stack, take, tree_map
from fnrl.envs.batch import Steppable
from fnrl.envs.codecs import random_action
from fnrl.envs.outcome import Outcome
from fnrl.envs.tensor.env import TensorBatch
from fnrl.envs.trial_policies import TrialPolicy, random_legal

BLOCK = 100  # steps whose random actions are drawn at once, since a draw costs more than a step
AHEAD = 10**6  # steps, for a member that strays


class Driver:
    """An action depends only on the step's number and the observation, so members act alike.

    Step 0 is the policy's. Later ones are random, wherever it is known which actions are legal.

    Attributes:
        number: of the next step.
        stops: whether it stops at a mask that allows nothing, or leaves that to `envs` to report.
        strays: whether the first member takes other random actions than the rest.
        action, outcome: of the last step.
    """

    action: Any
    outcome: Outcome[Tensor]

    def __init__(
        self, envs: Steppable, policy: TrialPolicy, number: int = 0, stops: bool = True
    ) -> None:
        self.envs, self._policy, self.number, self.stops = envs, policy, number, stops
        self.strays = False
        shape = BLOCK, envs.observe().shape[1]
        self._block = lru_cache(2)(lambda n: random_action(policy.space, shape, random.key(n)))
        closing = ExitStack()
        closing.callback(envs.close)
        self.close = closing.close  # which may be called twice

    def step(self) -> bool:
        """False if there is no action to take."""
        if (action := self._choose(self.envs.observe())) is None:
            return False
        self.action, self.outcome = action, self.envs.step(action, None)
        self.number += 1
        return True

    def _choose(self, obs: Tensor) -> Any:
        space, act, mask, is_free = self._policy
        if mask and self.stops and mask.is_empty(obs).any():
            return None
        if not (self.number and (is_free or mask)):
            return act(obs)
        numbers = [self.number + self.strays * AHEAD] + [self.number] * (len(obs) - 1)
        if mask is None:
            return stack([take(self._block(number // BLOCK), number % BLOCK) for number in numbers])
        rows = zip(obs, numbers, strict=True)
        return stack([random_legal(space, mask, row, random.key(number)) for row, number in rows])


class EagerBatch:
    """A `TensorBatch` that holds its state, as one member's `Steppable` environments."""

    def __init__(self, batch: TensorBatch) -> None:
        self._batch, self.state = batch, batch.start(random.key(0))

    def observe(self) -> Tensor:
        return self.state.obs[None]

    def step(self, action: Any, active: Tensor | None) -> Outcome[Tensor]:
        self.state, outcome = self._batch.step(self.state, take(action, 0))
        self._batch.check(self.state)
        return tree_map(lambda x: x[None], outcome)

    def close(self) -> None:
        """It holds only tensors."""
