"""Compare two CSV files of scores, from fnrl or from anywhere else.

Each file has a row for each seed on each environment, in columns named env and score.

fnrl compare ours.csv theirs.csv --normalize minmax
"""

import argparse
from pathlib import Path

from fnrl.cli import flags
from fnrl.cli.score_files import read_scores
from fnrl.cli.values import parse_normalize


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", type=Path, metavar="A.csv")
    parser.add_argument("b", type=Path, metavar="B.csv")
    flags.add_normalize(parser)


def run(arguments: argparse.Namespace) -> int:
    normalize, spellings = parse_normalize(arguments.normalize), dict[str, str]()
    a, b = (read_scores(path, spellings) for path in (arguments.a, arguments.b))

    from fnrl.experiment.analysis.comparison import compare_scores

    print(compare_scores(a, b, names=(str(arguments.a), str(arguments.b)), normalize=normalize))
    return 0
