"""The loops, by the name that an algorithm gives in `loop`."""

from typing import Any

from fnrl.algorithms.base import Algorithm
from fnrl.algorithms.common.sampled_rows import has_sampler
from fnrl.training.loops.base import Loop
from fnrl.training.loops.episodic import EpisodicLoop, SampledEpisodicLoop
from fnrl.training.loops.on_policy import OnPolicyLoop
from fnrl.training.loops.replay import ReplayLoop
from fnrl.training.loops.sampled import SampledLoop
from fnrl.training.loops.staged import StagedLoop
from fnrl.training.model_based.loop import ModelBasedLoop
from fnrl.training.sources import Sources

LOOPS: dict[str, type[Loop[Any]]] = {
    "on_policy": OnPolicyLoop,
    "replay": ReplayLoop,
    "episodic": EpisodicLoop,
    "staged": StagedLoop,
    "model_based": ModelBasedLoop,
}
_SAMPLED: dict[str, type[Loop[Any]]] = {"replay": SampledLoop, "episodic": SampledEpisodicLoop}


def loop_of(algo: Algorithm, env: Sources) -> Loop[Any]:
    loops = _SAMPLED if algo.loop in _SAMPLED and has_sampler(algo) else LOOPS
    return loops[algo.loop].of(algo, env)
