"""Write the report of a run, of several as one, or of a study: a page with figures and tables."""

import argparse
from pathlib import Path

from fnrl.cli import flags
from fnrl.cli.values import parse_normalize
from fnrl.core.errors import FnrlError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_analysis_options(parser)
    parser.add_argument("--out", type=Path, help="where to write (default: inside the first DIR)")
    more = "a further metric to draw against steps"
    parser.add_argument("--curve", action="append", default=[], metavar="METRIC", help=more)


def run(arguments: argparse.Namespace) -> int:
    from fnrl.experiment.analysis.summary import summary
    from fnrl.experiment.run import load, scoreboard
    from fnrl.experiment.store.directory import as_directory
    from fnrl.experiment.tools.tuning.journal import holds_study
    from fnrl.experiment.tools.tuning.study import load_study

    first, normalize = as_directory(arguments.dir[0]), parse_normalize(arguments.normalize)
    if holds_study(first) and len(arguments.dir) == 1:
        if normalize or arguments.curve or arguments.metric != "return":
            raise FnrlError("a study's report takes only --out; for more, report a run inside it")
        study = load_study(first)
        print(f"{study}\nreport: {study.report(arguments.out)}")
        return 0
    stored, how = load(arguments.dir), {"metric": arguments.metric, "curves": arguments.curve}
    page = stored.report(arguments.out, normalize=normalize, **how)
    print(f"{summary(scoreboard(stored, arguments.metric))}\nreport: {page}")
    return 0
