"""Compare two CSV files of scores, from fnrl or from anywhere else.

Each file has a row for each seed on each environment, in columns named env and score.

fnrl compare ours.csv theirs.csv --normalize minmax
"""

import argparse
from pathlib import Path

from fnrl.cli import flags
from fnrl.cli.values import parse_normalize


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", type=Path, metavar="A.csv")
    parser.add_argument("b", type=Path, metavar="B.csv")
    flags.add_normalize(parser)


def run(arguments: argparse.Namespace) -> int:
    from fnrl.cli.score_files import read_scores
    from fnrl.experiment.analysis.comparison import compare_scores

    normalize = parse_normalize(arguments.normalize)
    a, b = read_scores(arguments.a), read_scores(arguments.b)
    print(compare_scores(a, b, names=(str(arguments.a), str(arguments.b)), normalize=normalize))
    return 0
