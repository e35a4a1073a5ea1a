"""Scores from elsewhere, by environment: from an array, a dict, a DataFrame or a file's rows."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fnrl.core.errors import FnrlError

SEED = re.compile(
    r"((random|rng|run|training)[ _]?)?(seed|run|trial|member|rep|repeat|repetition|replicate)s?"
    r"[ _]?(id|idx|index|no\.?|num|number|#)?"
)
_SAVED_INDEX = re.compile(r"unnamed: [\d.]+|level_\d+|index|idx|id|#|no\.?|")
SUMMARY = re.compile(r"(grand )?total|sum|mean|average|avg|median|std|iqm")
_COUNT = re.compile(r"((total|global|num|env)[ _]?)?((time)?step|frame|episode|epoch)s?")
_CONFIGURATION = ("configuration", "variant", "algo", "algorithm")


def folded(name: Any) -> str:
    """Names that differ only in case or in the space around them are the same."""
    return unicodedata.normalize("NFKC", str(name)).strip().removeprefix("\ufeff").casefold()


def score_column(names: Sequence[str]) -> str | None:
    """Among the folded names of a table with a row for each seed on each environment."""
    column = "counted_score" if "counted_score" in names else "score"
    return column if names.count("env") == names.count(column) == 1 else None


def from_rows(rows: Iterable[tuple[str, Mapping[str, Any], float]]) -> dict[str, list[float]]:
    """Each row is its place, for messages; its cells by folded name; and its score."""
    scores: dict[str, list[float]] = {}
    spellings: dict[str, str] = {}
    firsts: dict[tuple[str, str], Any] = {}
    seeds: dict[tuple[str, str], str] = {}
    for place, cells, score in rows:
        name = str(cells["env"]).strip()
        if SUMMARY.fullmatch(folded(name)):
            raise FnrlError(
                f"{place}: {name!r} is no environment; remove the rows that sum others up"
            )
        name += f"/{cells['task']}" if cells.get("task") else ""
        env = spellings.setdefault(folded(name), name)
        remedy = "keep the rows of one variant and one setting"
        if "seed" in cells:
            seed = _seed(cells["seed"], place)
            if (earlier := seeds.setdefault((env, seed), place)) != place:
                raise FnrlError(
                    f"{place}: seed {seed:.40} on {env:.80} repeats {earlier}; {remedy}"
                )
        for key in (key for key in _CONFIGURATION if key in cells):
            if (first := firsts.setdefault((env, key), cells[key])) != cells[key]:
                raise FnrlError(
                    f"{place}: {key} {cells[key]!r:.40} follows {first!r:.40}; {remedy}"
                )
        scores.setdefault(env, []).append(score)
    return scores


def by_env(scores: Any, side: str, envs: Sequence[str] | None) -> dict[str, np.ndarray]:
    """One side of `compare_scores`, which explains the arguments."""
    if hasattr(scores, "columns"):
        columns = _of_frame(scores, side, envs)
    elif isinstance(scores, Mapping):
        columns = _without_labels(scores.items(), side, envs)
    else:
        table = _numbers(scores, side)
        parts = list(table.T) if table.ndim == 2 else [table]
        names = [f"environment {i}" for i in range(len(parts))] if envs is None else envs
        columns = dict(zip(names, parts, strict=True)) if len(names) == len(parts) else {}
    found = {env: _numbers(x, f"{side} on {env}") for env, x in columns.items()}
    if not found or not all(x.ndim == 1 and x.size for x in found.values()):
        raise FnrlError(
            f"the scores of {side} must be numbers, as [seeds, environments] with a column for "
            "each of any envs, or as a dict of lists by environment"
        )
    for env, x in found.items():
        if not np.isfinite(x).all():
            raise FnrlError(
                f"{side} has {x[~np.isfinite(x)][0]} among its scores on {env}; count a failed "
                "seed as the worst score, or for fewer seeds in one environment pass a dict"
            )
    return found


def _of_frame(frame: Any, side: str, envs: Sequence[str] | None) -> dict[str, Any]:
    """It has a column for each environment, or the columns env and score."""
    frame = frame.dropna(how="all")
    names = [folded(name) for name in frame.columns]
    if not (column := score_column(names)):
        for row in filter(SUMMARY.fullmatch, map(folded, frame.index)):
            raise FnrlError(f"{side} has a row named {row!r}; remove the rows that sum others up")
        for level in (name for name in frame.index.names if folded(name) == "seed"):
            _check_seeds(frame.index.get_level_values(level), side)
        return _without_labels(frame.items(), side, envs)
    frame = frame.set_axis(names, axis=1)
    if frame["env"].isna().any():
        raise FnrlError(f"a row of {side} has no env")
    cells = frame.astype(object).where(frame.notna(), "").to_dict("records")
    places = (f"row {number} of {side}" for number in range(len(frame)))
    found = from_rows(zip(places, cells, _numbers(frame[column], side), strict=True))
    return found if envs is None else _without_labels(found.items(), side, envs)


def _without_labels(
    columns: Iterable[tuple[Any, Any]], side: str, envs: Sequence[str] | None
) -> dict[str, Any]:
    """The columns that `envs` names, or else all but seeds and a saved index."""
    found: dict[str, Any] = {}
    wanted = {folded(env): env for env in envs or ()}
    for name, values in columns:
        key = folded(name)
        if key in map(folded, found):
            raise FnrlError(f"{side} has two columns named {name!r:.80}; keep one")
        if wanted:
            found |= {wanted[key]: values} if key in wanted else {}
        elif SEED.fullmatch(key):
            _check_seeds(values, side)
        elif SUMMARY.fullmatch(key) or _COUNT.fullmatch(key):
            raise FnrlError(
                f"the column {name!r} of {side} is no environment; drop it, or pass envs"
            )
        elif _SAVED_INDEX.fullmatch(key):
            _check_index(name, values, side)
        else:
            found[str(name).strip()] = values
    if not wanted and len(found) > 1 and "score" in map(folded, found):
        raise FnrlError(f"{side} has other columns beside its score; drop them, or pass envs")
    if lacking := [env for env in wanted.values() if env not in found]:
        raise FnrlError(f"{side} has no scores on {lacking[0]!r:.80}, which envs names")
    return found


def _check_seeds(seeds: Iterable[Any], side: str) -> None:
    texts = [_seed(seed, side) for seed in seeds]
    if len(set(texts)) < len(texts):
        raise FnrlError(f"{side} has a seed twice; keep the rows of one variant and one setting")


def _seed(cell: Any, place: str) -> str:
    """`3`, `3.0` and `seed 3` are seeds. `mean` marks a row that is none."""
    if not re.search(r"\d", text := str(cell).strip()):
        raise FnrlError(f"{place}: {text!r:.40} is not a seed; remove the rows that sum others up")
    return re.sub(r"[.,]0+$", "", text)


def _check_index(name: Any, values: Iterable[Any], side: str) -> None:
    """A column without a name may as well hold scores, or the environments' names."""
    if not all(re.fullmatch(r"\d+(\.0)?|nan|None", str(value)) for value in values):
        raise FnrlError(
            f"the column {name!r} of {side} holds no row numbers; give it a row for each seed, and "
            "a header in its first row that names each environment, or pass envs"
        )


def _numbers(values: Any, whose: str) -> np.ndarray:
    try:
        return np.asarray(values, float)
    except (TypeError, ValueError) as error:
        raise FnrlError(
            f"the scores of {whose} must be numbers ({error!s:.100}); give pandas the file's sep "
            "and decimal, or name the columns of scores with envs"
        ) from None
