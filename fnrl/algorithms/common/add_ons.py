"""The add-ons that every built-in algorithm has, and the two places where it calls them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fnrl.algorithms.common import critic_ensemble, extra_loss, optimizer_settings
from fnrl.algorithms.common.optimizer_settings import OptimizerSettings
from fnrl.core.errors import FnrlError
from fnrl.core.settings import added, added_value, count, function_of, warn_unused
from fnrl.nets.module import moded_layer


@dataclass(frozen=True, kw_only=True)
class AddOnSettings(OptimizerSettings):
    # It gives a member's new state. `fnrl.training.interventions` runs it.
    intervention: Callable[..., Any] | None = added(function_of("state", "key"))
    intervene_every: int | None = added(count(None, high=10**12))  # steps


def check_settings(algo: Any, *networks: str) -> None:
    """`networks` are the settings that together leave the algorithm with no MLP of its own."""
    optimizer_settings.check_settings(algo)
    extra_loss.check_settings(algo)
    if added_value(algo, "intervention") is None:
        warn_unused(algo, "without an intervention", "intervene_every")
    elif added_value(algo, "intervene_every") is None:
        raise FnrlError("an intervention needs intervene_every, the steps between its calls")
    if all(getattr(algo, name) for name in networks or ("actor_network", "critic_network")):
        warn_unused(algo, "when every network is your own", "hidden", "activation")


def started(algo: Any, state: Any, key: Tensor) -> Any:
    """The last step of `init`. If no add-on needs more than plain Adam, nothing changes."""
    has_keys = extra_loss.is_on(algo) or critic_ensemble.needs_keys(algo) or moded_layer(state)
    if not has_keys and not optimizer_settings.is_set(algo):
        return state
    return optimizer_settings.equipped(algo, state, key, may_owe=extra_loss.is_on(algo))
