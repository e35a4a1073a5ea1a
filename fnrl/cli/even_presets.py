"""Presets for all of an environment's variants or for none, so that their contest is equal."""

from collections.abc import Callable

from fnrl.cli.building import environments, preset_for, variant_entry
from fnrl.cli.config import Config
from fnrl.cli.loading import is_reference, loaded
from fnrl.cli.stored_presets import stored_starts
from fnrl.experiment.plan.preset_use import follows_preset, stored_uses
from fnrl.experiment.plan.sweep import as_algorithm
from fnrl.experiment.store.directory import as_directory
from fnrl.experiment.store.identity import family_of
from fnrl.experiment.store.manifest import NAME, read_manifest


def with_even_presets(config: Config, say: Callable[[str], None]) -> Config:
    """Where some must go without, `preset` becomes the names of the other environments.

    The variants that its directory holds count too. Those keep what they had.
    """
    if config.get("preset") is False:
        return config
    sources = {name: variant_entry(name, entry)[0] for name, entry in config["algo"].items()}
    envs, stored, allowed = environments(config), _stored(config), []
    starts = stored_starts(config)
    # A name such as td3-gsde means nothing without its preset.
    names_preset = any("-" in s and not is_reference(s) for s in sources.values())
    is_asked_for = "preset" in config or names_preset
    for env_name, env in envs.items():
        before = {(variant, use) for variant, place, use in stored if place == env_name}
        new = (name for name in sources if (name, env_name) not in starts)
        uses = before | {(name, _use(sources[name], env)) for name in new}
        given = sorted({name for name, use in uses if use == "given"})
        lacking = sorted({name for name, use in uses if use == "none"})
        if given and lacking:
            has = "began without a" if {*given} & {*lacking} else "has no"
            cause = f"{', '.join(lacking)} {has} preset for {env_name}"
            if not is_asked_for and not any(use == "given" for _, use in before):
                say(f"{cause}, so for an equal contest {', '.join(given)} starts from the defaults")
                continue
            say(f"{cause}, unlike {', '.join(given)}, so there will be no verdict between them")
        allowed.append(env_name)
    return config if len(allowed) == len(envs) else config | {"preset": allowed}


def _use(source: str, env: object) -> str:
    if preset_for(source, env):
        return "given"
    if is_reference(source) and follows_preset(as_algorithm(loaded(source)).settings(), env):
        return "own"
    return "none"


def _stored(config: Config) -> list[tuple[str, str, str]]:
    """The variant, environment and use of presets of each configuration in its directory."""
    if "dir" not in config or not ((directory := as_directory(config["dir"])) / NAME).is_file():
        return []
    manifest = read_manifest(directory)
    pairs = zip(manifest.configurations, stored_uses(manifest), strict=True)
    return [(c.variant, family_of(c.env, manifest.env_points), use) for c, use in pairs]
