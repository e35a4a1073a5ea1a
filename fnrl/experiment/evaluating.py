"""New episodes for the members of a stored run."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fnrl.engine.calls import make_call
from fnrl.engine.reproducible import reproducible
from fnrl.envs.source import EnvSource
from fnrl.experiment.member import Member
from fnrl.experiment.store.stored_shard import StoredShard
from fnrl.training.evaluation import Evaluator
from fnrl.training.untrained_policy import trial_policy_for


def evaluated(
    members: Sequence[Member],
    shards: Sequence[tuple[StoredShard, np.ndarray]],
    episodes: int,
    purpose: str,
    logged: tuple[str, ...],
    *,
    task: str | None,
    env: Any,
    algo: Any,
    greedy: bool | None,
) -> np.ndarray:
    """`[members, episodes]`: returns, or else the one `logged` key. See `Run.evaluate`."""
    results = np.full((len(members), episodes), np.nan)
    healthy = np.array([member.status != "diverged" for member in members])
    sources: dict[tuple[Path, str], EnvSource] = {}
    for shard, indices in shards:
        present, options = indices >= 0, shard.manifest.options
        member, place = members[indices[present][0]], (shard.directory.parent, shard.env_name)
        with reproducible(options.dtype):
            trained = member._trained_with.algorithm(member._slot, algo)
            if place not in sources:
                sources[place] = member._trained_with.source(task, env, trial_policy_for([trained]))
            if not shard.checkpoint:
                continue
            acting, state = shard.agent(trained, task, shard.tensors("state."), stacked=True)
            seeds, wanted = [seed for _, seed in shard.slots], present & healthy[indices]
            evaluator = Evaluator(
                acting,
                replace(sources[place], logged=logged),
                episodes,
                make_call(False),
                greedy=options.eval_greedy if greedy is None else greedy,
                max_steps=options.eval_max_steps,
            )
            with closing(evaluator):
                evaluator.envs.most = options.max_envs
                played = evaluator.play(state, seeds, purpose, torch.from_numpy(wanted))
            results[indices[present]] = played[present, :, -1]
    return results
