"""What a state has learned, told from its tensors' paths so that a stored one needs no code."""

from collections.abc import Mapping
from itertools import takewhile
from typing import Any, NamedTuple

from torch import Tensor


class TensorName(NamedTuple):
    """A network and one of its weights, or a tensor that is a part by itself."""

    part: str
    weight: str = ""

    def __str__(self) -> str:
        """As in `member.params`."""
        return f"{self.part}.{self.weight}" if self.weight else self.part


def learned(stacked: Mapping[str, Tensor]) -> dict[TensorName, Tensor]:
    """Of tensors `[members, ...]` by path: all but optimisers, settings, counts and episodes."""
    found = {}
    for path, x in stacked.items():
        part, _, weight = path.partition(".weights.")
        words = part.split(".")
        owners = set(takewhile(lambda word: word != "params", words))  # a task's name may follow
        is_count = x.ndim == 1 and not x.is_floating_point() and words[-1] != "rows"
        is_episode = "experience" in words and words[-1] == "discounted"
        if owners & {"adam", "settings"} and not {"experience", "moments"} <= owners:
            continue
        if weight or not (is_count or is_episode):
            found[TensorName(".".join(word for word in words if word != "params"), weight)] = x
    return found


def held_by(settings: Mapping[str, Any]) -> set[TensorName]:
    """The tensors that these settings dictate, though others let them be learned."""
    held = {
        "temperature": settings.get("alpha_lr") == 0,
        "exploration.log_std": settings.get("sde_schedule") is not None,
    }
    return {TensorName(part) for part, is_held in held.items() if is_held}
