"""`run.json`: what a run is."""

import json
import platform
from dataclasses import dataclass, field, replace
from pathlib import Path

import gymnasium
import numpy
import torch

from fnrl._version import VERSION
from fnrl.core.errors import FnrlError
from fnrl.experiment.store.descriptions import Json
from fnrl.experiment.store.files import write_bytes

FORMAT = 2
NAME = "run.json"
LATER_OPTIONS = {"tf32": False}  # what format 1 did, for the options that it lacks
LATER_ENVIRONMENT: Json = {"stepping": "gymnasium", "images": []}

Shard = list[tuple[int, int]]  # for each slot: the index of a configuration, and a seed


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The fields are those of the file; `docs/stored-format.md` explains them."""

    format: int = FORMAT
    versions: dict[str, str]
    steps: int
    schedule_steps: int
    seeds: list[int]
    options: dict[str, Json]
    command: Json = None
    environments: dict[str, Json]
    configurations: list[dict[str, Json]]
    shards: list[Shard] = field(default_factory=list)
    env_edits: list[str] = field(default_factory=list)
    parents: list[Json] = field(default_factory=list)

    def members(self) -> Shard:
        """In the order of their indices."""
        return [(index, seed) for index in range(len(self.configurations)) for seed in self.seeds]

    def write(self, directory: Path) -> None:
        lines = [f" {json.dumps(name)}: {json.dumps(value)}" for name, value in vars(self).items()]
        write_bytes(directory / NAME, ("{\n" + ",\n".join(lines) + "\n}\n").encode())


def read_manifest(directory: Path) -> Manifest:
    path = directory / NAME
    if not path.is_file():
        cause = f"it has no {NAME}" if directory.is_dir() else "there is no such directory"
        raise FnrlError(f"{directory} is not a run: {cause}")
    try:
        stored = json.loads(path.read_bytes())
        if (number := stored["format"]) <= FORMAT:
            manifest = Manifest(**stored)
            shards = [[(index, seed) for index, seed in shard] for shard in manifest.shards]
            if sorted(pair for shard in shards for pair in shard) != sorted(manifest.members()):
                raise ValueError("its shards do not match its members")
            options = LATER_OPTIONS | manifest.options
            environments = {
                name: [[task, LATER_ENVIRONMENT | source] for task, source in tasks]
                for name, tasks in manifest.environments.items()
            }
            return replace(
                manifest, format=FORMAT, options=options, shards=shards, environments=environments
            )
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise FnrlError(f"{path} is damaged, or not fnrl's ({error!r:.100})") from None
    raise FnrlError(
        f"{directory} has format {number}, and this fnrl reads up to format {FORMAT}; upgrade fnrl"
    )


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
