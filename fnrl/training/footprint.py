"""The working memory that one member's learning takes when it is vmapped, as on a GPU."""

from contextlib import closing
from typing import Any

from fnrl.algorithms.base import Algorithm, OffPolicy
from fnrl.algorithms.mbpo import FEWEST_ROWS
from fnrl.core.tree import take, tree_map
from fnrl.engine.meter import MemoryMeter
from fnrl.training.loop_table import loop_of
from fnrl.training.loops.replay import example_row
from fnrl.training.sources import Sources, by_task
from fnrl.training.trainer import Trainer


def working_bytes(algo: Algorithm, env: Sources) -> int:
    """Activations, gradients and new values, found by tracing the loop's first update."""
    meter, warm_up = MemoryMeter(), 0
    if isinstance(algo, OffPolicy):
        algo = algo.replace(learning_starts=(warm_up := FEWEST_ROWS))
    loop = loop_of(algo, env)
    with closing(Trainer([algo], [0], env, meter, most_steps=warm_up + 1)) as trainer:
        state, leading = take(trainer.state, 0), (1, loop.rollout_steps, algo.num_envs)
        rows: Any = {
            task: example_row(algo.for_task(task), state, source, loop.images)
            for task, source in by_task(env).items()
        }
        rollouts = tree_map(lambda x: x.new_zeros(*leading, *x.shape), rows)
        for ring in trainer.buffers.values():
            ring.added.fill_(warm_up)
        stage = loop.stage(warm_up // loop.iteration_steps * loop.iteration_steps)
        stage.learn(meter, trainer.current, rollouts.get(None, rollouts))
        if stage.further:
            loop.further_update(meter, trainer.current)
    return meter.total
