"""The loops, by the name that an algorithm gives in `loop`."""

from typing import Any

from fnrl.algorithms.base import Algorithm
from fnrl.training.loops.base import Loop
from fnrl.training.loops.episodic import EpisodicLoop
from fnrl.training.loops.on_policy import OnPolicyLoop
from fnrl.training.loops.replay import ReplayLoop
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


def loop_of(algo: Algorithm, env: Sources) -> Loop[Any]:
    return LOOPS[algo.loop].of(algo, env)
