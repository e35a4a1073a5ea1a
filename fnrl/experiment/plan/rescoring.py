"""Scoring members again, whose stored scores are not those that the call would give."""

from contextlib import suppress
from dataclasses import replace

import torch

from fnrl.core.errors import FnrlError
from fnrl.experiment.plan.needs import needs_of
from fnrl.experiment.plan.planning import Outdated, Plan
from fnrl.experiment.plan.rebuilding import rebuild_sweep
from fnrl.experiment.plan.sweep import GivenCode, checked
from fnrl.experiment.store.checkpoints import PURPOSES
from fnrl.experiment.store.directory import Store
from fnrl.experiment.store.identity import ConfigurationRecord
from fnrl.experiment.store.outdated import set_aside_returns, set_aside_scores
from fnrl.experiment.store.stored_shard import StoredShard

_STATELESS = ("policy_loss", "value_loss", "critic_loss", "actor_loss", "lr_schedule")


def rescored(plan: Plan, store: Store) -> Plan:
    """Set aside what is outdated, and name the finished members that need no code to be scored.

    Any others have no score until a call names them.
    """
    if not plan.outdated:
        return plan
    manifest, due, unfinished = plan.manifest, set[int](), set[int]()
    for number in range(len(manifest.shards)):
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


def _to_score(configuration: ConfigurationRecord) -> ConfigurationRecord:
    """With defaults in place of the functions that leave no trace in a member's state."""
    settings = {name: x for name, x in configuration.settings.items() if name not in _STATELESS}
    return replace(configuration, settings=settings, point={})


def _naming(plan: Plan, indices: list[int]) -> Plan:
    algos, envs, needs = dict(plan.named.algos), dict(plan.named.envs), dict(plan.needs)
    manifest = replace(
        plan.manifest, configurations=[*map(_to_score, plan.manifest.configurations)]
    )
    device = torch.device(plan.options.device)
    for index in indices:
        with suppress(FnrlError):
            sweep = checked(rebuild_sweep(manifest, [index], envs, {}), False)
            (needs[index],) = needs_of(sweep, [manifest.requests[index].steps], device)
            algos[index], envs = sweep.configurations[0].algo, sweep.envs
    return replace(plan, named=GivenCode(algos, envs), needs=needs)
