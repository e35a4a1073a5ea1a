"""One agent of a run, and the agents that stored runs hold."""

import warnings
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from fnrl.core.errors import FnrlError
from fnrl.core.tree import named_leaves, take
from fnrl.engine.calls import make_call
from fnrl.engine.reproducible import reproducible
from fnrl.experiment.plan.parent_matching import Candidate
from fnrl.experiment.plan.sweep import Named
from fnrl.experiment.plan.trained_with import Names, TrainedWith
from fnrl.experiment.policy import Policy
from fnrl.experiment.store.checkpoints import restore, whole_checkpoints
from fnrl.experiment.store.descriptions import readable
from fnrl.experiment.store.directory import Scratch
from fnrl.experiment.store.joining import joined
from fnrl.experiment.store.labels import readable_points
from fnrl.experiment.store.manifest import Manifest, in_order
from fnrl.experiment.store.parents import SHOWN, inherit, parents_by_member
from fnrl.experiment.store.stored_shard import StoredShard
from fnrl.training.loop_state import NEVER
from fnrl.training.trainer import make_trainer


@dataclass(frozen=True, eq=False)
class Member:
    """A variant in an environment, with one value of each setting and one seed.

    After `fnrl.load`, a method that needs your own network, algorithm class or environment takes
    it as `algo` or `env`, in the form that `train` did.

    Attributes:
        index: its place in `run.members`, and the `member` column of tables.
        point: its values of the grid's settings.
        steps: the steps that it has trained for; if it diverged, until it was frozen.
        score: its mean return in the final evaluation, or NaN if it has none.
        settings: all settings, with functions as their names.
        parent: the `dir`, `variant`, `env`, `point`, `seed` and `steps` of the member that it
            started from, or None.
    """

    index: int
    variant: str
    env: str
    point: dict[str, Any]
    seed: int
    status: Literal["finished", "stopped", "diverged"]
    steps: int
    score: float
    settings: dict[str, Any] = field(repr=False)
    parent: dict[str, Any] | None = field(repr=False)
    _dir: Path | None = field(repr=False)
    _shard: StoredShard = field(repr=False)
    _trained_with: TrainedWith = field(repr=False)
    _slot: int = field(repr=False)
    _target: int = field(repr=False)
    _retrained: dict[str, Tensor] | None = field(default=None, repr=False)

    @property
    def params(self) -> dict[str, Tensor]:
        """The weights of all its networks, by name."""
        tensors, checkpoint = self._tensors(), self._shard.checkpoint
        assert checkpoint
        return {name: tensors[path] for name, path in checkpoint.weights.items()}

    def policy(self, task: str | None = None, *, algo: Any = None) -> Policy:
        """Its greedy policy, on the CPU. A multi-task member needs the `task`."""
        shard, task = self._shard, self._shard.task(task)
        algo = self._trained_with.algorithm(self._slot, algo)
        algo, state = shard.agent(algo, task, self._tensors(), stacked=False)
        return Policy(algo, state, *shard.spaces[task])

    def replay(
        self, compile: bool | str | None = None, *, algo: Any = None, env: Any = None
    ) -> "Member":
        """Train it again in this process, and return it with the new weights. Nothing is stored.

        By default it starts from its seed and any parent, in its slot, as the run did, and ends
        with the same bits. `compile=False` is for a debugger: it runs eagerly from the last
        checkpoint that came before the member ended or diverged, or else from the start.
        """
        shard, options = self._shard, self._shard.manifest.options
        if not self.steps:
            raise FnrlError("this member has not trained yet; resume the run")
        if shard.manifest.env_edits:
            warnings.warn(
                "the environment was edited mid-run, so a replay may differ", stacklevel=2
            )
        device = options["device"]
        if device == "cuda" and not torch.cuda.is_available():
            device, message = "cpu", "this run was trained on a GPU, and there is none here"
            warnings.warn(f"{message}; a replay on the CPU ends with other weights", stacklevel=2)
        slots = [self._trained_with.algorithm(self._slot, algo, to_train=True)] * len(shard.slots)
        with reproducible(options["dtype"], device, options["tf32"]):
            sources = self._trained_with.sources(env, to_train=True)
            call = make_call(options["compile"] if compile is None else compile, device)
            seeds = [seed for _, seed in shard.slots]
            trainer = make_trainer(slots, seeds, sources, call, device, self._target)
            with closing(trainer):
                if compile is False:
                    earlier = (
                        c for c in whole_checkpoints(shard.directory) if c.steps < self.steps
                    )
                    if checkpoint := next(earlier, None):
                        restore(trainer, checkpoint)
                parent = parents_by_member(shard.manifest).get(shard.slots[self._slot])
                if parent and not trainer.steps:
                    heirs = {self._slot: (slots[self._slot], parent)}
                    inherit(shard.directory.parents[1], trainer.state, heirs)
                trainer.current.alive.logical_and_(
                    torch.arange(len(slots), device=device) == self._slot
                )
                while trainer.steps < self.steps:
                    trainer.advance(self.steps, seconds=0.5)  # so that Ctrl-C is answered
                    trainer.drain()
        tensors = named_leaves({"state": take(trainer.state, self._slot)})
        return replace(self, _retrained={name: x.cpu() for name, x in tensors.items()})

    def _tensors(self) -> dict[str, Tensor]:
        if self._retrained is None:
            return self._shard.tensors("state.", self._slot)
        return {name: x.clone() for name, x in self._retrained.items()}


def gathered(
    runs: Mapping[Path, Manifest], scratch: Scratch | None, named: Named | None
) -> tuple[list[Member], list[tuple[StoredShard, np.ndarray]], list[str]]:
    """The members in order; each shard with its slots' member indices, or -1; and any caveats."""
    configurations, indices, notes = joined(runs)
    points, order = readable_points(configurations), np.argsort(in_order(configurations))
    settings = [readable(c["settings"]) | p for c, p in zip(configurations, points, strict=True)]
    variants, envs = ({c[axis] for c in configurations} for axis in ("variant", "env"))
    found: dict[tuple[int, int], dict[str, Any]] = {}  # by configuration and seed
    ranks: dict[tuple[int, int], int] = {}
    repeats = 0
    for (directory, manifest), own in zip(runs.items(), indices, strict=True):
        names = Names(variants, envs, [configurations[index]["variant"] for index in own])
        parents, members = parents_by_member(manifest), manifest.members()
        repeats += sum((own[index], seed) in ranks for index, seed in members)
        for index, seed in members:
            ranks.setdefault((own[index], seed), len(ranks))
        for number in (number for number, slots in enumerate(manifest.shards) if slots):
            shard = StoredShard(directory, manifest, number, scratch)
            trained_with = TrainedWith(shard, named or Named({}, {}), names)
            scores, ends = shard.scores("final").mean(0).tolist(), shard.diverged_at.tolist()
            for slot, (index, seed) in manifest.residents(number).items():
                key, target = (own[index], seed), manifest.terms[index].steps
                if key in found and _progress(found[key]["_shard"]) >= _progress(shard):
                    continue
                ending = "finished" if shard.steps >= target and shard.result else "stopped"
                parent = parents.get((index, seed))
                found[key] = {
                    "variant": names.variant_of[index],
                    "env": shard.env_name,
                    "point": dict(points[own[index]]),
                    "seed": seed,
                    "status": ending if ends[slot] == NEVER else "diverged",
                    "steps": min(shard.steps, ends[slot]),
                    "score": scores[slot],
                    "settings": dict(settings[own[index]]),
                    "parent": parent and {name: readable(parent[name]) for name in SHOWN},
                    "_dir": None if scratch else directory,
                    "_shard": shard,
                    "_trained_with": trained_with,
                    "_slot": slot,
                    "_target": target,
                }
    keys = sorted(found, key=lambda key: (order[key[0]], ranks[key]))
    result = [Member(index=index, **found[key]) for index, key in enumerate(keys)]
    shards: dict[StoredShard, np.ndarray] = {}
    for member in result:
        if member._shard not in shards:
            shards[member._shard] = np.full(len(member._shard.slots), -1)
        shards[member._shard][member._slot] = member.index
    if repeats:
        notes.append(f"Members that are in more than one directory count once ({repeats:,} left out).")
    return result, list(shards.items()), notes


def _progress(shard: StoredShard) -> tuple[int, bool]:
    return shard.steps, bool(shard.result)


def as_candidate(member: Member) -> Candidate:
    record = {"dir": member._dir and str(member._dir)} | {
        key: getattr(member, key) for key in ("variant", "env", "point", "seed", "steps")
    }
    diverged = member.status == "diverged"
    return Candidate(record, member.index, diverged, member._shard, member._slot, member._retrained)
