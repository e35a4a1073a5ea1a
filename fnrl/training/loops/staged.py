"""The staged loop: the replay loop, with one replay for each stage of an episode."""

from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from fnrl.algorithms.base import OffPolicy
from fnrl.algorithms.common.stages import Stages
from fnrl.algorithms.multistage import StageBatch
from fnrl.core import random
from fnrl.core.call import Call, Scattering
from fnrl.data.replay import Put, Ring
from fnrl.data.transition import Transition
from fnrl.training.loop_state import LoopState
from fnrl.training.loops.base import Buffer
from fnrl.training.loops.replay import ReplayLoop, as_rows
from fnrl.training.sources import Sources

Rings = dict[str, Ring]


def _name(stage: int) -> str:
    return f"stage{stage}"


@Scattering
def store_by_stage(
    put: Put, rings: Rings, stages: Stages, rollout: Transition
) -> tuple[Rings, tuple[()]]:
    """A transition belongs to the stage that it started in."""
    rows = as_rows(rollout)
    return {
        _name(stage): rings[_name(stage)].including(rows, put, stages.is_in(stage, rows.obs))
        for stage in range(len(rings))
    }, ()


@dataclass(frozen=True)
class StagedLoop(ReplayLoop[OffPolicy]):
    @classmethod
    def of(cls, algo: OffPolicy, env: Sources) -> Self:
        return cls(algo)  # with no images, since a row's stage is read from its observation

    def buffers(self, state: Any, env: Sources) -> dict[str, Buffer]:
        buffer = super().buffers(state, env)["replay"]
        return {_name(stage): buffer for stage in range(len(state.units))}

    def store(self, call: Call, loop: LoopState, rollout: Transition) -> LoopState:
        rings, _ = call.step(store_by_stage, loop.buffers, loop.state.stages, rollout)
        return loop._replace(buffers=rings)

    def draw_batch(self, key: Tensor, rings: Rings) -> tuple[StageBatch, ...]:
        size, ordered = self.algo.batch_size, (rings[_name(stage)] for stage in range(len(rings)))
        return tuple(
            StageBatch(ring.sample(random.fold_in(key, stage), size), ready=ring.size >= size)
            for stage, ring in enumerate(ordered)
        )
