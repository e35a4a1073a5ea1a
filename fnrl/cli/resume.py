"""Go on with a stopped run, or extend it with more steps or seeds.

This imports the Python files that the run was started with, so resume only runs that you trust.
"""

import argparse

from fnrl.cli import flags, launching
from fnrl.experiment.plan.options import Options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", metavar="DIR", help="the run's directory")
    flags.add_resume_options(parser)


def run(arguments: argparse.Namespace) -> int:
    import torch

    from fnrl.cli.building import build_sweep
    from fnrl.experiment.plan.rebuilding import rebuild_sweep
    from fnrl.experiment.store.directory import as_directory
    from fnrl.experiment.store.manifest import read_manifest

    manifest = read_manifest(as_directory(arguments.dir))
    torch.set_default_dtype(getattr(torch, manifest.options["dtype"]))
    torch.backends.cuda.matmul.allow_tf32 = manifest.options["tf32"]
    if manifest.command:
        sweep, _ = build_sweep(manifest.command, launching.speaker(arguments.quiet))
    else:
        sweep = rebuild_sweep(manifest)
    stored = {"steps": manifest.steps, "seeds": manifest.seeds, **manifest.options}
    options = Options.among(stored | flags.given_options(arguments))
    launching.launch(sweep, options, manifest.command)
    return 0
