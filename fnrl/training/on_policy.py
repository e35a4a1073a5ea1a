"""The on-policy loop: one update from each fresh rollout."""

from typing import Any

from torch import Tensor

from fnrl.algorithms.base import OnPolicy
from fnrl.training.trainer import Trainer, next_key


class OnPolicyTrainer(Trainer[OnPolicy]):
    @staticmethod
    def rollout_steps(algo: OnPolicy) -> int:
        return algo.rollout_steps

    def learn(self, rollout: Any) -> None:
        self.sampling, noise = self.call.step(self.draw_noise, self.sampling, self.state)
        if self.iterations == 1 and self.algo.normalize_obs:
            # There are no statistics yet, and what was learned on raw observations would be lost.
            self.observe(rollout)
            self.update(rollout, noise)
        else:
            # The update sees the normaliser that the rollout acted with.
            self.update(rollout, noise)
            self.observe(rollout)

    def draw_noise(self, stream: Tensor, state: Any) -> tuple[Tensor, Any]:
        stream, key = next_key(stream)
        return stream, self.algo.update_noise(state, key)
