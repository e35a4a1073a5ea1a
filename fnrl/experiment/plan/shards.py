"""Splitting members into shards that use every worker and fit in memory."""

import math
from collections.abc import Collection, Mapping, Sequence

from fnrl.experiment.plan.needs import Needs, check_memory
from fnrl.experiment.store.manifest import Shard

WORKER_BYTES = 400 * 10**6  # Python, torch and the compiler


def split(members: Shard, needs: Mapping[int, Needs], workers: int, memory: int) -> list[Shard]:
    """Few and wide shards, about one for each worker, of which `workers` fit in `memory`."""
    groups: dict[Needs, Shard] = {}
    for member in members:
        groups.setdefault(needs[member[0]], []).append(member)
    share, shards = math.ceil(len(members) / workers), []
    for each, group in groups.items():
        fitting = (memory // workers - WORKER_BYTES) // each.memory
        # The system refuses to reserve more than it has, even for pages that are never touched.
        widest = max(1, min(share, each.widest, fitting, memory // max(each.reserved, 1)))
        count = math.ceil(len(group) / widest)
        if count > workers:
            count = min(len(group), workers * math.ceil(count / workers))
        cuts = [len(group) * part // count for part in range(count + 1)]
        shards += [group[cuts[part] : cuts[part + 1]] for part in range(count)]
    return shards


def halved(shards: Sequence[Shard], numbers: Collection[int]) -> list[Shard]:
    """With the second half of each of those shards as a new one. The others keep their numbers."""
    cuts = {number: len(shards[number]) // 2 for number in sorted(numbers)}
    kept = [shard[: cuts.get(number)] for number, shard in enumerate(shards)]
    return kept + [shards[number][cut:] for number, cut in cuts.items()]


def shards_at_once(shards: Sequence[Shard], needs: Mapping[int, Needs], memory: int) -> int:
    """How many of the largest shard fit in `memory`. If none does, the run is refused."""
    shard = max(shards, key=lambda shard: len(shard) * needs[shard[0][0]].memory)
    each = needs[shard[0][0]]
    check_memory(len(shard), each, memory)
    return max(1, memory // (len(shard) * each.memory + WORKER_BYTES))
