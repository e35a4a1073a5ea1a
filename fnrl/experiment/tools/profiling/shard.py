"""One shard under a stopwatch."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fnrl.algorithms.base import Algorithm, OffPolicy
from fnrl.core.call import Call
from fnrl.core.tree import tree_map
from fnrl.engine.compiled import CompiledCall
from fnrl.engine.phase import phase_name
from fnrl.experiment.tools.profiling.result import PhaseProfile
from fnrl.experiment.tools.profiling.stopwatch import Stopwatch, now
from fnrl.training.collectors import Acting, Collector, TensorCollector, count_step
from fnrl.training.loops import iteration_steps, make_trainer
from fnrl.training.trainer import Sources

ACTING_STEPS = 256


class TimedShard:
    """A trainer that has compiled its phases and made its first updates."""

    def __init__(
        self, algo: Algorithm, env: Sources, members: int, call: CompiledCall, device: torch.device
    ) -> None:
        self.members, self.device, self.call = members, device, call
        self.watch = Stopwatch(call, device)
        self.trainer = make_trainer([algo] * members, range(members), env, self.watch, device)
        warm_up = algo.learning_starts if isinstance(algo, OffPolicy) else 0
        while self.trainer.steps <= warm_up + iteration_steps(algo):
            self.trainer.iterate()
        self.compile_seconds = sum(c.trace_seconds + c.build_seconds for c in call.compilations)

    def run(self, seconds: float, call: Call | None = None) -> tuple[int, float]:
        """Train for at least `seconds`. Gives the member-steps, and the time that they took."""
        self.watch.call = call or self.call
        steps, start = self.trainer.steps, now(self.device)
        while self.trainer.steps == steps or now(self.device) - start < seconds:
            self.trainer.iterate()
        return self.members * (self.trainer.steps - steps), now(self.device) - start

    def rate(self, seconds: float, call: Call | None = None) -> float:
        steps, elapsed = self.run(seconds, call)
        return steps / elapsed

    def breakdown(self, seconds: float) -> tuple[list[PhaseProfile], dict[str, float], float]:
        """The phases, slowest first; the split of the time; and the FLOPs in a member-step."""
        self.watch.usage.clear()
        self.watch.running, collecting = True, self.trainer.collect_seconds
        steps, elapsed = self.run(seconds)
        self.watch.running, collecting = False, self.trainer.collect_seconds - collecting
        usage = self.watch.usage
        records = {each.name: each for each in self.call.compilations if each.name in usage}
        flops = {name: record.flops * usage[name].runs for name, record in records.items()}
        phases = [
            PhaseProfile(
                name,
                record.backend,
                usage[name].seconds / elapsed,
                flops[name] / usage[name].seconds,
                record.fallback,
            )
            for name, record in records.items()
        ]
        phases.sort(key=lambda phase: -phase.share)
        return phases, self._split(collecting, elapsed), sum(flops.values()) / steps

    def close(self) -> None:
        self.trainer.close()

    def _split(self, collecting: float, elapsed: float) -> dict[str, float]:
        usage = dict(self.watch.usage)
        alone = usage.pop(phase_name(Collector.decide), None)
        fused = usage.pop(phase_name(TensorCollector.rollout_step), None)
        usage.pop(phase_name(count_step), None)  # part of `collecting`
        acting = alone.seconds if alone else 0.0
        if fused:
            acting += min(fused.seconds, fused.runs * self._acting_seconds())
        updating = sum(each.seconds for each in usage.values())
        return {
            "acting": acting / elapsed,
            "environment": (collecting - acting) / elapsed,
            "update": updating / elapsed,
            "other": max(1 - (collecting + updating) / elapsed, 0.0),
        }

    def _acting_seconds(self) -> float:
        """One member's acting step, timed apart from the tensor environment it is fused with."""
        times = []
        for each in self.trainer.collectors.values():
            if isinstance(each, TensorCollector):
                # Each step has its own observation, or the scan would run the network only once.
                obs = torch.stack([each.env_state.obs] * ACTING_STEPS, 1)
                inputs = obs, self.trainer.state, each.tally.length == 0
                decide = partial(_decide, each)
                for _ in ("compile", "measure"):
                    acting, start = tree_map(torch.clone, each.acting), now(self.device)
                    self.call.scan(decide, acting, *inputs)
                times.append(now(self.device) - start)
        return sum(times) / (len(times) * ACTING_STEPS * self.members)


def _decide(
    collector: Collector, acting: Acting, obs: Tensor, state: Any, fresh: Tensor
) -> tuple[Acting, Any]:
    return collector.decide(acting, state, obs, fresh)
