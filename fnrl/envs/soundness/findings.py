"""What the check of an environment found, and what follows from it."""

import warnings
from typing import Literal, NamedTuple

from fnrl.core.errors import FnrlError

OWN_GENERATOR = "call super().reset(seed=seed), and draw only from self.np_random"
OVERRIDE = "To go on all the same, pass allow_flawed_env=True or --allow-flawed-env"


class Finding(NamedTuple):
    """Whether something holds, or None if that is unchecked; and a line saying how or why not.

    Attributes:
        harm: "results" if they would be false, and "resume" if they only cannot be repeated.
    """

    ok: bool | None
    reason: str
    harm: Literal["results", "resume"] | None = None

    def refusal(self, name: str) -> str:
        return f"{name} would give false results: {self.reason}. {OVERRIDE}"

    def heed(self, name: str, allow_flaws: bool) -> None:
        """Refuse a flaw unless it is allowed, and warn of any other harm."""
        if self.harm == "results" and not allow_flaws:
            raise FnrlError(self.refusal(name))
        if self.harm:
            warnings.warn(f"{name}: {self.reason}", RuntimeWarning, stacklevel=1)


def flaw(reason: str) -> Finding:
    return Finding(False, reason, "results")


def cost(reason: str) -> Finding:
    return Finding(False, reason, "resume")


NOT_TRIED = Finding(None, "not tried")


class Findings(NamedTuple):
    """Those of one trial.

    Attributes:
        repeats: whether every new instance draws the same episodes, whatever its seed.
        shares_generator: whether all that its instances share is a generator.
    """

    seed: Finding = NOT_TRIED
    independence: Finding = NOT_TRIED
    spaces: Finding = NOT_TRIED
    ending: Finding = NOT_TRIED
    repeats: bool = False
    shares_generator: bool = False

    def worst_first(self) -> list[Finding]:
        found = self.seed, self.independence, self.spaces, self.ending
        return sorted(found, key=lambda finding: finding.harm != "results")


def ending_of(max_steps: int | None, episodes: int, steps: int) -> Finding:
    """Never a flaw, since a trained policy may end an episode that these actions did not."""
    if max_steps:
        return Finding(True, f"its time limit is {max_steps:,} steps")
    if episodes:
        return Finding(True, "it has no TimeLimit, but an episode ended")
    return Finding(
        None,
        f"it has no TimeLimit, and no episode ended in {steps:,} steps. A member whose episode "
        "never ends has no score; if one may not, wrap it in gymnasium.wrappers.TimeLimit",
    )
