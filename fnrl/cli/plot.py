"""Draw one figure of a run, in the format that the file's name asks for.

fnrl plot runs/a runs/b --kind aggregate_curve --metric eval_return --out figure.pdf
"""

import argparse
from pathlib import Path

from fnrl.cli import flags
from fnrl.cli.values import parse_normalize
from fnrl.core.errors import FnrlError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    flags.add_analysis_options(parser)
    kinds = "curves (the default), scores, sensitivity, profiles, aggregate or aggregate_curve"
    add("--kind", default="curves", help=kinds)
    add("--out", type=Path, required=True, metavar="FILE", help="such as a.pdf, a.svg or a.png")
    add("--env", help="show only this environment")
    add("--variant", action="append", help="show only this variant, and any others so named")
    add("--width", type=float, default=3.25, help="in inches (default: 3.25, a paper's column)")


def run(arguments: argparse.Namespace) -> int:
    from fnrl.experiment.run import load

    figure = load(arguments.dir).plot(
        arguments.kind,
        metric=arguments.metric,
        env=arguments.env,
        variants=arguments.variant,
        normalize=parse_normalize(arguments.normalize),
        width=arguments.width,
    )
    try:
        figure.savefig(arguments.out, dpi=300)
    except (OSError, ValueError) as error:
        raise FnrlError(f"cannot write {arguments.out}: {error}") from None
    return 0
