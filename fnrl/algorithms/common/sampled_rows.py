"""The settings that choose how replay is sampled, and what an update reads from sampled rows."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fnrl.core.settings import Rule, added, added_value, count, flag, swept, warn_unused
from fnrl.data.samplers.base import DISCOUNT, WEIGHT, Sampler
from fnrl.data.samplers.priorities import EXPONENTS
from fnrl.data.transition import Transition

TD_ERROR = "td_error"  # the metric `[B]` that the loop hands back to the sampler
_SAMPLER = Rule("an instance of fnrl.parts.Sampler", lambda value: isinstance(value, Sampler))


@dataclass(frozen=True, kw_only=True)
class ReplaySettings:
    """An `OffPolicy` algorithm that derives from this must use `discount` and `row_weights`."""

    n_step: int | None = added(count(None, high=100))  # rewards summed before bootstrapping
    prioritized: bool | None = added(flag(False))  # draw rows by their errors
    priority_alpha: float | None = added(swept(None, high=1.0))  # None: 0.6
    priority_beta: float | None = added(swept(None, high=1.0))  # it rises to 1. None: from 0.4
    hindsight: int | None = added(count(None, low=0, high=1000))  # new goals for each real one
    sampler: Sampler | None = added(_SAMPLER.field(None))  # the user's own


def check_replay_settings(algo: Any) -> None:
    """Warn of those that would have no effect."""
    if not added_value(algo, "prioritized"):
        warn_unused(algo, "unless prioritized is True", *EXPONENTS)


def has_sampler(algo: Any) -> bool:
    """Without one, `extras` holds only what `act` keeps, under whatever names."""
    chosen = added_value(algo, "prioritized") or added_value(algo, "hindsight")
    steps, own = added_value(algo, "n_step") or 1, added_value(algo, "sampler")
    return bool(chosen) or steps > 1 or own is not None


def discount(algo: Any, state: Any, batch: Transition) -> Tensor:
    """`[B]` or `[]`: what the value of `next_obs` is multiplied by, unless the row terminated."""
    gamma = state.settings["gamma"]
    return batch.extras.get(DISCOUNT, gamma) if has_sampler(algo) else gamma


def row_weights(algo: Any, batch: Transition) -> Tensor | None:
    """`[B]`: what each row's gradient is multiplied by. With them, an update gives `td_error`."""
    return batch.extras.get(WEIGHT) if has_sampler(algo) else None
