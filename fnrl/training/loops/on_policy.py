"""The on-policy loop: one update from each fresh rollout."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fnrl.algorithms.base import OnPolicy
from fnrl.core.call import Call
from fnrl.training.loop_state import LoopState
from fnrl.training.loops.base import Learned, Loop, Stage, next_key


@dataclass(frozen=True)
class OnPolicyLoop(Loop[OnPolicy]):
    @property
    def rollout_steps(self) -> int:
        return self.algo.rollout_steps

    def stage(self, steps: int) -> Stage:
        if steps == 0 and self.algo.normalize_obs:
            return Stage(self.learn_first, until=self.iteration_steps)
        return Stage(self.learn)

    def learn(self, call: Call, loop: LoopState, rollout: Any) -> Learned:
        """The update sees the normaliser that the rollout acted with."""
        loop, noise = self._noise(call, loop)
        loop, updated = self.update(call, loop, rollout, noise, loop.alive)
        loop, observed = self.observe(call, loop, rollout)
        return loop, updated + observed

    def learn_first(self, call: Call, loop: LoopState, rollout: Any) -> Learned:
        """There are no statistics yet, and what was learned on raw observations would be lost."""
        loop, noise = self._noise(call, loop)
        loop, observed = self.observe(call, loop, rollout)
        loop, updated = self.update(call, loop, rollout, noise, loop.alive)
        return loop, observed + updated

    def _noise(self, call: Call, loop: LoopState) -> tuple[LoopState, Any]:
        sampling, noise = call.step(self.draw_noise, loop.sampling, loop.state, where=loop.alive)
        return loop._replace(sampling=sampling), noise

    def draw_noise(self, stream: Tensor, state: Any) -> tuple[Tensor, Any]:
        stream, key = next_key(stream)
        return stream, self.algo.update_noise(state, key)
