"""The on-policy loop: one update from each fresh rollout."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fnrl.algorithms.base import OnPolicy
from fnrl.algorithms.common.kept_values import FRAMES
from fnrl.algorithms.ppo import PPO
from fnrl.core.call import Call
from fnrl.data.frames import forget_frames, with_flat_observations
from fnrl.training.frame_rings import most_frames
from fnrl.training.loop_state import LoopState, next_key
from fnrl.training.loops.base import Buffer, Learned, Loop, Stage


@dataclass(frozen=True)
class OnPolicyLoop(Loop[OnPolicy]):
    @property
    def rollout_steps(self) -> int:
        return self.algo.rollout_steps

    def frame_buffers(self) -> list[Buffer]:
        """Room for the worst case. A CPU gives memory only to the part that is used."""
        sizes = ((image, most_frames(image, self.iteration_steps)) for image in self.images)
        return [Buffer(i.blank_frame(), size, turns_over=True, stored=False) for i, size in sizes]

    def stage(self, steps: int) -> Stage:
        if steps == 0 and self.algo.normalize_obs:
            return Stage(self.learn_first, until=self.iteration_steps)
        return Stage(self.learn)

    def learn(self, call: Call, loop: LoopState, rollout: Any) -> Learned:
        """The update sees the normaliser that the rollout acted with."""
        loop, noise = self._noise(call, loop)
        loop, updated = self.update(call, loop, self._batch(call, loop, rollout), noise, loop.alive)
        loop, observed = self.observe(call, loop, rollout)
        return self._without_frames(call, loop), updated + observed

    def learn_first(self, call: Call, loop: LoopState, rollout: Any) -> Learned:
        """There are no statistics yet, and what was learned on raw observations would be lost."""
        loop, noise = self._noise(call, loop)
        loop, observed = self.observe(call, loop, rollout)
        loop, updated = self.update(call, loop, self._batch(call, loop, rollout), noise, loop.alive)
        return self._without_frames(call, loop), observed + updated

    def _batch(self, call: Call, loop: LoopState, rollout: Any) -> Any:
        """With an encoder, PPO's update looks frames up itself, a minibatch at a time."""
        if not loop.frames:
            return rollout
        if type(self.algo).run_update is PPO.run_update and loop.state.encoder:
            return rollout._replace(extras=rollout.extras | {FRAMES: loop.frames})
        return call(with_flat_observations, rollout, loop.frames)

    def _without_frames(self, call: Call, loop: LoopState) -> LoopState:
        if not loop.frames:
            return loop
        return loop._replace(frames=call.step(forget_frames, loop.frames)[0])

    def _noise(self, call: Call, loop: LoopState) -> tuple[LoopState, Any]:
        sampling, noise = call.step(self.draw_noise, loop.sampling, loop.state, where=loop.alive)
        return loop._replace(sampling=sampling), noise

    def draw_noise(self, stream: Tensor, state: Any) -> tuple[Tensor, Any]:
        stream, key = next_key(stream)
        return stream, self.algo.update_noise(state, key)
