"""The protocol that every algorithm follows, and the settings that they share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from gymnasium import Space
from torch import Tensor

from fnrl.core.call import Call, direct
from fnrl.core.errors import FnrlError
from fnrl.core.losses import Metrics
from fnrl.core.settings import (
    Configurable,
    choice,
    count,
    flag,
    function,
    positive,
    swept,
    widths,
)
from fnrl.core.spaces import Actions, describe_actions
from fnrl.core.tree import tree_map
from fnrl.data.normalizers import Experience
from fnrl.data.transition import Transition
from fnrl.nets.mlp import ACTIVATIONS, MLP
from fnrl.nets.module import FromModule, ModuleFactory
from fnrl.nets.net import Architecture
from fnrl.optim import schedules

Settings = dict[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class Algorithm(Configurable, ABC):
    """Pure functions of one member's state, and the settings that shape them.

    A state is a named tuple of finite tensors, with at least the fields `settings` (from
    `setting_tensors`) and `experience` (from `new_experience`). Phases read swept settings only
    from the state, because one algorithm object serves members whose values differ.
    """

    loop: ClassVar[str]  # which loop in `fnrl.training` drives it
    multi_task: ClassVar[bool] = False  # if so, spaces and rollouts come as dicts by task

    lr: float = swept(3e-4)
    lr_schedule: str | schedules.Schedule = choice(*schedules.SCHEDULES, or_function=True)
    schedule_steps: float | None = positive(None)  # None: the `steps` of the first `train` call
    gamma: float = swept(0.99, high=1.0)
    max_grad_norm: float | None = swept(None)  # for each network by itself
    hidden: tuple[int, ...] = widths((64, 64))
    activation: str = choice("tanh", *ACTIVATIONS)
    actor_network: ModuleFactory | None = function()  # in place of the MLP
    critic_network: ModuleFactory | None = function()
    num_envs: int = count(1, high=65_536)
    normalize_obs: bool = flag(False)
    normalize_reward: bool = flag(False)

    @abstractmethod
    def init(self, key: Tensor, observation_space: Space, action_space: Space) -> Any:
        """One member's first state. Spaces that the algorithm cannot learn on are refused."""

    @abstractmethod
    def act_noise(self, state: Any, key: Tensor) -> Any:
        """The randomness that one call of `act` takes."""

    @abstractmethod
    def act(self, state: Any, carry: Any, obs: Tensor, noise: Any) -> tuple[Any, Any, Metrics]:
        """For `obs` `[E, features]`: the exploring action, the next carry, and extras to store."""

    @abstractmethod
    def greedy(self, state: Any, obs: Tensor) -> Any:
        """The action without exploration, for `obs` `[..., features]`."""

    @abstractmethod
    def run_update(self, call: Call, state: Any, batch: Any, noise: Any) -> tuple[Any, Metrics]:
        """Order the phases of one update, changing `state` only by `call.step` and `call.scan`.

        A metric may have any shape. NaN in one marks a step that was skipped.
        """

    def update_noise(self, state: Any, key: Tensor) -> Any:
        """The randomness that one update takes."""
        return ()

    def update(self, state: Any, batch: Any, noise: Any) -> tuple[Any, Metrics]:
        """One update of one member. It is pure."""
        return self.run_update(direct, state, batch, noise)

    def new_carry(self, state: Any) -> Any:
        """What `act` carries between steps, as it is when an episode starts; leaves `[E, ...]`."""
        return ()

    def first_memory(self, state: Any) -> Any:
        """What a greedy policy remembers as an episode starts: tensors with no batch axis."""
        return ()

    def greedy_with_memory(self, state: Any, memory: Any, obs: Tensor, /) -> tuple[Any, Any]:
        """`greedy`, and the next memory. Both lead with the batch axes of `obs`."""
        return self.greedy(state, obs), memory

    def noise_index(self, step: Tensor) -> Tensor:
        """Steps with one index get the same `act_noise`. By default each has its own."""
        return step

    def observe(self, state: Any, rollout: Transition) -> tuple[Any, Metrics]:
        """The phase that sees every `[T, E]` rollout once, to move schedules and normalisers."""
        experience = state.experience.including(rollout, state.settings["gamma"])
        return state._replace(experience=experience), {}

    def for_task(self, task: str | None) -> "Algorithm":
        """What acts in the named task. Only a multi-task algorithm has more than itself."""
        return self

    def setting_tensors(self) -> Settings:
        return {name: torch.tensor(value) for name, value in self.swept_settings().items()}

    def new_experience(self, features: int) -> Experience:
        return Experience.start(features, self.num_envs, self.normalize_obs, self.normalize_reward)

    def remaining(self, state: Any) -> Tensor:
        """The share of `schedule_steps` still to come, or 1 if there is no such horizon."""
        if "schedule_steps" not in state.settings:
            return torch.ones_like(state.settings["lr"])
        return schedules.remaining(state.experience.steps, state.settings["schedule_steps"])

    def rate(self, state: Any, name: str = "lr") -> Tensor:
        """The scheduled value of a learning rate. One that is not set takes that of `lr`."""
        initial = state.settings.get(name, state.settings["lr"])
        return initial * schedules.factor(self.lr_schedule, self.remaining(state))

    def body(
        self,
        network: ModuleFactory | None,
        inputs: int,
        outputs: int,
        output_gain: float | None = None,
    ) -> Architecture:
        """The user's `network` if there is one, and otherwise the MLP of the settings."""
        if network is not None:
            return FromModule(network, inputs, outputs)
        return MLP((inputs, *self.hidden, outputs), self.activation, output_gain)


@dataclass(frozen=True, kw_only=True)
class OnPolicy(Algorithm):
    """Each update learns from one fresh rollout, with leading axes `[rollout_steps, num_envs]`."""

    loop: ClassVar[str] = "on_policy"

    num_envs: int = count(4, high=65_536)
    rollout_steps: int = count(128, high=2**20)


@dataclass(frozen=True, kw_only=True)
class OffPolicy(Algorithm):
    """Each update learns from `[batch_size]` rows of replay."""

    loop: ClassVar[str] = "replay"

    lr: float = swept(1e-3)
    activation: str = choice("relu", *ACTIVATIONS)
    batch_size: int = count(256, high=2**20)
    buffer_size: int = count(1_000_000)
    learning_starts: int = count(100, low=0)  # steps of uniform actions before the first update
    train_freq: int = count(1, high=2**20)  # steps of each environment between rounds of updates
    gradient_steps: int = count(1, low=-1)  # updates in a round; -1: one for each step collected

    def warming_up(self, state: Any) -> Tensor:
        return state.experience.steps < self.learning_starts


def memory_for(algo: Algorithm, state: Any, *batch: int) -> Any:
    """The first memory, for observations `[*batch, features]`."""
    return tree_map(lambda x: x.expand((*batch, *x.shape)).clone(), algo.first_memory(state))


def continuous_actions(algo: Algorithm, space: Space) -> Actions:
    """Describes `space`, or refuses it if it is discrete."""
    actions = describe_actions(space)
    if actions.discrete:
        raise FnrlError(
            f"{type(algo).__name__} needs continuous (Box) actions, but the environment has "
            f"{space}; use PPO, TRPO or DQN"
        )
    return actions
