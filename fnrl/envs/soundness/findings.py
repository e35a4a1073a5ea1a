"""What the check of an environment found, and what it means for the results."""

import warnings
from typing import NamedTuple


class Finding(NamedTuple):
    """Whether something holds, or None if that is unchecked; and a line saying how or why not."""

    ok: bool | None
    reason: str


NOT_TRIED = Finding(None, "not tried")


class Findings(NamedTuple):
    """`repeats` is whether every new instance plays the same episodes, whatever its seed."""

    seed: Finding = NOT_TRIED
    independence: Finding = NOT_TRIED
    spaces: Finding = NOT_TRIED
    ending: Finding = NOT_TRIED
    repeats: bool = False

    def warn(self, name: str) -> None:
        for finding in (self.seed, self.independence, self.spaces, self.ending):
            if finding.ok is False:
                warn_of(name, finding)


def warn_of(name: str, finding: Finding) -> None:
    warnings.warn(f"{name}: {finding.reason}", RuntimeWarning, stacklevel=1)
