"""Scoring members again, whose stored scores are not those that the call would give."""

from contextlib import suppress
from dataclasses import replace

import torch

from fnrl.core.errors import FnrlError
from fnrl.experiment.plan.needs import needs_of
from fnrl.experiment.plan.planning import Outdated, Plan
from fnrl.experiment.plan.rebuilding import rebuild_sweep
from fnrl.experiment.plan.sweep import Named, checked
from fnrl.experiment.store.checkpoints import PURPOSES
from fnrl.experiment.store.directory import Store
from fnrl.experiment.store.outdated import set_aside_returns, set_aside_scores
from fnrl.experiment.store.stored_shard import StoredShard


def rescored(plan: Plan, store: Store) -> Plan:
    """Set aside what is outdated, and name the finished members that need none of the user's code.

    Any others have no score until a call names them.
    """
    manifest, due, unfinished = plan.manifest, set[int](), set[int]()
    for number in range(len(manifest.shards) if plan.outdated else 0):
        if not (indices := {index for index, _ in manifest.residents(number).values()}):
            continue
        shard = StoredShard(store.directory, manifest, number, None)
        checkpoint, outdated = shard.checkpoint, plan.outdated.get(shard.env_name)
        if not (checkpoint and (checkpoint.all_stopped or shard.steps >= manifest.target(number))):
            unfinished |= indices
        if not (checkpoint and outdated):
            continue
        if outdated == Outdated.RETURNS:
            set_aside_returns(shard.directory, shard.steps)
        if outdated > Outdated.UNENDED or _lacks_a_score(shard):
            set_aside_scores(shard.directory)
            due |= indices
    return _naming(plan, sorted(due - unfinished - plan.named.algos.keys()))


def _lacks_a_score(shard: StoredShard) -> bool:
    return any(shard.scores(purpose).isnan().any() for purpose in PURPOSES)


def _naming(plan: Plan, indices: list[int]) -> Plan:
    algos, envs, needs = dict(plan.named.algos), dict(plan.named.envs), dict(plan.needs)
    manifest, device = plan.manifest, torch.device(plan.options.device)
    for index in indices:
        with suppress(FnrlError):
            sweep = checked(rebuild_sweep(manifest, [index], envs, {}), False)
            (needs[index],) = needs_of(sweep, [manifest.terms[index].steps], device)
            algos[index], envs = sweep.configurations[0].algo, sweep.envs
    return replace(plan, named=Named(algos, envs), needs=needs)
