"""Reads a table from a CSV file, as pandas, a spreadsheet or a person has saved it."""

import csv
import io
import json
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from fnrl.core.errors import FnrlError
from fnrl.experiment.analysis.score_tables import folded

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


class Table(NamedTuple):
    """A header with its folded `names`, on line `start`, and the `lines` below it."""

    source: str
    names: list[str]
    delimiter: str
    start: int
    lines: list[str]

    def rows(self) -> Iterator[tuple[str, dict[str, str]]]:
        """The place and the cells of each that is neither empty nor the header again."""
        reader, names, found = _cells(self.lines, self.delimiter), self.names, False
        try:
            for cells in ([cell.strip() for cell in row] for row in reader):
                place = f"{self.source}, line {self.start + reader.line_num}"
                if not any(cells) or all(
                    folded(x) == n for x, n in zip(cells, names, strict=False)
                ):
                    continue
                if len(cells) < len(names) or any(cells[len(names) :]):
                    raise FnrlError(
                        f"{place}: a row needs {len(names)} cells, as the header has; between "
                        f"commas, write decimals with a point. Got {','.join(cells)!r:.120}"
                    )
                found = True
                yield place, dict(zip(names, cells, strict=False))
        except csv.Error as error:
            raise FnrlError(f"cannot read {self.source}: {error}; save it as CSV") from None
        if not found:
            raise FnrlError(f"{self.source} has no rows under its header; add one for each seed")


def lines_of(path: Path) -> list[str]:
    try:
        if path.stat().st_size > MOST_BYTES:
            raise FnrlError(f"{path} is over {MOST_BYTES >> 20} MB; keep only the rows to compare")
        data = path.read_bytes()
        return io.StringIO(data.decode(json.detect_encoding(data)), newline="").readlines()
    except OSError as error:
        raise FnrlError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise FnrlError(f"cannot read {path}: {error}; save it as CSV in UTF-8") from None


def find_table(source: str, lines: list[str], merit: Callable[[list[str]], int]) -> Table | None:
    """The header is the first of the lines, with any delimiter, whose names have most `merit`."""
    best, most = None, 0
    for number, line in enumerate(lines[:_MOST_TITLE_LINES], start=1):
        for delimiter in _DELIMITERS:
            names = [folded(cell) for cell in next(_cells([line[:10_000]], delimiter), [])]
            while names and not names[-1]:
                names.pop()
            if (found := merit(names)) > most:
                best, most = Table(source, names, delimiter, number, lines[number:]), found
    return best


def first_line(lines: list[str]) -> str:
    return next(filter(str.strip, lines), "").strip()


def _cells(lines: list[str], delimiter: str) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def numbers(texts: dict[str, str], delimiter: str, remedy: str) -> list[float]:
    """A column's cells, by their places. Together they show which mark is the decimal one."""
    point, comma = ({place: _number(x, mark) for place, x in texts.items()} for mark in ".,")
    for place in (place for place in texts if point[place] is None and comma[place] is None):
        raise FnrlError(
            f"{place}: {texts[place]!r:.40} is not a finite number such as -1234.5; {remedy}"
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
                "numbers without a mark for thousands, and with more or fewer than three decimals"
            )
    return [x for x in (comma if no_point else point).values() if x is not None]


def _number(text: str, mark: str) -> float | None:
    text = text.lower().replace("\N{MINUS SIGN}", "-")
    if not (_NUMBERS[mark].fullmatch(text) and re.match(r"[+-]?[.,]?\d", text)):
        return None
    value = float(re.sub(rf"[^\d{mark}e+-]", "", text).replace(",", "."))
    return value if math.isfinite(value) else None
