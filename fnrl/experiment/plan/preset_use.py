"""Which configurations start from a preset, and whether the command line chose that for them."""

from collections.abc import Collection, Mapping
from typing import Any, Literal

from fnrl.algorithms.presets import tuned_settings
from fnrl.algorithms.table import ALGORITHMS
from fnrl.experiment.store.identity import Command, ConfigurationRecord, Value, family_of, readable
from fnrl.experiment.store.manifest import Manifest

PresetUse = Literal["given", "own", "none"]


def allows_presets(command: Command, env: str) -> bool:
    """Its `preset` is true, false, or the names of the environments in which they are used."""
    choice = command.get("preset", True)
    return env in choice if isinstance(choice, list) else choice


def source_of(command: Command, variant: str) -> str:
    """A built-in algorithm's name, or `my.py:name`. It is empty if it has no such variant."""
    entry = command["algo"].get(variant, "")
    return str(entry.get("algo", variant) if isinstance(entry, dict) else entry)


def set_by_command(command: Command, variant: str) -> set[str]:
    """The settings that it sweeps, or gives to all variants or to this one."""
    entry, points = command["algo"].get(variant), command.get("points") or ()
    tables = command.get("settings"), command.get("grid"), entry, *points
    return {key for table in tables if isinstance(table, dict) for key in table}


def stored_uses(manifest: Manifest) -> list[PresetUse]:
    """For each configuration."""
    ids = {name: next(iter(tasks.values())).source for name, tasks in manifest.environments.items()}
    pairs = zip(manifest.configurations, manifest.requests, strict=True)
    return [
        _stored_use(c, request.command, family_of(c.env, manifest.env_points), ids[c.env])
        for c, request in pairs
    ]


def _stored_use(
    configuration: ConfigurationRecord, command: Command | None, family: str, env_id: Value
) -> PresetUse:
    """`command` is the command line that last named the configuration, if any did."""
    settings, held = readable(configuration.settings), set(configuration.point)
    if command:
        source = source_of(command, configuration.variant)
        tuned = _tuned(env_id).get(source.lower())
        if tuned is not None and allows_presets(command, family):
            left = tuned.keys() - held - set_by_command(command, configuration.variant)
            if not left:  # the preset decided nothing
                return "own"
            defaults = ALGORITHMS[str(configuration.algorithm)]().settings()
            began_before_it = all(settings.get(key) == defaults[key] for key in left)
            return "none" if began_before_it else "given"
        if ":" not in source:  # no file of the user's
            return "none"
        held |= command.get("settings", {}).keys()
    return "own" if follows_preset(settings, env_id, held) else "none"


def follows_preset(settings: Mapping[str, Any], env_id: Any, held: Collection[str] = ()) -> bool:
    """Whether it has most of what some preset changes, as after `fnrl.preset(...).replace(...)`.

    Args:
        held: the settings that say nothing, since they were set for every variant.
    """
    for tuned in _tuned(env_id).values():
        agree = [settings.get(key) == value for key, value in tuned.items() if key not in held]
        if tuned.keys() <= settings.keys() and 2 * sum(agree) > len(agree):
            return True
    return False


def _tuned(env_id: Any) -> Mapping[str, Mapping[str, Any]]:
    return tuned_settings(env_id) if isinstance(env_id, str) else {}
