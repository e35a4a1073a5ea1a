"""A stored variant keeps the settings that it began with, although its preset changes."""

from typing import Any, NamedTuple

from fnrl.algorithms.base import Algorithm
from fnrl.algorithms.presets import Preset
from fnrl.cli.config import Config
from fnrl.cli.loading import is_reference
from fnrl.experiment.plan.preset_use import allows_presets, set_by_command, source_of
from fnrl.experiment.store.directory import as_directory, stored_in
from fnrl.experiment.store.identity import HORIZON, Command, Values, family_of, holds_code, readable
from fnrl.experiment.tools.tuning.journal import holds_study, read_journal


class Start(NamedTuple):
    """How a variant began in one environment. `settings` are those that no command gave."""

    settings: dict[str, Any]
    steps: int

    def in_place_of(self, algo: Algorithm) -> Preset | None:
        """What it had, if that is not `algo`, today's preset."""
        now = algo.settings()
        changes = {key: x for key, x in self.settings.items() if now.get(key, x) != x}
        return Preset(algo.replace(**changes), self.steps) if changes else None


Starts = dict[tuple[str, str], Start]  # by variant and environment


def stored_starts(config: Config) -> Starts:
    """Those in the config's directory that it names again, with the same use of presets."""
    if "dir" not in config:
        return {}
    found: list[tuple[str, str, Command | None, Values, int]] = []
    if holds_study(directory := as_directory(config["dir"])):
        journal = read_journal(directory)
        if command := journal.command:
            settings, steps = journal.terms["algo"].settings, max(journal.terms["steps"].values())
            [variant] = command["algo"]
            found = [(variant, env, command, settings, steps) for env in command["env"]]
    elif manifest := stored_in(directory):
        for c, request in zip(manifest.configurations, manifest.requests, strict=True):
            env = family_of(c.env, manifest.env_points)
            settings = {key: x for key, x in c.settings.items() if key not in c.point}
            found.append((c.variant, env, request.command, settings, request.steps))
    return {
        (variant, env): Start(_not_given(settings, command, variant), steps)
        for variant, env, command, settings, steps in found
        if command and _starts_alike(command, config, variant, env)
    }


def _starts_alike(earlier: Command, now: Config, variant: str, env: str) -> bool:
    source = source_of(earlier, variant)
    return (
        not is_reference(source)
        and source.lower() == source_of(now, variant).lower()
        and allows_presets(earlier, env) == allows_presets(now, env)
    )


def _not_given(settings: Values, command: Command, variant: str) -> dict[str, Any]:
    given = {HORIZON, *set_by_command(command, variant)}
    return {k: readable(x) for k, x in settings.items() if k not in given and not holds_code(x)}
