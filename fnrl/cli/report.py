"""Write a run's report: one HTML page, with its figures as PNG and its data as CSV."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", metavar="DIR", help="the run's directory")
    parser.add_argument("--out", type=Path, help="where to write (default: inside DIR)")


def run(arguments: argparse.Namespace) -> int:
    from fnrl.experiment.analysis.summary import summary
    from fnrl.experiment.run import load, scoreboard

    stored = load(arguments.dir)
    page = stored.report(arguments.out)
    print(f"{summary(scoreboard(stored))}\nreport: {page}")
    return 0
