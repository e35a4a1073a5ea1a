"""The protocol of environments that step outside the compiled code, for a whole shard at once.

A tensor environment needs none: its step is part of the phase that acts.
"""

from collections.abc import Mapping
from typing import Any, Protocol

from torch import Tensor

from fnrl.envs.outcome import Outcome


class EnvBatch(Protocol):
    """`[members, num_envs]` environments. An episode that ends restarts in the same step.

    `observe` and `step` always give the same tensors, on the training device, and each step
    overwrites them. So a recording can read them.
    """

    def observe(self) -> Tensor:
        """`[M, E, features]`: the encoded observation to act on next."""

    def step(self, action: Any, active: Tensor | None) -> Outcome[Tensor]:
        """Apply `[M, E, ...]` actions, or a dict of them, as algorithms give them.

        Members that are false in `active` `[M]`, on the CPU, stand still and report zeros.
        """

    def snapshot(self) -> dict[str, Tensor]:
        """All that `restore` needs."""

    def restore(self, snapshot: Mapping[str, Tensor]) -> Tensor:
        """Return to a snapshot. Gives `[M, E]`: which could not, and started a new episode."""

    def close(self) -> None: ...
