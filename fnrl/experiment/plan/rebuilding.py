"""What a stored run's descriptions give back without the user's code."""

import warnings
from collections.abc import Iterable
from dataclasses import fields, replace

import gymnasium as gym

from fnrl.algorithms.base import Algorithm
from fnrl.algorithms.table import ALGORITHMS
from fnrl.core.errors import FnrlError
from fnrl.core.settings import Rule
from fnrl.data.frames import Image
from fnrl.envs.pilots import Pilot, no_step
from fnrl.envs.source import EnvSource, Tasks, resolve
from fnrl.envs.tensor.builtin import OWN_TASKS
from fnrl.experiment.plan.sweep import Configuration, Sweep
from fnrl.experiment.store.descriptions import Describer, Json, is_code, readable
from fnrl.experiment.store.manifest import Manifest
from fnrl.training.sources import Sources, by_task, resolve_sources


class NeedsCode(FnrlError):
    """The stored run names code of the user's that was not handed over."""

    what: str


def acts(setting: str) -> bool:
    """Whether a policy depends on the function in this setting."""
    is_network = setting.endswith("network") and setting != "extra_network"
    return is_network or setting in ("encoder", "memory")


def are_scalars(kwargs: Json) -> bool:
    """Then they are stored exactly. A stored list may have been a tuple, and a key a number."""
    return not any(isinstance(value, list | dict) for value in kwargs.values())


def rebuild_algorithm(stored: Json, *, to_train: bool) -> Algorithm:
    """A built-in algorithm from its description.

    To act, it needs none of the user's functions but the networks; defaults stand in for the rest.
    """
    name = stored["algorithm"]
    if is_code(name) or name not in ALGORITHMS:
        raise _needs(f"the algorithm class {readable(name)}", "algo")
    cls, settings = ALGORITHMS[name], {}
    for entry in fields(cls):
        if entry.name not in stored["settings"]:
            continue
        value = stored["settings"][entry.name]
        if "added" in entry.metadata and not _is_own(entry.metadata["rule"], value):
            continue
        if not is_code(value):
            settings[entry.name] = readable(value)
        elif value != Describer()(entry.default) and (to_train or acts(entry.name)):
            raise _needs(f"{entry.name}={value['code']}", "algo")
    with warnings.catch_warnings(action="ignore"):  # a setting may serve a function that is absent
        algo = cls(**settings)
        swept = {n: stored["settings"].get(n, x) for n, x in algo.swept_settings().items()}
        return algo.replace(**swept)


def _is_own(rule: Rule, value: Json) -> bool:
    """Whether a stored value is that of an added setting, not unset nor a loss's keyword."""
    may_be = rule.swept or not isinstance(value, float)
    return is_code(value) or (may_be and rule.accepts(readable(value)))


def rebuild_source(stored: Json, pilot: Pilot, max_envs: int | None) -> EnvSource:
    """A registered environment from its description. No module that it names is imported."""
    inexact = "registered" in stored and not are_scalars(stored["kwargs"])
    if is_code(stored["source"]) or _holds_code(stored["kwargs"]) or inexact:
        raise _needs(f"the environment {readable(stored['source'])}", "env")
    module, _, name = stored["source"].rpartition(":")
    if module or (name not in gym.registry and name not in OWN_TASKS):
        raise _needs(f"the environment {stored['source']}", "env")
    return resolve(name, stored["kwargs"], pilot, max_envs)


def rebuild_env(
    stored: Json, pilot: Pilot = no_step, max_envs: int | None = None
) -> EnvSource | Tasks:
    """What `train` takes as `env`, from the result of `Describer.sources`."""
    tasks = {task: rebuild_source(source, pilot, max_envs) for task, source in stored}
    return tasks.get(None) or Tasks(tasks)


def as_stored(env: Sources, stored: Json) -> Sources:
    """`env`, stepped, framed and logged as the `stored` `[task, environment]` pairs say."""
    sources = by_task(env)
    for task, own in stored:
        if source := sources.get(task):
            if (source.stepping, own["stepping"]) == ("mujoco.batch", "gymnasium"):
                source = replace(source, stepping="gymnasium", why_bridged="the run began there")
            images = tuple(Image(*i) for i in own["images"])
            sources[task] = replace(
                source, images=images, logged=source.logged or (*own["logged"],)
            )
    return sources.get(None) or sources  # type: ignore[return-value]


def rebuild_sweep(manifest: Manifest, indices: Iterable[int]) -> Sweep:
    """Of configurations that use only built-in algorithms and registered environments."""
    sweep = Sweep([], {})
    for stored in (manifest.configurations[index] for index in indices):
        algo, env = rebuild_algorithm(stored, to_train=True), stored["env"]
        point = {key: algo.settings()[key] for key in stored["point"]}
        sweep.configurations.append(Configuration(stored["variant"], env, point, algo))
        if env not in sweep.envs:
            tasks = manifest.environments[env]
            sweep.envs[env] = as_stored(resolve_sources(rebuild_env(tasks)), tasks)
    return sweep


def _holds_code(value: Json) -> bool:
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return is_code(value) or any(map(_holds_code, parts))


def _needs(what: str, argument: str) -> NeedsCode:
    error = NeedsCode(f"this needs {what}, and a stored run holds no code; pass it as {argument}=")
    error.what = what
    return error
