"""Reads a CSV file that has a score for each seed on each environment."""

import csv
import math
from pathlib import Path

from fnrl.core.errors import FnrlError

MOST_BYTES = 2**26


def read_scores(path: Path, spellings: dict[str, str]) -> dict[str, list[float]]:
    """By environment. `spellings` gathers each one's first spelling, so that case is ignored."""
    (first, header), *rows = _lines(path)
    names = [name.lower() for name in header]
    column = "counted_score" if "counted_score" in names else "score"
    if names.count("env") != 1 or names.count(column) != 1:
        raise FnrlError(
            f"{path}, line {first}: the header must name one env and one score column, and nothing "
            f"may stand above it; got {','.join(header)!r:.120}"
        )
    scores: dict[str, list[float]] = {}
    seen: dict[tuple[str, str], int] = {}
    for line, cells in rows:
        place, row = f"{path}, line {line}", dict(zip(names, cells, strict=False))
        if len(cells) != len(names) or not row["env"]:
            raise FnrlError(
                f"{place}: a row needs an env, and {len(names)} cells as the header has; write "
                f"decimals with a point. Got {','.join(cells)!r:.120}"
            )
        env = spellings.setdefault(row["env"].casefold(), row["env"])
        if "seed" in row and (earlier := seen.setdefault((env, row["seed"]), line)) != line:
            raise FnrlError(
                f"{place}: seed {row['seed']!r:.40} on {env:.80} is on line {earlier} too; keep "
                "the rows of one variant and one setting"
            )
        scores.setdefault(env, []).append(_score(row[column], place))
    if not scores:
        raise FnrlError(f"{path} has no rows under its header; add one for each seed")
    return scores


def _lines(path: Path) -> list[tuple[int, list[str]]]:
    """The number and the cells of each line that is not blank."""
    try:
        if path.stat().st_size > MOST_BYTES:
            raise FnrlError(f"{path} is over {MOST_BYTES >> 20} MB; give final scores alone")
        with path.open(encoding="utf-8-sig", newline="") as file:
            texts = file.readlines()
        header = next(filter(str.strip, texts), "")
        reader = csv.reader(texts, delimiter=max(",;\t", key=header.count), skipinitialspace=True)
        lines = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except OSError as error:
        raise FnrlError(f"cannot read {path}: {error.strerror}") from None
    except (UnicodeDecodeError, csv.Error) as error:
        raise FnrlError(f"cannot read {path}: {error}; save it as CSV in UTF-8") from None
    return [(number, cells) for number, cells in lines if any(cells)] or [(1, [])]


def _score(text: str, place: str) -> float:
    try:
        if math.isfinite(score := float(text)):
            return score
    except ValueError:
        pass
    raise FnrlError(
        f"{place}: {text!r:.40} is not a finite number such as -1234.5; give a seed that failed "
        "the worst score"
    )
