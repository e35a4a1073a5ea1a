"""From a sweep and its options to a checked plan."""

from dataclasses import dataclass, replace
from importlib.util import find_spec

import torch

from fnrl.core.errors import FnrlError, missing_extra, unknown
from fnrl.core.settings import count_rule
from fnrl.engine.calls import check_compile, checked_device
from fnrl.engine.reproducible import tf32_is_asked_for
from fnrl.experiment.plan.needs import Needs, needs_of
from fnrl.experiment.plan.options import Options
from fnrl.experiment.plan.sweep import Sweep, seed_list
from fnrl.experiment.store.descriptions import Describer, Json
from fnrl.experiment.store.manifest import Manifest, current_versions
from fnrl.training.sources import Sources

EXECUTORS = ("local", "ray")
MAX_STEPS = 10**12
MAX_WORKERS = 100_000
MAX_TENSORBOARD_CONFIGURATIONS = 500  # each one holds a file and a thread


@dataclass(frozen=True)
class Plan:
    """What is to be trained, and how.

    Attributes:
        given: the sweep as it was passed.
        sweep: the same, with the manifest's horizon for every schedule that had none.
        needs: of one member, for each configuration.
        manifest: its new members have no shards yet, since those depend on where they run.
    """

    options: Options
    given: Sweep
    sweep: Sweep
    needs: list[Needs]
    manifest: Manifest

    def with_horizon(self, steps: int) -> "Plan":
        """With the schedules of a run that was begun for `steps`."""
        if steps == self.manifest.schedule_steps:
            return self
        sweep = self.given.scheduled(steps)
        described = _configurations(sweep, Describer())
        manifest = replace(self.manifest, schedule_steps=steps, configurations=described)
        return replace(self, sweep=sweep, manifest=manifest)

    def with_envs(self, envs: dict[str, Sources]) -> "Plan":
        described = {name: Describer().sources(env) for name, env in envs.items()}
        return replace(
            self,
            given=replace(self.given, envs=envs),
            sweep=replace(self.sweep, envs=envs),
            manifest=replace(self.manifest, environments=described),
        )


def make_plan(given: Sweep, options: Options, command: Json = None) -> Plan:
    """The plan of a new run. `command` is what `fnrl resume` needs to build the sweep again."""
    steps = count_rule(1, MAX_STEPS).check("steps", options.steps)
    seeds = seed_list(options.seeds, len(given.configurations))
    _check_running(options, len(given.configurations))
    recorded = _recorded(options)
    sweep, describe = given.scheduled(steps), Describer()
    needs = needs_of(sweep, steps, torch.device(options.device))
    manifest = Manifest(
        versions=current_versions(),
        steps=steps,
        schedule_steps=steps,
        seeds=seeds,
        options=recorded,
        command=command,
        environments={name: describe.sources(env) for name, env in sweep.envs.items()},
        configurations=_configurations(sweep, describe),
    )
    return Plan(options, given, sweep, needs, manifest)


def _check_running(options: Options, configurations: int) -> None:
    """The options that change no result."""
    if options.executor not in EXECUTORS:
        raise unknown("executor", str(options.executor), EXECUTORS)
    count_rule(1, MAX_WORKERS)._replace(optional=True).check("workers", options.workers)
    if options.callback is not None and not callable(options.callback):
        raise FnrlError(f"callback must be a function of one Progress; got {options.callback!r}")
    if not options.tensorboard:
        return
    if options.dir is None:
        raise FnrlError("tensorboard=True writes under dir, so give a dir")
    if not find_spec("tensorboard"):
        raise missing_extra("tensorboard=True", "tensorboard")
    if configurations > MAX_TENSORBOARD_CONFIGURATIONS:
        raise FnrlError(
            f"TensorBoard logs are limited to {MAX_TENSORBOARD_CONFIGURATIONS} configurations, "
            f"and this run has {configurations:,}; use run.dataframe() instead"
        )


def _recorded(options: Options) -> dict[str, Json]:
    """The options that are part of the experiment, checked."""
    here = options.executor == "local"
    device = checked_device(options.device, here)
    check_compile(options.compile, device if here else None)
    period = count_rule(1, MAX_STEPS)._replace(optional=True)
    return {
        "device": device.type,
        "compile": options.compile,
        "dtype": str(torch.get_default_dtype()).removeprefix("torch."),
        "tf32": device.type == "cuda" and tf32_is_asked_for(),
        "eval_every": period.check("eval_every", options.eval_every),
    }


def _configurations(sweep: Sweep, describe: Describer) -> list[dict[str, Json]]:
    return [
        {"variant": c.variant, "env": c.env, "point": describe(c.point), **describe(c.algo)}
        for c in sweep.configurations
    ]
