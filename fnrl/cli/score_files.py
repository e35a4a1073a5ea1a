"""Reads a CSV file that has a score for each seed on each environment."""

import csv
import io
import json
import math
import re
from pathlib import Path
from typing import Any

from fnrl.core.errors import FnrlError
from fnrl.experiment.analysis.score_tables import folded, from_rows, score_column

MOST_BYTES = 2**26
_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 100
_GAPS = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
# By decimal mark. The other mark, or a gap, may group thousands.
_NUMBERS = {
    mark: re.compile(
        rf"[+-]?([1-9]\d{{0,2}}([{other}{_GAPS}]\d{{3}})+|\d*)([{mark}]\d*)?(e[+-]?\d+)?"
    )
    for mark, other in (".,", ",.")
}


def read_scores(path: Path) -> dict[str, list[float]]:
    """By environment."""
    lines = _lines(path)
    start, delimiter, names, column = _header(path, lines)
    reader, rows = _cells(lines[start:], delimiter), {}
    try:
        for cells in ([cell.strip() for cell in row] for row in reader):
            place = f"{path}, line {start + reader.line_num}"
            row = dict(zip(names, cells, strict=False))
            if not any(cells) or [folded(cell) for cell in cells] == names:
                continue
            if len(cells) < len(names) or any(cells[len(names) :]) or not row["env"]:
                raise FnrlError(
                    f"{place}: a row needs an env, and {len(names)} cells as the header has; "
                    f"between commas, write decimals with a point. Got {','.join(cells)!r:.120}"
                )
            rows[place] = row
    except csv.Error as error:
        raise FnrlError(f"cannot read {path}: {error}; save it as CSV") from None
    if not rows:
        raise FnrlError(f"{path} has no rows under its header; add one for each seed")
    scores = _scores({place: row[column] for place, row in rows.items()}, delimiter)
    return from_rows(zip(rows, rows.values(), scores, strict=True))


def _lines(path: Path) -> list[str]:
    try:
        if path.stat().st_size > MOST_BYTES:
            raise FnrlError(f"{path} is over {MOST_BYTES >> 20} MB; give final scores alone")
        data = path.read_bytes()
        return io.StringIO(data.decode(json.detect_encoding(data)), newline="").readlines()
    except OSError as error:
        raise FnrlError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise FnrlError(f"cannot read {path}: {error}; save it as CSV in UTF-8") from None


def _cells(lines: list[str], delimiter: str) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _header(path: Path, lines: list[str]) -> tuple[int, str, list[str], str]:
    """Its line's number, the delimiter, the folded names, and that of the scores."""
    for number, line in enumerate(lines[:_MOST_TITLE_LINES], start=1):
        for delimiter in _DELIMITERS:
            names = [folded(cell) for cell in next(_cells([line[:10_000]], delimiter), [])]
            while names and not names[-1]:
                names.pop()
            if column := score_column(names):
                return number, delimiter, names, column
    first = next(filter(str.strip, lines), "").strip()
    raise FnrlError(
        f"{path} needs a header that names one env and one score column, over a row for each seed "
        f"on each environment; it starts with {first!r:.120}"
    )


def _scores(texts: dict[str, str], delimiter: str) -> list[float]:
    """A column's cells, by their places. Together they show which mark is the decimal one."""
    point, comma = ({place: _number(x, mark) for place, x in texts.items()} for mark in ".,")
    for place in (place for place in texts if point[place] is None and comma[place] is None):
        raise FnrlError(
            f"{place}: {texts[place]!r:.40} is not a finite number such as -1234.5; give a seed "
            "that failed the worst score"
        )
    no_point = [place for place in texts if point[place] is None]
    no_comma = [place for place in texts if comma[place] is None]
    if no_point and no_comma:
        raise FnrlError(
            f"{no_point[0]} has a decimal comma, but {no_comma[0]} a decimal point; use one of them"
        )
    for place in () if no_point or no_comma else texts:
        if point[place] != comma[place] and (delimiter != "," or "," in texts[place]):
            raise FnrlError(
                f"{place}: {texts[place]!r} may be {point[place]:g} or {comma[place]:g}; write "
                "scores without a mark for thousands, and with more or fewer than three decimals"
            )
    return [x for x in (comma if no_point else point).values() if x is not None]


def _number(text: str, mark: str) -> float | None:
    text = text.lower().replace("\N{MINUS SIGN}", "-")
    if not (_NUMBERS[mark].fullmatch(text) and re.match(r"[+-]?[.,]?\d", text)):
        return None
    value = float(re.sub(rf"[^\d{mark}e+-]", "", text).replace(",", "."))
    return value if math.isfinite(value) else None
