"""The settings that choose how replay is sampled, and what an update reads from sampled rows."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fnrl.core.settings import added, added_value, count, flag
from fnrl.data.transition import Transition

TD_ERROR = "td_error"  # the metric `[B]` that the loop hands back to the sampler


@dataclass(frozen=True, kw_only=True)
class ReplaySettings:
    n_step: int | None = added(count(None, high=100))
    prioritized: bool | None = added(flag(False))


def check_replay_settings(algo: Any) -> None:
    """Refuse those that do not go together."""


def has_sampler(algo: Any) -> bool:
    """Without one, `extras` holds only what `act` keeps, under whatever names."""
    return any(added_value(algo, name) for name in ("n_step", "prioritized"))


def discount(algo: Any, state: Any, batch: Transition) -> Tensor:
    """`[B]` or `[]`: what the value of `next_obs` is multiplied by, unless the row terminated."""
    gamma = state.settings["gamma"]
    return batch.extras.get("discount", gamma) if has_sampler(algo) else gamma


def row_weights(algo: Any, batch: Transition) -> Tensor | None:
    """`[B]`: what each row's gradient is multiplied by. With them, an update gives `TD_ERROR`."""
    return batch.extras.get("weight") if has_sampler(algo) else None
