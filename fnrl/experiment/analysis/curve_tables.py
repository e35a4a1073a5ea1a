"""`load_curves`: other people's learning curves, from a table."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fnrl.core.errors import FnrlError, unknown
from fnrl.experiment.analysis import csv_files
from fnrl.experiment.analysis.csv_files import Table
from fnrl.experiment.analysis.curve_columns import (
    RETURN_NAME,
    ROLES,
    candidates,
    checked_columns,
    plain,
    roles_in,
)
from fnrl.experiment.analysis.score_tables import SUMMARY, folded
from fnrl.experiment.text import counted, listed

if TYPE_CHECKING:
    import pandas as pd

Rows = dict[str, dict[str, str]]  # each one's cells, by its place
Files = Sequence[tuple[str, list[str]]]  # each one's name and lines
MOST_STEPS = 10**15


@dataclass(frozen=True, eq=False, repr=False)
class Curves:
    """Other people's results, for `Run.compare` and `Run.plot`.

    Attributes:
        table: a DataFrame of `variant`, `env`, `seed`, `step` and `score`.
        source: the name of its file.
    """

    table: "pd.DataFrame"
    source: str
    _same_env: Mapping[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        variants, envs = (
            listed(self.table[key].unique().tolist(), 6) for key in ("variant", "env")
        )
        return f"<Curves of {variants} on {envs}, from {self.source}>"


def load_curves(
    table: "str | os.PathLike[str] | pd.DataFrame",
    *,
    columns: Mapping[str, str] | None = None,
    where: Mapping[str, Any] | None = None,
    same_env: Mapping[str, str] | None = None,
) -> Curves:
    """Read a table that has a row for each seed at each step, with its evaluation's return.

    Args:
        table: a CSV file of up to 64 MB, or a DataFrame. Its steps are the simulator's.
        columns: the names of those that cannot be told, by their role: "step", "score", "seed",
            "env" or "variant". The file's name stands in for a missing env or variant.
        where: keep only the rows that have these values, such as `{"algo": "sac"}`.
        same_env: by the table's name for an environment, the name of a run's that is the same task.
    """
    for name, option in {"columns": columns, "where": where, "same_env": same_env}.items():
        if not isinstance(option, Mapping | None):
            raise FnrlError(f"{name} must be a dict; got {option!r:.80}")
    if isinstance(table, str | os.PathLike):
        source, lines = os.fspath(table), csv_files.lines_of(Path(table).expanduser())
    elif hasattr(table, "to_csv"):
        source, lines = "table", table.to_csv(index=any(table.index.names)).splitlines(True)
    else:
        raise FnrlError(f"a table of curves is a CSV file or a DataFrame; got {table!r:.80}")
    [curves] = read_curves([(source, lines)], columns or {}, where or {}, same_env or {})
    return curves


def read_curves(
    files: Files, columns: Mapping[str, str], where: Mapping[str, Any], same_env: Mapping[str, str]
) -> list[Curves]:
    """Each option applies to the tables that have its column or environment, and one must."""
    given = checked_columns(columns)
    tables = [_curve_table(*file, given) for file in files]
    names = [name for table in tables for name in table.names if name]
    for name in (name for name in (*given.values(), *where) if folded(name) not in names):
        raise unknown("column", str(name), names)
    found = [_curves_in(table, given, where, same_env) for table in tables]
    envs = [env for curves in found for env in curves.table["env"].unique()]
    for name in (name for name in same_env if folded(name) not in map(folded, envs)):
        raise unknown("environment of a table", str(name), envs)
    return found


def as_tables(beside: Any) -> Sequence[Curves]:
    tables = beside if isinstance(beside, list | tuple) else [] if beside is None else [beside]
    for table in (table for table in tables if not isinstance(table, Curves)):
        raise FnrlError(f"beside takes what fnrl.load_curves gives; got a {type(table).__name__}")
    return tables


def _curve_table(source: str, lines: list[str], given: Mapping[str, str]) -> Table:
    def merit(names: list[str]) -> int:
        return sum(bool(candidates(role, names, given)) for role in ROLES) * (len(names) > 1)

    if not (table := csv_files.find_table(source, lines, merit)):
        raise FnrlError(
            f"{source} needs a header with a column of steps and one of scores; it starts with "
            f"{csv_files.first_line(lines)!r:.120}. Name them by --column step=NAME --column "
            "score=NAME, or by columns="
        )
    return table


def _curves_in(
    table: Table, given: Mapping[str, str], where: Mapping[str, Any], same_env: Mapping[str, str]
) -> Curves:
    import pandas as pd

    roles, rows = roles_in(table.source, table.names, given), dict(table.rows())
    wanted = {folded(key): x for key, x in where.items() if folded(key) in table.names}
    for column, value in wanted.items():
        rows = _with_value(rows, column, value)
    if "metric" in table.names and "metric" not in wanted:
        rows = _of_returns(table.source, rows)
    path = Path(table.source)
    found = pd.DataFrame(index=list(rows))
    for role, missing in ("variant", path.stem), ("env", path.stem), ("seed", "0"):
        found[role] = _names(rows, roles[role], role) if role in roles else missing
    if "task" in table.names and "task" not in roles.values():
        found["env"] += [f"/{row['task']}" if row["task"] else "" for row in rows.values()]
    found["seed"] = found["seed"].str.replace(r"[.,]00?$", "", regex=True)
    found = found.join(_steps_and_scores(table, rows, roles))
    scored = found["score"].notna().groupby([found[key] for key in ("variant", "env", "seed")])
    for place in found.index[~scored.transform("any")]:
        raise FnrlError(f"{place}: this seed has no score at any step; give it the worst score")
    found = found.dropna(subset="score")
    is_bare = {*table.names} <= {"", "metric", "task", *roles.values(), *wanted}
    has_one_step = found.groupby(["variant", "env"])["step"].nunique().max() == 1
    if "seed" not in roles and is_bare and has_one_step:
        found["seed"] = found.groupby(["variant", "env"]).cumcount().astype(str)
    _refuse_repeats(found, "seed" in roles)
    return Curves(found.reset_index(drop=True), path.name, same_env)


def _with_value(rows: Rows, column: str, value: Any) -> Rows:
    def meaning(cell: Any) -> str | float:
        try:
            return float(str(cell))
        except ValueError:
            return folded(cell)

    if kept := {place: x for place, x in rows.items() if meaning(x[column]) == meaning(value)}:
        return kept
    raise unknown(column, str(value), {row[column] for row in rows.values()})


def _of_returns(source: str, rows: Rows) -> Rows:
    """The rows of the one metric that is a return."""
    metrics = {folded(row["metric"]): row["metric"] for row in rows.values()}
    returns = [name for name in metrics if RETURN_NAME.fullmatch(plain(name))]
    if len(returns) != 1:
        raise FnrlError(
            f"{source} has the metrics {listed([*map(repr, metrics.values())], 8):.300}; choose "
            "the evaluations' return by --where metric=NAME, or where={'metric': NAME}"
        )
    return _with_value(rows, "metric", returns[0])


def _names(rows: Rows, column: str, role: str) -> list[str]:
    """Each in its first spelling."""
    spellings: dict[str, str] = {}
    for place, row in rows.items():
        if not row[column] or SUMMARY.fullmatch(folded(row[column])):
            raise FnrlError(
                f"{place}: {row[column]!r} is no {role}; fill in every row, and remove those that "
                "sum others up"
            )
        spellings.setdefault(folded(row[column]), row[column])
    return [spellings[folded(row[column])] for row in rows.values()]


def _steps_and_scores(table: Table, rows: Rows, roles: Mapping[str, str]) -> "pd.DataFrame":
    """An empty score is NaN: that step had no evaluation."""
    import pandas as pd

    steps = {place: row[roles["step"]] for place, row in rows.items()}
    scores = {place: row[roles["score"]] for place, row in rows.items() if row[roles["score"]]}
    counts = csv_files.numbers(steps, table.delimiter, "give each row its step, in digits")
    for place, step in zip(steps, counts, strict=True):
        if not 0 <= step <= MOST_STEPS or (step < 100 and step % 1):
            raise FnrlError(
                f"{place}: {steps[place]!r:.40} is no count of steps; write it out whole"
            )
    values = csv_files.numbers(scores, table.delimiter, "give a seed that failed the worst score")
    whole = pd.Series([round(step) for step in counts], list(steps))
    return pd.DataFrame({"step": whole, "score": pd.Series(values, list(scores), float)})


def _refuse_repeats(rows: "pd.DataFrame", has_seeds: bool) -> None:
    keys = ["variant", "env", "seed", "step"]
    for place in rows.index[rows.duplicated(keys)]:
        alike = rows.index[(rows[keys] == rows.loc[place, keys]).all(axis=1)]
        remedy = (
            "name what tells them apart by --column variant=NAME, or choose by --where COLUMN=VALUE"
            if has_seeds
            else "there is no column of seeds, so name it by --column seed=NAME or variant=NAME"
        )
        raise FnrlError(
            f"{counted(len(alike), 'row')} have one seed at one step ({alike[0]} and {place}); "
            f"{remedy}. In Python, that is columns= or where="
        )
