"""Draw one figure of a run, in the format that the file's name asks for.

fnrl plot runs/a runs/b --kind aggregate_curve --metric eval_return --out figure.pdf
fnrl plot runs/sac published.csv --out figure.pdf

A file among the directories is a table of other people's curves, to draw beside the run's.
"""

import argparse
from pathlib import Path

from fnrl.cli import flags
from fnrl.cli.values import parse_normalize
from fnrl.core.errors import FnrlError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    flags.add_analysis_options(parser)
    flags.add_table_options(parser)
    kinds = "curves (the default), scores, sensitivity, profiles, aggregate or aggregate_curve"
    add("--kind", default="curves", help=kinds)
    add("--out", type=Path, required=True, metavar="FILE", help="such as a.pdf, a.svg or a.png")
    add("--env", help="show only this environment")
    add("--variant", action="append", help="show only this variant, and any others so named")
    add("--width", type=float, default=3.25, help="in inches (default: 3.25, a paper's column)")


def run(arguments: argparse.Namespace) -> int:
    from fnrl.cli.table_files import is_run, read_files, read_tables
    from fnrl.experiment.run import load, with_tables

    directories, files = list(filter(is_run, arguments.dir)), read_files(arguments.dir)
    if not directories:
        raise FnrlError("name a run's directory too; tables are drawn beside a run")
    stored, tables = load(directories), read_tables(files, arguments)
    for note in with_tables(stored, tables).notes if tables else ():
        print(note)
    figure = stored.plot(
        arguments.kind,
        metric=arguments.metric,
        env=arguments.env,
        variants=arguments.variant,
        normalize=parse_normalize(arguments.normalize),
        width=arguments.width,
        beside=tables,
    )
    try:
        figure.savefig(arguments.out, dpi=300)
    except (OSError, ValueError) as error:
        raise FnrlError(f"cannot write {arguments.out}: {error}") from None
    return 0
