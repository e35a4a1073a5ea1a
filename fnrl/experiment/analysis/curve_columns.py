"""Which column of a table of curves has the steps, which the scores, and so on."""

import re
from collections.abc import Mapping, Sequence

from fnrl.core.errors import FnrlError, unknown
from fnrl.experiment.analysis.score_tables import SEED, folded
from fnrl.experiment.text import listed

# Frames, episodes and epochs are no steps, and a training return is no score.
_RETURN = r"((eval|evaluation|test|avg|average|mean|ep|episode|episodic)_)*(return|reward)s?"
RETURN_NAME = re.compile(rf"(counted_)?score|{_RETURN}(_(mean|avg|average))?")
# For each role, the names that it may have. Those of an earlier pattern go first.
_PATTERNS = {
    "step": [r"((total|global|num|env|environment)_?)*(time_?)?steps?(_total)?"],
    "score": ["counted_score", rf"{RETURN_NAME.pattern}|value"],
    "seed": ["seed", SEED.pattern],
    "env": [r"env(ironment)?(_?(name|id))?", r"(task|game)(_?name)?"],
    "variant": ["configuration", r"(variant|algo|algorithm|method|agent|exp|experiment)(_?name)?"],
}
ROLES = tuple(_PATTERNS)


def plain(name: str) -> str:
    """`Eval/Return` and `eval return` are `eval_return`."""
    return re.sub(r"[\s_/.-]+", "_", folded(name)).strip("_")


def checked_columns(columns: Mapping[str, str]) -> dict[str, str]:
    """By role, the folded names."""
    for role in (role for role in columns if folded(role) not in ROLES):
        raise unknown("role of a column", str(role), ROLES)
    return {folded(role): folded(name) for role, name in columns.items()}


def candidates(role: str, names: Sequence[str], given: Mapping[str, str]) -> list[str]:
    """Those of a header's folded `names` that may have the role."""
    if given.get(role) in names:
        return [name for name in names if name == given[role]]
    free = [name for name in names if name not in given.values()]
    matches = ([name for name in free if re.fullmatch(x, plain(name))] for x in _PATTERNS[role])
    return next(filter(None, matches), [])


def roles_in(source: str, names: Sequence[str], given: Mapping[str, str]) -> dict[str, str]:
    """The column of each role that has one. Steps and scores must."""
    found, columns = {}, listed([repr(name) for name in names if name], 12)
    for role in ROLES:
        options = candidates(role, names, given)
        remedy = f"name it by --column {role}=NAME, or columns={{'{role}': NAME}}"
        if len(options) > 1:
            either = listed([*map(repr, options)], 6, " or ")
            raise FnrlError(f"the {role} of {source} may be {either}; {remedy}")
        if not options and role in ("step", "score"):
            raise FnrlError(
                f"{source} has no column of {role}s among {columns}; {remedy}. A table of curves "
                "has a row for each seed at each step"
            )
        if options:
            found[role] = options[0]
    return found
