"""The staged loop: the replay loop, with one replay for each stage."""

from typing import Any

from torch import Tensor

from fnrl.algorithms.base import OffPolicy
from fnrl.algorithms.multistage import StageBatch
from fnrl.core import random
from fnrl.data.replay import Ring
from fnrl.data.transition import Transition
from fnrl.training.replay import ReplayTrainer
from fnrl.training.trainer import Buffer, Sources


class StagedTrainer(ReplayTrainer[OffPolicy]):
    @classmethod
    def buffer_layout(cls, algo: OffPolicy, state: Any, env: Sources) -> dict[str, Buffer]:
        layout = super().buffer_layout(algo, state, env)["replay"]
        return {f"stage{stage}": layout for stage in range(len(state.units))}

    def store(self, rows: Transition) -> None:
        """A transition belongs to the stage that it started in."""
        for stage, buffer in enumerate(self.buffers.values()):
            buffer.add(rows, where=self.state.stages.is_in(stage, rows.obs))

    def draw_batch(self, key: Tensor, *rings: Ring) -> tuple[StageBatch, ...]:
        size = self.algo.batch_size
        return tuple(
            StageBatch(ring.sample(random.fold_in(key, stage), size), ready=ring.size >= size)
            for stage, ring in enumerate(rings)
        )
