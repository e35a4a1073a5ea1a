"""Saying where a run's variants were not given the same steps or environments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

_NAMED = 4


def unevenness(members: pd.DataFrame) -> list[str]:
    """At most one sentence on each. `members` has the columns variant, env and target."""
    rows = members[["variant", "env", "target"]].drop_duplicates()
    variants, steps, absent = rows["variant"].unique(), [], []
    for env, own in rows.groupby("env", sort=False):
        if own["target"].nunique() > 1:
            groups = own.groupby("target")["variant"]
            each = [f"{target:,} for {_listed(list(names))}" for target, names in groups]
            steps.append(f"on {env}, {_listed(each, '; ')}")
        if lacking := [variant for variant in variants if variant not in set(own["variant"])]:
            absent.append(f"{env} lacks {_listed(lacking)}")
    found = {"Steps": steps, "Environments": absent}
    return [f"{what} differ: {_listed(own, '; ')}." for what, own in found.items() if own]


def _listed(names: Sequence[str], separator: str = ", ") -> str:
    more = len(names) - _NAMED
    return separator.join(names[:_NAMED]) + (f" and {more} more" if more > 0 else "")
