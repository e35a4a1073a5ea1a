"""Which of a table's environments is which of ours, and whether their versions agree."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fnrl.core.errors import FnrlError, unknown
from fnrl.experiment.analysis.score_tables import folded
from fnrl.experiment.text import listed

_PARTS = re.compile(r"(?:[^:]*:)?(?:(?:dm_control|dmc|ale)/)?(.*?)(?:[-_ ](v\d+))?", re.DOTALL)
_REMEDY = "--same-env THEIRS=OURS, or same_env={THEIRS: OURS}"


class Task(NamedTuple):
    """One of our environments: the id that it was made from, if any, and its `env_kwargs`' keys."""

    id: str = ""
    kwargs: Sequence[str] = ()


def stem_and_version(name: str) -> tuple[str, str]:
    """`envpool:WalkerRun-v1` gives `walkerrun` and `v1`, and `walker-run` that stem with none."""
    parts = _PARTS.fullmatch(folded(name))
    assert parts
    return re.sub(r"[\W_]", "", parts[1]), parts[2] or ""


def version_of(name: str) -> str:
    return stem_and_version(name)[1]


def matched(
    ours: Mapping[str, Task], theirs: Sequence[str], same: Mapping[str, str], source: str
) -> dict[str, str]:
    """By their name, ours. The `same` go first, then equal names, then equal stems."""
    found, spelt = {}, {folded(name): name for name in ours}
    same = {folded(name): x for name, x in same.items()}
    for name in (name for name in theirs if folded(name) in same):
        if folded(same[folded(name)]) not in spelt:
            raise unknown("environment", str(same[folded(name)]), ours)
        found[name] = spelt[folded(same[folded(name)])]
    pairs = list(found.items())
    for key in folded, stem_and_version, lambda name: stem_and_version(name)[0]:
        pairs += [
            (other, name)
            for other in theirs
            for name, task in ours.items()
            if other not in found and name not in found.values()
            if key(other) in map(key, filter(None, (name, task.id)))
        ]
        found = dict(pairs)
        if not len(pairs) == len(found) == len(set(found.values())):
            options = listed([f"{other}={name}" for other, name in pairs], 8)
            raise FnrlError(f"{source} fits in several ways ({options}); choose by {_REMEDY}")
    return found


def none_in_common(ours: Mapping[str, Task], theirs: Sequence[str], source: str) -> FnrlError:
    return FnrlError(
        f"{source} has {listed(theirs, 12):.400}, and none of {listed([*ours], 12):.400}; if two "
        f"are the same task, say so by {_REMEDY}"
    )
