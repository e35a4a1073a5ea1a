"""The replay loop with all that comes before an update in one phase.

When a rollout is a single step, the Python around collecting, storing, observing and sampling costs
more than they do. Eager code would copy the ring to write to it, so only compiled code comes here.
"""

from typing import Any

import torch
from torch import Tensor

from fnrl.algorithms.base import Algorithm, OffPolicy
from fnrl.core.call import Call, direct
from fnrl.core.tree import tree_map
from fnrl.engine.compiled import CompiledCall
from fnrl.envs.source import EnvSource
from fnrl.training.collectors import TensorCollector
from fnrl.training.replay import ReplayTrainer, updates_per_round
from fnrl.training.trainer import Sources


class FusedReplayTrainer(ReplayTrainer[OffPolicy]):
    collectors: dict[str | None, TensorCollector]  # type: ignore[assignment]

    @staticmethod
    def suits(algo: Algorithm, env: Sources, call: Call, device: torch.device) -> bool:
        return (
            isinstance(algo, OffPolicy)
            and algo.loop == "replay"
            and algo.train_freq == 1
            and updates_per_round(algo) > 0
            and algo.num_envs <= algo.buffer_size
            and isinstance(env, EnvSource)
            and env.tensor is not None
            and isinstance(call, CompiledCall)
            and device.type == "cpu"
        )

    def collect_and_learn(self) -> None:
        own, replay = self.collectors[None], self.buffers["replay"]
        carry = self.state, (own.acting, own.env_state, own.tally), self.sampling, replay.rings
        carry, (finished, metrics, sampled) = own.call.step(self.gather, carry, self.alive)
        self.state, (own.acting, own.env_state, own.tally), self.sampling, replay.rings = carry
        self.logbook.add_episodes(None, self.steps, finished)
        self.logbook.add_metrics(metrics)
        self.iterations += 1
        if self.steps > self.algo.learning_starts:
            self.update(*sampled)
            self.practise(updates_per_round(self.algo) - 1)

    def gather(self, carry: Any, alive: Tensor) -> tuple[Any, Any]:
        """Step, store, observe and sample. The sampling stream moves only if an update follows."""
        state, playing, stream, ring = carry
        playing, step = self.collectors[None].rollout_step(playing, state)
        ring = ring.including(step[0])
        rollout, finished = tree_map(lambda x: x[None], step)
        state, metrics = direct.step(self.algo.observe, state, rollout, where=alive)
        moved, sampled = self.sample(stream, state, ring)
        due = alive & (state.experience.steps > self.algo.learning_starts)
        return (state, playing, torch.where(due, moved, stream), ring), (finished, metrics, sampled)
