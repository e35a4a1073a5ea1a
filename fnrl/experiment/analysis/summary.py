"""What the command line and a notebook show of a run."""

from fnrl.experiment.analysis import statistics
from fnrl.experiment.analysis.scoreboard import Scoreboard
from fnrl.experiment.analysis.statistics import Estimate
from fnrl.experiment.text import aligned, html_table

_SUMMARY_CONFIGURATIONS = 12


def summary(board: Scoreboard) -> str:
    """Plain text: the IQM of final scores for each configuration and environment."""
    everything = range(len(board.configurations))
    shown = board.leaders(_SUMMARY_CONFIGURATIONS)
    estimates = board.estimates(shown)
    lines = []
    for stratum in board.strata:
        rows = [
            (
                board.configurations[row.configuration].label,
                str(Estimate(row.iqm, row.low, row.high)),
                f"{row.seeds} seed{'s' * (row.seeds > 1)}"
                + (f", {row.diverged} diverged" if row.diverged else ""),
            )
            for row in estimates[estimates["stratum"] == stratum].itertuples()
        ]
        lines += [f"{stratum}: final greedy {board.metric}, IQM [95% interval]", *aligned(rows)]
    if len(shown) < len(everything):
        lines.append(
            f"These are the leading {len(shown)} of {len(everything)} configurations, "
            "chosen on the selection episodes. The report has them all."
        )
    lines += board.notes(everything)
    if len(estimates):
        lines += statistics.seed_warnings(estimates["seeds"].min())
    return "\n".join(lines)


def summary_html(board: Scoreboard, title: str) -> str:
    """The same, for a notebook."""
    everything = range(len(board.configurations))
    shown = board.leaders(_SUMMARY_CONFIGURATIONS)
    rows = [
        (
            board.configurations[row.configuration].label,
            row.stratum,
            Estimate(row.iqm, row.low, row.high),
            row.seeds,
            row.diverged,
        )
        for row in board.estimates(shown).itertuples()
    ]
    header = "Configuration", "Environment", "Final return: IQM [95% interval]", "Seeds", "Diverged"
    cut = [f"These are the leading {len(shown)} of {len(everything)} configurations."]
    return html_table(
        title, header, rows, cut * (len(shown) < len(everything)) + board.notes(everything)
    )
