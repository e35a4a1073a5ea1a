"""Where a plan runs: in this process, in local workers, on GPUs or on a Ray cluster."""

import math
from dataclasses import replace

import torch

from fnrl.engine.cuda.gpus import free_memory, visible_gpus
from fnrl.experiment.plan.needs import Needs, available_memory, is_tiny
from fnrl.experiment.plan.planning import Plan
from fnrl.experiment.plan.shards import shards_at_once, split
from fnrl.experiment.running.executors.base import Executor, Inline
from fnrl.experiment.running.executors.cluster import RayCluster
from fnrl.experiment.running.executors.local import LocalWorkers
from fnrl.experiment.store.manifest import Manifest

CLUSTER_SHARD_BYTES = 4 * 10**9  # for a CPU task, whose share of its node is not known


def choose_executor(plan: Plan, started: LocalWorkers | None) -> Executor:
    """It takes over the workers that were `started` early, if they suit it."""
    on_gpu = plan.manifest.options.device != "cpu"
    if plan.options.executor == "ray":
        return RayCluster(on_gpu)
    gpus = _gpus(plan)
    local = LocalWorkers(gpus) if on_gpu else started or LocalWorkers()
    alone = (on_gpu and not gpus) or is_tiny(plan.members(), plan.needs)
    if (plan.options.workers or (1 if alone else local.capacity())) > 1:
        return local
    local.close()
    return Inline()


def laid_out(plan: Plan, executor: Executor) -> tuple[Manifest, int]:
    """With new shards for the members that have none, and how many shards may run at once."""
    manifest, needs = plan.manifest, plan.needs
    workers = int(plan.options.workers or executor.capacity())
    most, evaluates = manifest.options.max_envs, bool(manifest.options.eval_every)
    if most:
        workers, needs = _within_max_envs(needs, most, evaluates, workers)
    memories = _memories(plan, executor)
    memory = min(memories)  # any shard may go to any place
    for_each_worker = memory // math.ceil(workers / len(memories))
    placed = {member for shard in manifest.shards for member in shard}
    new = [member for member in manifest.members() if member not in placed]
    added = split(new, needs, workers, workers * for_each_worker)
    named = [*plan.shards().values(), *added]
    for shard in named:
        instances = needs[shard[0][0]].instances
        instances.check(len(shard), most, evaluates)
        if most and (needed := instances.at_most(len(shard), evaluates)):
            workers = min(workers, most // needed)
    if plan.options.executor == "local" and named:
        workers = min(workers, len(memories) * shards_at_once(named, needs, memory))
    return replace(manifest, shards=manifest.shards + added), workers


def _within_max_envs(
    needs: dict[int, Needs], most: int, evaluates: bool, workers: int
) -> tuple[int, dict[int, Needs]]:
    """No more workers than can each have a member, and shards no wider than a worker's share."""
    if largest := max(each.instances.at_most(1, evaluates) for each in needs.values()):
        for each in needs.values():
            each.instances.check(1, most, evaluates)
        workers = min(workers, most // largest)
    narrowed = {
        each: replace(each, widest=each.instances.widest(most // workers, evaluates, each.widest))
        for each in set(needs.values())
    }
    return workers, {index: narrowed[each] for index, each in needs.items()}


def _gpus(plan: Plan) -> list[str]:
    """Those to spread the shards over: all for "cuda", and none for one such as "cuda:1"."""
    return visible_gpus() if torch.device(plan.options.device) == torch.device("cuda") else []


def _memories(plan: Plan, executor: Executor) -> list[int]:
    """The free bytes of each place where shards run: a machine, a GPU or a cluster's CPU."""
    device = torch.device(plan.options.device)
    if isinstance(executor, RayCluster):
        if device.type == "cuda":
            return executor.on_each_gpu(free_memory)
        largest = max(CLUSTER_SHARD_BYTES, *(2 * each.memory for each in plan.needs.values()))
        return [largest] * (plan.options.workers or executor.capacity())
    count = len(_gpus(plan)) if isinstance(executor, LocalWorkers) else 0
    devices = [torch.device("cuda", index) for index in range(count)] or [device]
    return [available_memory(each) for each in devices]
