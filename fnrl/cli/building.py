"""From an experiment's plain data to its sweep: files are imported, and presets looked up."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from fnrl.algorithms.base import Algorithm
from fnrl.algorithms.presets import find_preset
from fnrl.cli.config import Config
from fnrl.cli.loading import is_reference, loaded
from fnrl.core.errors import FnrlError
from fnrl.envs.source import Tasks
from fnrl.experiment.plan.sweep import Sweep, as_algorithm, check_known, make_sweep


def build_sweep(config: Config, say: Callable[[str], None]) -> tuple[Sweep, int | None]:
    """The sweep, and the most steps that any of its presets was tuned for."""
    settings = loaded(config.get("settings", {}))
    grid, points = loaded(config.get("grid") or None), loaded(config.get("points"))
    sweeps, steps = [], []
    for env_name, env in _environments(config).items():
        variants, owns, plain = {}, {}, []
        for name, entry in config["algo"].items():
            source, owns[name] = _variant(name, entry)
            variants[name], tuned_steps = _start(config, source, env)
            if tuned_steps:
                say(f"using the {source.lower()} preset for {env}")
                steps.append(tuned_steps)
            else:
                plain.append(name)
        if plain and (tuned := [name for name in variants if name not in plain]):
            warnings.warn(
                f"{', '.join(plain)} has no preset for {env}, unlike {', '.join(tuned)}; "
                "for an even comparison, use --no-preset",
                stacklevel=1,
            )
        fixed = {name: settings | loaded(own) for name, own in owns.items()}
        how = config.get("env_kwargs"), fixed, config.get("max_envs")
        sweep = make_sweep(variants, {env_name: env}, grid, points, *how)
        check_known(settings, [c.algo for c in sweep.configurations])
        for name, own in owns.items():
            check_known(own, [c.algo for c in sweep.configurations if c.variant == name])
        sweeps.append(sweep)
    order = list(config["algo"])
    configurations = [c for sweep in sweeps for c in sweep.configurations]
    merged = replace(
        sweeps[0],
        configurations=sorted(configurations, key=lambda c: order.index(c.variant)),
        envs={name: env for sweep in sweeps for name, env in sweep.envs.items()},
    )
    return merged, max(steps, default=None)


def _environments(config: Config) -> dict[str, Any]:
    """The environments by name. For multi-task algorithms, they are the tasks of one."""
    envs = loaded(config["env"])
    sources = [_variant(name, entry)[0] for name, entry in config["algo"].items()]
    first = next(iter(envs.values()))
    multi_task = all(_start(config, source, first)[0].multi_task for source in sources)
    if multi_task and not isinstance(first, Tasks):
        return {"+".join(envs): Tasks(envs)}
    return envs


def _variant(name: str, entry: Any) -> tuple[str, dict[str, Any]]:
    """Where a variant's algorithm comes from, and its own settings."""
    settings = dict(entry) if isinstance(entry, dict) else {"algo": entry}
    source = settings.pop("algo", name)
    if not isinstance(source, str):
        raise FnrlError(f"the variant {name!r} needs an algorithm's name or my.py:name as its algo")
    return source, settings


def _start(config: Config, source: str, env: Any) -> tuple[Algorithm, int | None]:
    """The algorithm before any settings, and the steps of its preset if that is what it is."""
    tuned = config.get("preset", True) and not is_reference(source) and isinstance(env, str)
    preset = find_preset(source, env) if tuned else None
    return preset or (as_algorithm(loaded(source)), None)
