"""From an experiment's plain data to its sweep: files are imported, and presets looked up."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from fnrl.algorithms.base import Algorithm
from fnrl.algorithms.presets import Preset, find_preset, preset_repeats
from fnrl.cli.config import Config
from fnrl.cli.loading import is_reference, loaded
from fnrl.cli.stored_presets import stored_starts
from fnrl.core.errors import FnrlError
from fnrl.envs.source import Tasks
from fnrl.experiment.plan.action_repeats import tuned_repeat
from fnrl.experiment.plan.preset_use import allows_presets
from fnrl.experiment.plan.sweep import Sweep, as_algorithm, check_known, make_sweep


def build_sweep(config: Config, say: Callable[[str], None]) -> tuple[Sweep, int | None]:
    """The sweep, and the most steps that any of its presets was tuned for."""
    settings = loaded(config.get("settings", {}))
    grid, points = loaded(config.get("grid") or None), loaded(config.get("points"))
    sweeps, steps, starts = [], [], stored_starts(config)
    for env_name, env in environments(config).items():
        variants, by_variant, repeats = {}, {}, {}
        for name, entry in config["algo"].items():
            source, by_variant[name] = variant_entry(name, entry)
            preset = None if config.get("preset") is False else preset_for(source, env)
            if preset:
                repeats[source.lower()] = preset_repeats(env)[source.lower()]
            if preset and allows_presets(config, env_name):
                algo = _for_repeat(preset.algo, repeats[source.lower()], config, env_name)
                start = starts.get((name, env_name))
                if kept := start and start.in_place_of(algo):
                    say(f"{name} keeps the settings that it began with, and not today's preset")
                else:
                    say(f"using the {source.lower()} preset for {env}")
                preset = kept or Preset(algo, preset.steps)
                variants[name] = preset.algo
            else:
                variants[name] = as_algorithm(loaded(source))
            steps += [preset.steps] if preset else []
        fixed = {name: settings | loaded(given) for name, given in by_variant.items()}
        how = config.get("env_kwargs"), fixed, config.get("max_envs"), config.get("env_grid")
        sweep = make_sweep(variants, {env_name: env}, grid, points, *how)
        check_known(settings, [c.algo for c in sweep.configurations])
        for name, given in by_variant.items():
            check_known(given, [c.algo for c in sweep.configurations if c.variant == name])
        tuned = {name: found | repeats for name, found in sweep.tuned_repeats.items()}
        sweeps.append(replace(sweep, tuned_repeats={} if config.get("preset") is False else tuned))
    order = list(config["algo"])
    configurations = [c for sweep in sweeps for c in sweep.configurations]
    merged = replace(
        sweeps[0],
        configurations=sorted(configurations, key=lambda c: order.index(c.variant)),
        envs={name: env for sweep in sweeps for name, env in sweep.envs.items()},
        env_points={name: x for sweep in sweeps for name, x in sweep.env_points.items()},
        tuned_repeats={name: x for sweep in sweeps for name, x in sweep.tuned_repeats.items()},
    )
    return merged, max(steps, default=None)


def _for_repeat(algo: Algorithm, tuned: int, config: Config, env_name: str) -> Algorithm:
    """A preset counts its horizon in decisions of `tuned` steps, which the command may change."""
    given = config.get("action_repeat")
    given = given.get(env_name) if isinstance(given, dict) else given
    if not (algo.schedule_steps and isinstance(given, int | float) and given >= 1):
        return algo
    return algo.replace(schedule_steps=algo.schedule_steps * tuned / given)


def say_tuned_repeats(config: Config, sweep: Sweep, say: Callable[[str], None]) -> None:
    """Those that come from a preset, since the command gives none."""
    if not isinstance(given := config.get("action_repeat", {}), dict):
        return
    left = (name for name in sweep.envs if sweep.key_for(name, given) not in given)
    for family, repeat in {sweep.family(name): tuned_repeat(sweep, name) for name in left}.items():
        if repeat:
            say(f"using the preset's action_repeat={repeat} for {family}")


def environments(config: Config) -> dict[str, Any]:
    """The environments by name. For multi-task algorithms, they are the tasks of one."""
    envs = loaded(config["env"])
    sources = [variant_entry(name, entry)[0] for name, entry in config["algo"].items()]
    first = next(iter(envs.values()))
    presets = ((source, preset_for(source, first)) for source in sources)
    multi_task = all(
        (preset.algo if preset else as_algorithm(loaded(s))).multi_task for s, preset in presets
    )
    if multi_task and not isinstance(first, Tasks):
        return {"+".join(envs): Tasks(envs)}
    return envs


def variant_entry(name: str, entry: Any) -> tuple[str, dict[str, Any]]:
    """Where a variant's algorithm comes from, and its own settings."""
    settings = dict(entry) if isinstance(entry, dict) else {"algo": entry}
    source = settings.pop("algo", name)
    if not isinstance(source, str):
        raise FnrlError(f"the variant {name!r} needs an algorithm's name or my.py:name as its algo")
    return source, settings


def preset_for(source: str, env: Any) -> Preset | None:
    """Only a built-in algorithm has one, and only for an id."""
    return find_preset(source, env) if isinstance(env, str) and not is_reference(source) else None
