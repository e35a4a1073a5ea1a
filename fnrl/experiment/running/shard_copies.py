"""Copies of shards, which set the members that a call trains apart from those that it leaves."""

from dataclasses import replace
from pathlib import Path

from fnrl.experiment.plan.planning import Plan
from fnrl.experiment.store.checkpoints import (
    copy_shard,
    delete_shards_from,
    is_finished,
    last_checkpoint,
    shard_directory,
)


def with_named_apart(plan: Plan, directory: Path) -> Plan:
    """Afterwards the call names all the members of each shard in which it has work.

    The named members go on in a copy of their shard. Both keep all their slots, so that no
    member's arithmetic changes, and the slots of those who live in the other one are vacant.
    """
    manifest = plan.manifest
    shards, vacant = list(manifest.shards), dict(manifest.vacant)
    delete_shards_from(directory, len(shards))  # copies that a killed call left
    for number, shard in enumerate(manifest.shards):
        residents = manifest.residents(number)
        named = {slot: index for slot, (index, _) in residents.items() if index in plan.named.algos}
        if len(named) in (0, len(residents)):
            continue
        checkpoint = last_checkpoint(shard_directory(directory, number))
        if checkpoint is None:  # its slots are still free, so the named ones are placed anew
            shards[number] = [member for slot, member in residents.items() if slot not in named]
        elif not is_finished(checkpoint, max(manifest.requests[i].steps for i in named.values())):
            copy_shard(directory, number, len(shards))
            vacant[number] = sorted([*vacant.get(number, ()), *named])
            vacant[len(shards)] = [slot for slot in range(len(shard)) if slot not in named]
            shards.append(shard)
    return replace(plan, manifest=replace(manifest, shards=shards, vacant=vacant))
