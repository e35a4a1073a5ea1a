"""The error that users see, and the wording shared by its messages."""

import shlex
import sys
from collections.abc import Iterable
from difflib import get_close_matches


class FnrlError(ValueError):
    """Bad input, or a run that cannot go on. The message names the cause and the remedy."""


def unknown(kind: str, name: str, valid: Iterable[str]) -> FnrlError:
    """A one-line error for a name that does not exist, with the nearest one that does."""
    by_lower_case = {option.lower(): option for option in valid}
    nearest = get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0)
    hint = f"; did you mean {by_lower_case[nearest[0]]!r}?" if nearest else "; there are none"
    return FnrlError(f"unknown {kind} {name!r}{hint}")


def missing_extra(feature: str, extra: str) -> FnrlError:
    """An error naming the command that installs an optional dependency."""
    # Only this interpreter's pip knows the installed fnrl, and so adds to it without replacing it.
    command = shlex.join([sys.executable, "-m", "pip", "install", f"fnrl[{extra}]"])
    return FnrlError(f"{feature} needs the {extra!r} extra; run: {command}")
