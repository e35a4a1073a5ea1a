"""Go on with a stopped run or study, or extend a run with more steps or seeds.

This imports the Python files that the run was started with, so resume only runs that you trust.
"""

import argparse
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from fnrl.cli import flags, launching, train, tune
from fnrl.cli.config import Config, watching, with_secrets
from fnrl.cli.values import given_secrets
from fnrl.core.errors import FnrlError
from fnrl.experiment.plan.options import Options

if TYPE_CHECKING:
    from fnrl.experiment.plan.sweep import Sweep
    from fnrl.experiment.store.manifest import Manifest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", metavar="DIR", help="the run's directory")
    flags.add_resume_options(parser)
    flags.add_secrets(parser)


def run(arguments: argparse.Namespace) -> int:
    import torch

    from fnrl.experiment.store.directory import as_directory
    from fnrl.experiment.store.manifest import read_manifest
    from fnrl.experiment.tools.tuning.journal import holds_study

    if holds_study(directory := as_directory(arguments.dir)):
        return tune.resume(directory, arguments)
    manifest, given = read_manifest(directory), flags.given_options(arguments)
    torch.set_default_dtype(getattr(torch, manifest.options.dtype))
    torch.backends.cuda.matmul.allow_tf32 = manifest.options.tf32
    say = launching.speaker(arguments.quiet)
    sweep = _stored_sweep(manifest, given | {"dir": directory}, arguments.env_kwarg, say)
    commands = [request.command for request in manifest.requests if request.command]
    given |= watching((commands[-1] if commands else {}) | given)
    launching.launch(sweep, Options.among(vars(manifest.options) | given), None)
    return 0


def _stored_sweep(
    manifest: "Manifest", given: Config, secrets: list[str], say: Callable[[str], None]
) -> "Sweep":
    """Each configuration as the command that last named it has it, or else from its description.

    It keeps its own steps and seeds, unless others are `given`.
    """
    from fnrl.experiment.plan.continuation import stored_places
    from fnrl.experiment.plan.rebuilding import NeedsCode, as_stored, rebuild_sweep
    from fnrl.experiment.plan.sweep import Sweep

    groups: dict[tuple[str, str], list[int]] = {}
    for index, c in enumerate(manifest.configurations):
        command = manifest.requests[index].command
        origin = (repr(command), "") if command else (c.env, c.variant)
        groups.setdefault(origin, []).append(index)
    whole, lacking = Sweep([], {}), {}
    here = {"max_envs": (vars(manifest.options) | given)["max_envs"], "dir": given["dir"]}
    for indices in groups.values():
        first = manifest.requests[indices[0]]
        try:
            if first.command:
                part = _built(with_secrets(first.command, secrets) | here, say)
            else:
                part = rebuild_sweep(manifest, indices, {}, given_secrets(secrets))
        except NeedsCode as error:
            lacking[manifest.configurations[indices[0]].variant] = error.what
            continue
        for name, env in part.envs.items():  # no command has the keys of `log_info`
            whole.envs[name] = as_stored(env, manifest.environments.get(name, {}))
        for each, place in zip(part.configurations, stored_places(manifest, part), strict=True):
            if place is None or place in indices:  # one that was edited is refused later
                request = first if place is None else manifest.requests[place]
                kept = {k: getattr(request, k) for k in ("steps", "seeds") if k not in given}
                whole.configurations.append(replace(each, **kept))
    for variant, what in lacking.items():
        why = f"was started from Python with {what}; to resume it, call fnrl.train again"
        if not whole.configurations:
            raise FnrlError(f"this run {why} with the same dir")
        warnings.warn(f"{variant} is left as it is, since it {why}", stacklevel=1)
    return whole


def _built(command: Config, say: Callable[[str], None]) -> "Sweep":
    from fnrl.cli.building import build_sweep
    from fnrl.experiment.plan.env_options import with_eval_envs

    sweep = build_sweep(command, say)[0]
    return with_eval_envs(sweep, train.loaded_eval_env(command, sweep), command["max_envs"])
