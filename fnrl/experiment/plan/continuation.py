"""Whether a call continues the run that its directory holds."""

import json
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from fnrl.core.errors import FnrlError
from fnrl.experiment.plan.needs import needs_of
from fnrl.experiment.plan.planning import Plan
from fnrl.experiment.plan.rebuilding import as_stored
from fnrl.experiment.plan.sweep import Sweep
from fnrl.experiment.store.descriptions import Edit, Json, differences
from fnrl.experiment.store.directory import Store
from fnrl.experiment.store.manifest import Manifest, algorithm_of
from fnrl.optim import schedules

SHOWN_DIFFERENCES = 8


def continued(plan: Plan, store: Store) -> Plan:
    """`plan` as a continuation of the stored run, if there is one.

    It may have more steps and seeds. Any other difference is refused.
    """
    if (stored := store.manifest) is None:
        return plan
    envs, described = plan.given.envs.items(), plan.manifest.environments
    plan = plan.with_horizon(stored.schedule_steps).with_envs(
        {name: as_stored(env, stored.environments.get(name, ())) for name, env in envs}
    )
    given = plan.manifest
    edits = _accepted_edits(store.directory, stored, given, plan.options.accept_env_edits)
    if given.steps > stored.steps:
        _refuse_spent_rates(stored.steps, plan.sweep)
    if changes := "; ".join(differences("", stored.versions, given.versions)):
        message = f"this run began elsewhere ({changes}), so it may not match an unbroken one"
        warnings.warn(message, RuntimeWarning, stacklevel=4)
    manifest = replace(
        stored,
        steps=given.steps,
        seeds=list(dict.fromkeys(stored.seeds + given.seeds)),
        command=given.command or stored.command,
        environments=given.environments,
        env_edits=stored.env_edits + edits,
    )
    if plan.manifest.environments != described:  # what a member needs depends on its frames
        plan = replace(
            plan, needs=needs_of(plan.sweep, given.steps, torch.device(plan.options.device))
        )
    return replace(plan, manifest=manifest)


def _accepted_edits(directory: Path, stored: Manifest, given: Manifest, accept: bool) -> list[str]:
    """The edits to environments' code. They pass only if `accept`, and nothing else differs."""
    outline = list(differences("", _outline(stored), _outline(given)))
    in_envs = [] if outline else list(_env_changes(stored, given))
    in_algos = [] if outline else list(_algo_changes(stored, given))
    changes = list(dict.fromkeys([*_option_changes(stored, given), *outline, *in_envs, *in_algos]))
    only_env_edits = set(changes) == {change for change in in_envs if isinstance(change, Edit)}
    if changes and not (only_env_edits and accept):
        more = len(changes) - SHOWN_DIFFERENCES
        shown = "; ".join(changes[:SHOWN_DIFFERENCES]) + (f"; and {more} more" if more > 0 else "")
        accepting = "; or, if it fixes a fault, pass accept_env_edits=True or --accept-env-edits"
        raise FnrlError(
            f"{directory} holds a different experiment ({shown}); only more steps or seeds "
            "continue a run, so undo the change or choose another directory"
            + (accepting if only_env_edits else "")
        )
    return changes


def _option_changes(stored: Manifest, given: Manifest) -> Iterator[str]:
    if given.steps < stored.steps:
        yield f"steps: {stored.steps} -> {given.steps}"
    if dropped := sorted(set(stored.seeds) - set(given.seeds)):
        yield f"seeds: {len(dropped)} left out, from seed {dropped[0]}"
    yield from differences("", stored.options, given.options)


def _env_changes(stored: Manifest, given: Manifest) -> Iterator[str]:
    for name in stored.environments:
        yield from differences(f"{name}.tasks", *(_tasks(m, name) for m in (stored, given)))
        pairs = zip(stored.environments[name], given.environments[name], strict=False)
        for (task, old), (_, new) in pairs:
            yield from differences(task or name, old, new)


def _algo_changes(stored: Manifest, given: Manifest) -> Iterator[str]:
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
