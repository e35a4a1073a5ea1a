"""The working memory that one member's learning takes when it is vmapped, as on a GPU."""

from contextlib import closing
from typing import Any

import torch

from fnrl.algorithms.base import Algorithm, OffPolicy
from fnrl.algorithms.mbpo import FEWEST_ROWS
from fnrl.core.tree import take, tree_map
from fnrl.engine.meter import MemoryMeter
from fnrl.training.loops import LOOPS, iteration_steps
from fnrl.training.replay import ReplayTrainer, example_row
from fnrl.training.trainer import Sources, by_task


def working_bytes(algo: Algorithm, env: Sources) -> int:
    """Activations, gradients and new values, found by tracing the loop up to its first update."""
    meter, loop, warm_up = MemoryMeter(), LOOPS[algo.loop], 0
    if isinstance(algo, OffPolicy):
        algo = algo.replace(learning_starts=(warm_up := FEWEST_ROWS))
    steps = warm_up + iteration_steps(algo)
    with closing(loop([algo], [0], env, meter, torch.device("cpu"), steps)) as trainer:
        state, leading = take(trainer.state, 0), (1, loop.rollout_steps(algo), algo.num_envs)
        rows: Any = {
            task: example_row(algo.for_task(task), state, source)
            for task, source in by_task(env).items()
        }
        rollouts = tree_map(lambda x: x.new_zeros(*leading, *x.shape), rows)
        while trainer.steps <= warm_up:
            trainer.iterations += 1
            trainer.learn(rollouts.get(None, rollouts))
        if isinstance(trainer, ReplayTrainer):
            trainer.practise(1)  # updates that wait for an episode's end have not come yet
    return meter.total
