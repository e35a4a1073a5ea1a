"""The settings that choose how replay is sampled, and what an update reads from sampled rows."""

from dataclasses import dataclass

from torch import Tensor

from fnrl.algorithms.state import State
from fnrl.core.settings import Rule, count, flag, swept
from fnrl.data.samplers.base import DISCOUNT, WEIGHT, Sampler
from fnrl.data.transition import Transition
from fnrl.kernels.targets import bootstrap

TD_ERROR = "td_error"  # the metric `[B]` that the loop hands back to the sampler
_SAMPLER = Rule("an instance of fnrl.parts.Sampler", lambda value: isinstance(value, Sampler))


@dataclass(frozen=True, kw_only=True)
class ReplaySettings:
    """An `OffPolicy` algorithm that derives from this must use `discount` and `row_weights`."""

    n_step: int = count(1, high=100)
    """The rewards that a target sums before it bootstraps."""
    prioritized: bool = flag(False)
    """Draw rows of replay in proportion to their errors."""
    priority_alpha: float = swept(0.6, high=1.0)
    """With `prioritized`, the exponent from an error to its priority."""
    priority_beta: float = swept(0.4, high=1.0)
    """With `prioritized`, the first exponent of the rows' weights. It rises to 1."""
    hindsight: int = count(0, low=0, high=1000)
    """The rows that take an achieved goal, for each row that keeps its real one."""
    sampler: Sampler | None = _SAMPLER.field(None)
    """Your own `parts.Sampler`, which changes or replaces each batch."""


def has_sampler(algo: object) -> bool:
    """Without one, `extras` holds only what `act` keeps, under whatever names."""
    return isinstance(algo, ReplaySettings) and bool(
        algo.prioritized or algo.hindsight or algo.n_step > 1 or algo.sampler is not None
    )


def has_hindsight(algo: object) -> bool:
    return isinstance(algo, ReplaySettings) and algo.hindsight > 0


def discount(algo: object, state: State, batch: Transition) -> Tensor:
    """`[B]` or `[]`: what the value of `next_obs` is multiplied by, unless the row terminated."""
    gamma = state.settings["gamma"]
    return batch.extras.get(DISCOUNT, gamma) if has_sampler(algo) else gamma


def backup(algo: object, state: State, batch: Transition, next_value: Tensor) -> Tensor:
    """`[B]`: `r + gamma^n next_value` for a row of n steps, or `r` if it terminated."""
    return bootstrap(batch.reward, next_value, batch.terminated, discount(algo, state, batch))


def row_weights(algo: object, batch: Transition) -> Tensor | None:
    """`[B]`: what each row's gradient is multiplied by. With them, an update gives `td_error`."""
    return batch.extras.get(WEIGHT) if has_sampler(algo) else None
