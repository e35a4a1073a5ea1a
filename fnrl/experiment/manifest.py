"""`run.json`: what a run is, and whether a new call continues it."""

import json
import platform
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path

import gymnasium
import numpy
import torch

from fnrl.core.errors import FnrlError
from fnrl.experiment.descriptions import (
    Describer,
    Json,
    NeedsCode,
    differences,
    rebuild_algorithm,
    rebuild_env,
)
from fnrl.experiment.files import write_bytes
from fnrl.experiment.sweep import Configuration, Sweep
from fnrl.optim import schedules
from fnrl.training.trainer import resolve_sources

FORMAT = 1
NAME = "run.json"
SHOWN_DIFFERENCES = 8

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
            return replace(manifest, shards=shards)
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise FnrlError(f"{path} is damaged, or not fnrl's ({error!r:.100})") from None
    raise FnrlError(
        f"{directory} has format {number}, and this fnrl reads up to format {FORMAT}; upgrade fnrl"
    )


def describe_run(
    sweep: Sweep, steps: int, schedule_steps: int, seeds: list[int], options: dict[str, Json]
) -> Manifest:
    """The manifest of a new run, still without shards."""
    describe = Describer()
    return Manifest(
        versions=current_versions(),
        steps=steps,
        schedule_steps=schedule_steps,
        seeds=seeds,
        options=options,
        environments={name: describe.sources(env) for name, env in sweep.envs.items()},
        configurations=[
            {"variant": c.variant, "env": c.env, "point": describe(c.point), **describe(c.algo)}
            for c in sweep.configurations
        ],
    )


def rebuild_sweep(manifest: Manifest) -> Sweep:
    """The sweep of a run that uses only built-in algorithms and registered environments."""
    configurations = []
    try:
        for stored in manifest.configurations:
            algo = rebuild_algorithm(stored, to_train=True)
            point = {key: algo.settings()[key] for key in stored["point"]}
            configurations.append(Configuration(stored["variant"], stored["env"], point, algo))
        envs = {name: rebuild_env(tasks) for name, tasks in manifest.environments.items()}
    except NeedsCode as error:
        raise FnrlError(
            f"this run was started from Python with {error.what}; to resume it, call fnrl.train "
            "again with the same dir"
        ) from None
    return Sweep(configurations, {name: resolve_sources(env, None) for name, env in envs.items()})


def current_versions() -> dict[str, str]:
    libraries = {module.__name__: str(module.__version__) for module in (torch, numpy, gymnasium)}
    return {
        "fnrl": version("fnrl"),
        "python": platform.python_version(),
        **libraries,
        "machine": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
    }


def algorithm_of(configuration: Json) -> Json:
    return {key: configuration[key] for key in ("algorithm", "settings")}


def continued(directory: Path, stored: Manifest, given: Manifest, sweep: Sweep) -> Manifest:
    """`stored` with the steps and seeds of `given`. Any other difference is refused."""
    changes = list(dict.fromkeys(_changes(stored, given)))
    if changes:
        more = len(changes) - SHOWN_DIFFERENCES
        shown = "; ".join(changes[:SHOWN_DIFFERENCES]) + (f"; and {more} more" if more > 0 else "")
        raise FnrlError(
            f"{directory} holds a different experiment ({shown}); only more steps or seeds "
            "continue a run, so undo the change or choose another directory"
        )
    if given.steps > stored.steps:
        _refuse_spent_rates(stored.steps, sweep)
    seeds = list(dict.fromkeys(stored.seeds + given.seeds))
    return replace(stored, steps=given.steps, seeds=seeds)


def _changes(stored: Manifest, given: Manifest) -> Iterator[str]:
    if given.steps < stored.steps:
        yield f"steps: {stored.steps} -> {given.steps}"
    if dropped := sorted(set(stored.seeds) - set(given.seeds)):
        yield f"seeds: {len(dropped)} left out, from seed {dropped[0]}"
    yield from differences("", stored.options, given.options)
    outline = list(differences("", _outline(stored), _outline(given)))
    yield from outline
    if outline:
        return
    for name, tasks in stored.environments.items():
        yield from differences(f"{name}.tasks", *(_tasks(m, name) for m in (stored, given)))
        for (task, old), (_, new) in zip(tasks, given.environments[name], strict=False):
            yield from differences(task or name, old, new)
    for old, new in zip(stored.configurations, given.configurations, strict=True):
        yield from differences("variant", old["variant"], new["variant"])
        yield from differences(old["variant"], algorithm_of(old), algorithm_of(new))


def _tasks(manifest: Manifest, env: str) -> list[str | None]:
    return [task for task, _ in manifest.environments[env]]


def _outline(manifest: Manifest) -> Json:
    """The axes of the sweep. If these differ, configurations cannot be compared one by one."""
    grid: dict[str, dict[str, Json]] = {}
    for configuration in manifest.configurations:
        for key, value in configuration["point"].items():
            name = value.get("code", value) if isinstance(value, dict) else value
            grid.setdefault(key, {})[json.dumps(name)] = name
    return {
        "variants": list(dict.fromkeys(c["variant"] for c in manifest.configurations)),
        "environments": list(manifest.environments),
        "grid": {key: list(values.values()) for key, values in grid.items()},
        "configurations": len(manifest.configurations),
    }


def _refuse_spent_rates(steps: int, sweep: Sweep) -> None:
    for configuration in sweep.configurations:
        algo = configuration.algo
        remaining = schedules.remaining(torch.tensor(steps), torch.tensor(algo.schedule_steps))
        if schedules.factor(algo.lr_schedule, remaining) <= 0:
            raise FnrlError(
                f"the learning rate of {configuration.variant} is zero from step "
                f"{algo.schedule_steps:,.0f}, so more steps would learn nothing; start another "
                "run with more steps, or with a larger schedule_steps to leave room for extending"
            )
