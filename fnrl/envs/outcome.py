"""What a batch of environments reports for one step."""

from typing import Generic, NamedTuple, TypeVar

Array = TypeVar("Array")


class Outcome(NamedTuple, Generic[Array]):
    """Tensors or NumPy arrays with the same leading axes, one entry for each environment.

    Attributes:
        next_obs: `[..., features]`, the true next observation, never that of a reset.
        reward: `[...]`.
        terminated: `[...]` bool; the return ends here.
        truncated: `[...]` bool; a time limit ends the episode here.
    """

    next_obs: Array
    reward: Array
    terminated: Array
    truncated: Array
