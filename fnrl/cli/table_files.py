"""The CSV files that `compare` and `plot` are given: final scores, or curves."""

import argparse
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from fnrl.core.errors import FnrlError
from fnrl.experiment.analysis import csv_files
from fnrl.experiment.analysis.contest import are_even
from fnrl.experiment.analysis.csv_files import Table
from fnrl.experiment.analysis.curve_columns import candidates
from fnrl.experiment.analysis.curve_tables import Curves, Files, read_curves
from fnrl.experiment.analysis.score_tables import folded, from_rows, score_column


def is_run(word: str) -> bool:
    """What does not exist is taken for a file if its name has an extension."""
    path = Path(word).expanduser()
    return path.is_dir() or not (path.exists() or path.suffix)


def read_files(words: Iterable[str]) -> Files:
    """Those that are no runs. Each is read once, so it may be a pipe."""
    return [(x, csv_files.lines_of(Path(x).expanduser())) for x in words if not is_run(x)]


def read_tables(files: Files, arguments: argparse.Namespace) -> list[Curves]:
    columns, where, same = (_pairs(arguments, name) for name in ("column", "where", "same_env"))
    if (columns or where or same) and not files:
        raise FnrlError("--column, --where and --same-env are for tables; name a CSV file too")
    return read_curves(files, columns, where, same)


def are_final_scores(files: Files) -> bool:
    """Whether they have no curves: their steps are even, or only a file with seeds gives any."""
    steps: dict[str, list[float]] = {}
    with_steps = []
    for path, lines in files:
        if table := _score_table(path, lines):
            for column in candidates("step", table.names, {}):
                with_steps.append(table)
                rows = {place: row for place, row in table.rows() if row[column]}
                texts = {place: row[column] for place, row in rows.items()}
                counts = csv_files.numbers(texts, table.delimiter, "write the steps in digits")
                for row, count in zip(rows.values(), counts, strict=True):
                    steps.setdefault(folded(row["env"]), []).append(count)
        elif csv_files.find_table("", lines, lambda names: len(candidates("step", names, {}))):
            return False
    if len(with_steps) == 1 and "seed" in with_steps[0].names:
        return True
    return all(are_even(np.array(counts)) for counts in steps.values())


def read_scores(path: str, lines: list[str]) -> dict[str, list[float]]:
    """By environment, from a file with a row for each seed on each."""
    if not (table := _score_table(path, lines)):
        raise FnrlError(
            f"{path} needs a header that names one env and one score column, over a row for each "
            f"seed on each environment; it starts with {csv_files.first_line(lines)!r:.120}. For a "
            "table of curves, name the columns by --column step=NAME --column score=NAME"
        )
    rows, column = dict(table.rows()), str(score_column(table.names))
    for place in (place for place, row in rows.items() if not row["env"]):
        raise FnrlError(f"{place}: a row needs an env")
    texts = {place: row[column] for place, row in rows.items()}
    scores = csv_files.numbers(texts, table.delimiter, "give a seed that failed the worst score")
    return from_rows(zip(rows, rows.values(), scores, strict=True))


def _score_table(path: str, lines: list[str]) -> Table | None:
    return csv_files.find_table(path, lines, lambda names: bool(score_column(names)))


def _pairs(arguments: argparse.Namespace, name: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for word in getattr(arguments, name):
        key, _, value = word.partition("=")
        if not (key and value) or key in found:
            flag = "--" + name.replace("_", "-")
            raise FnrlError(f"{flag} takes A=B, and each A once; got {word!r:.80}")
        found[key] = value
    return found
