"""The tables of a report, and their CSV form."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from fnrl.experiment.analysis.comparison import Comparison
from fnrl.experiment.analysis.curves import Curve
from fnrl.experiment.analysis.scoreboard import Scoreboard
from fnrl.experiment.text import setting_text


def to_csv(table: pd.DataFrame) -> bytes:
    """UTF-8 CSV in which text that a spreadsheet would run as a formula starts with `'`."""
    texts = table.select_dtypes(exclude=["number", "bool"])
    table = table.assign(**{name: np.frompyfunc(_as_text, 1, 1)(texts[name]) for name in texts})
    # With this line end, the writer also quotes a cell that holds a lone carriage return.
    return table.to_csv(index=False, lineterminator="\r\n").encode()


def labelled(board: Scoreboard, table: pd.DataFrame) -> pd.DataFrame:
    """`table` with its configurations' positions turned into a variant and a label."""
    rows = [board.configurations[position] for position in table["configuration"]]
    table = table.assign(configuration=[row.label for row in rows])
    table.insert(table.columns.get_loc("configuration"), "variant", [row.variant for row in rows])
    return table.rename(columns={"stratum": "env"})


def scores(board: Scoreboard) -> pd.DataFrame:
    """Each member's stored scores, and the final one as the statistics count it."""
    keys = ["member", "stratum"]
    selection = board.selection[keys].assign(selection_score=board.selection["stored"])
    table = board.final.rename(columns={"stored": "score", "score": "counted_score"})
    table = table.merge(selection, how="left", on=keys).join(board.members["seed"], on="member")
    columns = ["member", "configuration", "stratum", "seed", "status"]
    return labelled(board, table[[*columns, "score", "counted_score", "selection_score"]])


def members(board: Scoreboard) -> pd.DataFrame:
    """Each member's status, steps and settings."""
    cells = [
        {key: x if isinstance(x, int | float) else setting_text(x) for key, x in each.items()}
        for each in board.settings
    ]
    settings = pd.DataFrame(cells, dtype=object)  # whole numbers stay whole beside absent ones
    columns = ["configuration", "env", "seed", "status", "steps"]
    table = labelled(board, board.members[columns].reset_index())
    return table.join(settings.add_prefix("settings."))


def curves(board: Scoreboard, curves: Sequence[Curve]) -> pd.DataFrame:
    """Their points."""
    rows = [
        (curve.configuration, curve.stratum, *point)
        for curve in curves
        for point in zip(curve.steps, *curve.band, strict=True)
    ]
    axis = curves[0].axis if curves else "step"
    columns = ["configuration", "stratum", axis, "iqm", "low", "high"]
    return labelled(board, pd.DataFrame(rows, columns=columns))


def comparisons(comparisons: Sequence[Comparison]) -> pd.DataFrame:
    """One row for each pair of variants."""
    rows = []
    for c in comparisons:
        row = {"a": c.a, "b": c.b, "seeds": c.seeds, "winner": c.winner}
        for name in ("iqm_a", "iqm_b", "difference", "probability_of_improvement"):
            row[name], row[f"{name}_low"], row[f"{name}_high"] = getattr(c, name)
        rows.append(row | {"verdict": c.verdict})
    return pd.DataFrame(rows)


def _as_text(cell: Any) -> Any:
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell
