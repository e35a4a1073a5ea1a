"""A stored variant keeps the settings that it began with, although its preset changes."""

from typing import NamedTuple

from fnrl.algorithms.base import Algorithm
from fnrl.algorithms.presets import Preset
from fnrl.cli.config import Config
from fnrl.cli.loading import is_reference
from fnrl.experiment.plan.preset_use import allows_presets, set_by_command, source_of
from fnrl.experiment.store.directory import as_directory, stored_in
from fnrl.experiment.store.identity import HORIZON, Command, Values, family_of, holds_code, readable
from fnrl.experiment.tools.tuning.journal import holds_study, read_journal


class Start(NamedTuple):
    """How a variant began in one environment. No preset decided the settings that were `given`."""

    settings: Values
    given: set[str]
    steps: int

    def in_place_of(self, algo: Algorithm) -> Preset | None:
        """What it had, if that is not `algo`, today's preset. A later setting has its default."""
        left = {*self.given, *(key for key, x in self.settings.items() if holds_code(x))}
        left |= set() if algo.schedule_steps else {HORIZON}
        had = type(algo)().settings() | readable(self.settings)
        changes = {k: had[k] for k, x in algo.settings().items() if k not in left and had[k] != x}
        return Preset(algo.replace(**changes), self.steps) if changes else None

    def joined(self, other: "Start") -> "Start":
        """Another command for the variant may have left to the preset what this one gave."""
        settings = {key: x for key, x in self.settings.items() if key not in self.given}
        steps = max(self.steps, other.steps)
        return Start({**other.settings, **settings}, self.given & other.given, steps)


Starts = dict[tuple[str, str], Start]  # by variant and environment


def stored_starts(config: Config) -> Starts:
    """Those in the config's directory that it names again, with the same use of presets."""
    if "dir" not in config:
        return {}
    found: list[tuple[str, str, Command | None, Start]] = []
    if holds_study(directory := as_directory(config["dir"])):
        journal = read_journal(directory)
        if command := journal.command:
            terms, [variant] = journal.terms, command["algo"]
            start = Start(terms["algo"].settings, set(), max(terms["steps"].values()))
            found = [(variant, env, command, start) for env in command["env"]]
    elif manifest := stored_in(directory):
        for c, request in zip(manifest.configurations, manifest.requests, strict=True):
            start = Start(c.settings, set(), request.steps)
            found.append((c.variant, family_of(c.env, manifest.env_points), request.command, start))
    starts: Starts = {}
    for variant, env, command, start in found:
        if command and _starts_alike(command, config, variant, env):
            start = start._replace(given=set_by_command(command, variant))
            starts[variant, env] = starts.get((variant, env), start).joined(start)
    return starts


def _starts_alike(earlier: Command, now: Config, variant: str, env: str) -> bool:
    source = source_of(earlier, variant)
    return (
        not is_reference(source)
        and source.lower() == source_of(now, variant).lower()
        and allows_presets(earlier, env) == allows_presets(now, env)
    )
