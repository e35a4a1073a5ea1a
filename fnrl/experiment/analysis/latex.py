"""The table of final scores as LaTeX. Names stay text, and it needs only `booktabs`."""

import math
from typing import Any

from fnrl.experiment.analysis.plots import Plot, Plots
from fnrl.experiment.analysis.statistics import format_score, scale_name

_SPECIAL = {
    **{character: "\\" + character for character in "#$%&_{}"},
    **{character: f"{{{character}}}" for character in "[]*-,"},  # these could join what precedes
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "'": r"\textquotesingle{}",
}


def escaped(text: str) -> str:
    words = " ".join(text.split())
    plain = {"-": "--" not in words, ",": ",," not in words}
    return "".join(c if plain.get(c) else _SPECIAL.get(c, c) for c in words)


def latex_table(plots: Plots, aggregate: Plot | None) -> str:
    """A `tabular`, to `\\input` into a table: a column for each leader, a row for each stratum."""
    board, leaders = plots.board, plots.colors
    labels = [board.configurations[position].label for position in leaders]
    cells = {(row.stratum, row.configuration): _cell(row) for row in plots.estimates.itertuples()}
    rows = {name: [cells.get((name, i), "--") for i in leaders] for name in board.strata}
    if aggregate:
        overall = {row.configuration: _cell(row) for row in aggregate.table.itertuples()}
        name = f"Aggregate, {scale_name(plots.scale)}".strip(", ")
        rows[name] = [overall.get(label, "--") for label in labels]
    lines = [
        r"% IQMs with 95% bootstrap intervals. Needs \usepackage{booktabs}.",
        rf"\begin{{tabular}}{{l{'r' * len(labels)}}}",
        r"\toprule",
        " & ".join(map(escaped, [f"Final {board.metric}", *labels])) + r" \\",
        r"\midrule",
        *(" & ".join([escaped(name), *row]) + r" \\" for name, row in rows.items()),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def _cell(row: Any) -> str:
    """Its IQM, with any interval."""
    if math.isnan(row.iqm):
        return "--"
    value, low, high = map(_number, (row.iqm, row.low, row.high))
    interval = "" if math.isnan(row.low) else rf" {{\scriptsize $[{low}, {high}]$}}"
    return f"${value}${interval}"


def _number(value: float) -> str:
    digits, _, exponent = format_score(value).partition("e")
    return rf"{digits} \times 10^{{{int(exponent)}}}" if exponent else digits
