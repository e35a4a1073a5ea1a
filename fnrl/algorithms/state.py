"""What every algorithm's state has. Each algorithm declares its own named tuple."""

from typing import Any, Protocol, Self, TypeVar

from torch import Tensor

from fnrl.optim.learner import Learner

Settings = dict[str, Tensor]
Absent = tuple[()]  # an optional field that is off. `torch.func` takes it, and does not take None.


class State(Protocol):
    """A named tuple of finite tensors. `encoder`, `extra` and `memory` are optional fields."""

    @property
    def settings(self) -> Settings:
        """The swept settings, from `Algorithm.setting_tensors`."""

    @property
    def experience(self) -> Any:
        """The steps and the normalisers, from `Algorithm.new_experience`."""

    def _replace(self, *_: Any, **fields: Any) -> Self: ...


class WithActor(State, Protocol):
    @property
    def actor(self) -> Learner: ...


class WithCritic(State, Protocol):
    @property
    def critic(self) -> Learner: ...


S = TypeVar("S", bound=State)
