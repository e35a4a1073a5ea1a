"""Compare a run with other people's results, or two runs, or two CSV files.

  fnrl compare runs/sac published.csv
  fnrl compare runs/both published.csv --variant mine --column step=frames --step 100000
  fnrl compare ours.csv theirs.csv --normalize minmax

A table of curves has a row for each seed at each step, and is compared at the last step that both
sides have. A file of final scores has the columns env and score, and is compared with another such.
"""

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from fnrl.cli import flags
from fnrl.cli.values import parse_normalize, parse_value
from fnrl.core.errors import FnrlError, unknown

if TYPE_CHECKING:
    from fnrl.experiment.analysis.comparison import Comparison


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("a", metavar="A", help="a run's directory, or a CSV file")
    add("b", metavar="B", help="likewise")
    add("--variant", action="append", default=[], help="which, of a side that has several")
    add("--env", help="compare in this environment alone")
    add("--step", type=parse_value, metavar="N", help="compare at this step, and not the last")
    flags.add_table_options(parser)
    flags.add_normalize(parser)


def run(arguments: argparse.Namespace) -> int:
    print(_compared(arguments))
    return 0


def _compared(arguments: argparse.Namespace) -> "Comparison":
    from fnrl.cli.table_files import are_final_scores, is_run, read_files, read_scores, read_tables
    from fnrl.experiment.analysis.comparison import compare_scores

    names, normalize = (arguments.a, arguments.b), parse_normalize(arguments.normalize)
    directories, files = list(filter(is_run, names)), read_files(names)
    options = ("variant", "step", "column", "where", "same_env")
    if not (directories or any(getattr(arguments, x) for x in options)) and are_final_scores(files):
        a, b = (read_scores(*file) for file in files)
        envs = arguments.env and [arguments.env]
        return compare_scores(a, b, names=names, envs=envs, normalize=normalize)
    # Files of final scores never wait for torch.
    from fnrl.core.settings import count_rule
    from fnrl.experiment.analysis.beside import Beside
    from fnrl.experiment.analysis.curve_tables import MOST_STEPS
    from fnrl.experiment.run import load, with_tables

    tables, wanted = read_tables(files, arguments), arguments.variant
    how: dict[str, Any] = {"normalize": normalize, "env": arguments.env}
    if arguments.step is not None:
        how["step"] = count_rule(2, MOST_STEPS).check("--step", arguments.step)
    if not tables:
        if "step" in how:
            raise FnrlError("--step is for tables; two runs are compared at their end")
        stored = load(directories)
        variants = list(dict.fromkeys(member.variant for member in stored.members))
        if len(variants) == 1:
            raise FnrlError(
                f"both runs have {variants[0]} with equal settings, so their seeds pool"
            )
        if len(pair := wanted or variants) != 2:
            raise FnrlError(f"choose two of {', '.join(variants):.300} by --variant A --variant B")
        return stored.compare(*pair, **how)
    joint = with_tables(load(directories), tables) if directories else Beside.of_tables(*tables)
    for name in (name for name in wanted if name not in joint.board.variants):
        raise unknown("variant", name, joint.board.variants)
    ours = [name for name in joint.board.variants if name not in joint.theirs]
    pair = [_one_of(side, wanted) for side in (ours, joint.theirs)]
    is_table_first = directories and not is_run(arguments.a)
    return joint.compare(*(pair[::-1] if is_table_first else pair), **how)


def _one_of(variants: Sequence[str], wanted: Sequence[str]) -> str:
    if len(chosen := [name for name in variants if name in wanted] or variants) != 1:
        raise FnrlError(f"one side has {', '.join(chosen):.300}; choose one by --variant NAME")
    return chosen[0]
