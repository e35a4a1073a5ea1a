"""`run.json`: what a run is."""

import platform
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import gymnasium
import numpy
import torch

from fnrl._version import VERSION
from fnrl.core.errors import FnrlError
from fnrl.experiment.store import upgrade
from fnrl.experiment.store.descriptions import Json
from fnrl.experiment.store.records import read_record, write_record

FORMAT = 3
NAME = "run.json"

Shard = list[tuple[int, int]]  # for each slot: the index of a configuration, and a seed


class Terms(NamedTuple):
    """What has been asked of a configuration, and by which command line, if by any."""

    steps: int
    schedule_steps: int
    seeds: list[int]
    command: Json = None


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """`docs/stored-format.md` explains the fields. `terms` has an entry for each configuration."""

    versions: dict[str, str]
    options: dict[str, Json]
    environments: dict[str, Json]
    configurations: list[dict[str, Json]]
    terms: list[Terms]
    shards: list[Shard] = field(default_factory=list)
    vacant: dict[int, list[int]] = field(default_factory=dict)
    env_edits: list[str] = field(default_factory=list)
    parents: list[Json] = field(default_factory=list)

    def members(self) -> Shard:
        """In the order of their indices."""
        return [(i, seed) for i in in_order(self.configurations) for seed in self.terms[i].seeds]

    def residents(self, shard: int) -> dict[int, tuple[int, int]]:
        """The member in each slot that is not vacant."""
        vacant = set(self.vacant.get(shard, ()))
        return {slot: own for slot, own in enumerate(self.shards[shard]) if slot not in vacant}

    def target(self, shard: int) -> int:
        """The steps that its members are to reach."""
        return max(self.terms[index].steps for index, _ in self.residents(shard).values())

    def edits_to(self, env: str) -> list[str]:
        """Those that were accepted. Each starts with the name of its environment or task."""
        names = [task or env for task, _ in self.environments[env]]
        return [edit for edit in self.env_edits if edit.startswith(_starts(names))]

    def loosened(self, saved: Collection[int]) -> "Manifest":
        """Without vacant slots in the shards that are not `saved`, which no file binds."""
        shards = [
            shard if number in saved else list(self.residents(number).values())
            for number, shard in enumerate(self.shards)
        ]
        vacant = {number: slots for number, slots in self.vacant.items() if number in saved}
        return replace(self, shards=shards, vacant=vacant)

    def without(self, indices: Collection[int]) -> "Manifest":
        """Without configurations that have saved nothing. Shards keep their numbers."""
        kept = [index for index in range(len(self.configurations)) if index not in indices]
        moved = {old: new for new, old in enumerate(kept)}

        def left(members: Shard) -> Shard:
            return [(moved[index], seed) for index, seed in members if index in moved]

        shards = list(map(left, self.shards))
        while shards and not shards[-1]:
            shards.pop()
        configurations = [self.configurations[index] for index in kept]
        envs = {c["env"] for c in configurations}
        parents = [p | {"children": p["children"] and left(p["children"])} for p in self.parents]
        return replace(
            self,
            environments={name: own for name, own in self.environments.items() if name in envs},
            configurations=configurations,
            terms=[self.terms[index] for index in kept],
            shards=shards,
            parents=[parent for parent in parents if parent["children"] != []],
        )

    def write(self, directory: Path) -> None:
        groups: dict[str, Json] = {}
        for index, terms in enumerate(self.terms):
            if index == 0 or terms != self.terms[index - 1]:
                group = groups.setdefault(repr(terms), terms._asdict() | {"configurations": []})
            group["configurations"].append(index)
        others = {"other_terms": list(groups.values())[1:], "vacant": list(self.vacant.items())}
        stored = {"format": FORMAT, **self.terms[0]._asdict(), **vars(self), **others}
        del stored["terms"]
        write_record(directory / NAME, stored)


def _starts(names: Sequence[str]) -> tuple[str, ...]:
    return tuple(name + mark for name in names for mark in ".:")


def in_order(configurations: Sequence[Json]) -> list[int]:
    """Their indices by variant, then environment, each in the order in which it joined the run."""
    ranks: dict[tuple[str, str], int] = {}
    keys = [
        [ranks.setdefault((axis, c[axis]), len(ranks)) for axis in ("variant", "env")]
        for c in configurations
    ]
    return sorted(range(len(keys)), key=keys.__getitem__)


def read_manifest(directory: Path) -> Manifest:
    path = directory / NAME
    if not path.is_file():
        cause = f"it has no {NAME}" if directory.is_dir() else "there is no such directory"
        if inner := sorted(found.parent.name for found in directory.glob(f"*/{NAME}")):
            cause += f"; the runs inside it are {', '.join(inner):.200}"
        raise FnrlError(f"{directory} is not a run: {cause}")
    stored = read_record(path, FORMAT)
    try:
        return _parsed(upgrade.upgraded_run(stored))
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise FnrlError(f"{path} is damaged, or not fnrl's ({error!r:.100})") from None


def _parsed(stored: Json) -> Manifest:
    def terms_in(source: Json) -> Terms:
        return Terms(**{key: source.pop(key) for key in Terms._fields if key in source})

    terms = [terms_in(stored)] * len(stored["configurations"])
    for group in stored.pop("other_terms", ()):
        own = terms_in(group)
        for index in group["configurations"]:
            terms[index] = own
    stored |= {
        "shards": [[(index, seed) for index, seed in shard] for shard in stored["shards"]],
        "vacant": dict(stored.get("vacant", ())),
    }
    manifest = Manifest(**stored, terms=terms)
    placed = (own for n in range(len(manifest.shards)) for own in manifest.residents(n).values())
    if sorted(placed) != sorted(manifest.members()):
        raise ValueError("its shards do not match its members")
    return manifest


def current_versions() -> dict[str, str]:
    libraries = {module.__name__: str(module.__version__) for module in (torch, numpy, gymnasium)}
    return {
        "fnrl": VERSION,
        "python": platform.python_version(),
        **libraries,
        "machine": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
    }


def algorithm_of(configuration: Json) -> Json:
    return {key: configuration[key] for key in ("algorithm", "settings")}
