"""Scoring members again, whose stored scores are not those that the call would give."""

from contextlib import suppress
from dataclasses import replace
from enum import IntEnum
from pathlib import Path

import torch

from fnrl.core.errors import FnrlError
from fnrl.experiment.plan.needs import needs_of
from fnrl.experiment.plan.planning import Plan
from fnrl.experiment.plan.rebuilding import rebuild_sweep
from fnrl.experiment.plan.sweep import GivenCode, checked
from fnrl.experiment.store import upgrade
from fnrl.experiment.store.checkpoints import PURPOSES
from fnrl.experiment.store.directory import Store
from fnrl.experiment.store.evidence.record import has_other_outputs
from fnrl.experiment.store.manifest import Manifest
from fnrl.experiment.store.outdated import set_aside_returns, set_aside_scores
from fnrl.experiment.store.stored_shard import StoredShard
from fnrl.training.evaluation import EVAL_MAX_STEPS

_STATELESS = ("policy_loss", "value_loss", "critic_loss", "actor_loss", "lr_schedule")


class Outdated(IntEnum):
    """How much of what a run has stored for an environment no longer holds. Each has the last."""

    UNENDED = 1  # the lack of a score, for episodes that reached the cap
    SCORES = 2
    RETURNS = 3  # of logged episodes and evaluations


def rescored(plan: Plan, store: Store) -> Plan:
    """Set aside what is outdated, and name the finished members that need no code to be scored.

    Any others have no score until a call names them.
    """
    by_env = store.manifest and _outdated(store.manifest, plan.manifest, store.directory)
    if not by_env:
        return plan
    manifest, due, unfinished = plan.manifest, set[int](), set[int]()
    for number in range(len(manifest.shards)):
        if not (indices := {index for index, _ in manifest.residents(number).values()}):
            continue
        shard = StoredShard(store.directory, manifest, number, None)
        checkpoint, outdated = shard.checkpoint, by_env.get(shard.env_name)
        if not (checkpoint and (checkpoint.all_stopped or shard.steps >= manifest.target(number))):
            unfinished |= indices
        if not (checkpoint and outdated):
            continue
        if outdated == Outdated.RETURNS:
            set_aside_returns(shard.directory, shard.steps)
        if outdated > Outdated.UNENDED or any(shard.scores(p).isnan().any() for p in PURPOSES):
            set_aside_scores(shard.directory)
            due |= indices
    return _naming(plan, sorted(due - unfinished - plan.named.algos.keys()))


def _outdated(was: Manifest, now: Manifest, directory: Path) -> dict[str, Outdated]:
    found, old_cap, cap = {}, was.options.eval_max_steps, now.options.eval_max_steps
    for name in was.environments.keys() & now.environments.keys():
        levels, before, after = [], was.environments[name], now.environments[name]
        for old, new in ((before[task], after[task]) for task in before.keys() & after.keys()):
            if cap and cap != old_cap:
                limit = (old.eval_env or old).max_steps or 0
                is_raised = cap >= (old_cap or max(limit, EVAL_MAX_STEPS))
                levels.append(Outdated.UNENDED if is_raised else Outdated.SCORES)
            if upgrade.doubts_about_scores(old, new) or was.edits_to(name) != now.edits_to(name):
                levels.append(Outdated.SCORES)
            if upgrade.logged_a_training_signal(old, new):
                upgrade.refuse_a_search(directory)
                levels.append(Outdated.RETURNS)
            if old.behaviour and new.behaviour and has_other_outputs(old.behaviour, new.behaviour):
                levels.append(Outdated.RETURNS)
        if levels:
            found[name] = max(levels)
    return found


def _naming(plan: Plan, indices: list[int]) -> Plan:
    algos, envs, needs = dict(plan.named.algos), dict(plan.named.envs), dict(plan.needs)
    plain = [  # defaults stand in for the functions that leave no trace in a member's state
        replace(c, settings={n: x for n, x in c.settings.items() if n not in _STATELESS}, point={})
        for c in plan.manifest.configurations
    ]
    manifest = replace(plan.manifest, configurations=plain)
    device = torch.device(plan.options.device)
    for index in indices:
        with suppress(FnrlError):
            sweep = checked(rebuild_sweep(manifest, [index], envs, {}), False)
            (needs[index],) = needs_of(sweep, [manifest.requests[index].steps], device)
            algos[index], envs = sweep.configurations[0].algo, sweep.envs
    return replace(plan, named=GivenCode(algos, envs), needs=needs)
