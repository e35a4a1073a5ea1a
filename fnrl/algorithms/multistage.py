"""Multi-stage learning: a DDPG or DQN unit for each stage of an episode."""

from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import torch
from gymnasium import Space, spaces
from torch import Tensor

from fnrl.algorithms.base import OffPolicy, Settings
from fnrl.algorithms.common import add_ons
from fnrl.algorithms.common.add_ons import AddOnSettings
from fnrl.algorithms.common.stages import Stages
from fnrl.algorithms.ddpg import DDPG
from fnrl.algorithms.dqn import DQN
from fnrl.core import random
from fnrl.core.call import Call, Masked
from fnrl.core.errors import FnrlError
from fnrl.core.losses import Loss, Metrics
from fnrl.core.settings import Rule, loss, refuse_unused
from fnrl.core.spaces import observation_size
from fnrl.core.tree import Static, select
from fnrl.data.normalizers import Experience
from fnrl.data.transition import Transition
from fnrl.kernels.losses import mse
from fnrl.kernels.targets import td_target
from fnrl.nets.module import ModuleFactory

UNITS: dict[str, type[DDPG | DQN]] = {"ddpg": DDPG, "dqn": DQN}
KINDS = Rule(
    "a list with 'ddpg' or 'dqn' for each stage",
    lambda value: (
        isinstance(value, list | tuple)
        and len(value) > 0
        and all(str(kind).lower() in UNITS for kind in value)
    ),
    lambda value: tuple(kind.lower() for kind in value),
)


def _from(kind: str, name: str) -> Any:
    """A setting for the units of one kind, with the default and rule that it has there."""
    original = next(entry for entry in fields(UNITS[kind]) if entry.name == name)
    return field(default=original.default, metadata={**original.metadata, "unit": (kind, name)})


class MultiStageState(NamedTuple):
    units: tuple[Any, ...]  # a DDPG or DQN state for each stage
    stages: Stages
    settings: Settings
    experience: Experience


class StageBatch(NamedTuple):
    """Rows `[B]` that began in one stage. If `ready` `[]` is false, its unit skips the update."""

    rows: Transition
    ready: Tensor


@dataclass(frozen=True, kw_only=True)
class MultiStage(AddOnSettings, OffPolicy):
    """A step that finishes a stage bootstraps from the value of the stage that follows.

    An update takes a `StageBatch` for each stage. The units get normalised inputs from here.
    """

    loop: ClassVar[str] = "staged"

    kinds: tuple[str, ...] | None = KINDS.field(None)  # None: the kind that suits the actions
    critic_loss: Loss = loss(mse)  # of (q, target), in every unit

    actor_lr: float | None = _from("ddpg", "actor_lr")
    critic_lr: float | None = _from("ddpg", "critic_lr")
    tau: float = _from("ddpg", "tau")
    policy_delay: int = _from("ddpg", "policy_delay")
    exploration: str = _from("ddpg", "exploration")
    exploration_noise: float = _from("ddpg", "exploration_noise")
    ou_theta: float = _from("ddpg", "ou_theta")
    ou_dt: float = _from("ddpg", "ou_dt")
    actor_loss: Loss = _from("ddpg", "actor_loss")
    actor_network: ModuleFactory | None = _from("ddpg", "actor_network")

    dqn_tau: float = _from("dqn", "tau")
    target_interval: int = _from("dqn", "target_interval")
    double: bool = _from("dqn", "double")
    epsilon_start: float = _from("dqn", "epsilon_start")
    epsilon_end: float = _from("dqn", "epsilon_end")
    epsilon_fraction: float = _from("dqn", "epsilon_fraction")

    def check_settings(self) -> None:
        if self.batch_size > self.buffer_size:
            raise FnrlError(
                f"a unit waits for batch_size {self.batch_size} rows, but buffer_size is "
                f"{self.buffer_size}; raise buffer_size"
            )
        if self.kinds is not None:
            self._refuse_absent_kinds(self.kinds)
        add_ons.check_settings(self)
        _ = self._by_kind  # the units check their own settings

    def _units(self, state: MultiStageState) -> list[tuple[Any, Any]]:
        """For each stage: its algorithm, and that algorithm's state."""
        algos = (self._by_kind[kind] for kind in state.stages.kinds)
        return list(zip(algos, state.units, strict=True))

    def init(self, key: Tensor, observation_space: Space, action_space: Space) -> MultiStageState:
        stages = Stages.of(observation_space, action_space, self.kinds)
        self._refuse_absent_kinds(stages.kinds)
        features = observation_size(observation_space)
        seen = spaces.Box(-torch.inf, torch.inf, (features - len(stages.kinds),))
        units = tuple(
            self._by_kind[kind].init(random.fold_in(key, i), seen, stages.part(i, action_space))
            for i, kind in enumerate(stages.kinds)
        )
        experience = self.new_experience(features)
        state = MultiStageState(units, stages, self.setting_tensors(), experience)
        return add_ons.started(self, state, key)

    def new_carry(self, state: MultiStageState) -> tuple[Any, ...]:
        return tuple(algo.new_carry(unit) for algo, unit in self._units(state))

    def act_noise(self, state: MultiStageState, key: Tensor) -> tuple[Any, ...]:
        return tuple(
            algo.act_noise(unit, random.fold_in(key, stage))
            for stage, (algo, unit) in enumerate(self._units(state))
        )

    def act(
        self, state: MultiStageState, carry: Any, obs: Tensor, noise: Any
    ) -> tuple[Any, Any, Metrics]:
        seen, actions, carries = self._seen(state, obs), [], []
        for stage, (algo, unit) in enumerate(self._units(state)):
            action, moved, _ = algo.act(unit, carry[stage], seen, noise[stage])
            actions.append(action)
            carries.append(select(state.stages.is_in(stage, obs), moved, carry[stage]))
        return state.stages.join(obs, actions), tuple(carries), {}

    def greedy(self, state: MultiStageState, obs: Tensor) -> Any:
        seen = self._seen(state, obs)
        return state.stages.join(
            obs, [algo.greedy(unit, seen) for algo, unit in self._units(state)]
        )

    def observe(
        self, state: MultiStageState, rollout: Transition
    ) -> tuple[MultiStageState, Metrics]:
        """Every unit counts every step, so all follow the run's schedules."""
        units = tuple(algo.observe(unit, rollout)[0] for algo, unit in self._units(state))
        return super().observe(state._replace(units=units), rollout)

    def run_update(
        self, call: Call, state: MultiStageState, batch: tuple[StageBatch, ...], noise: Any
    ) -> tuple[MultiStageState, Metrics]:
        """The last stage goes first, so that each sees the targets that later ones just moved."""
        metrics: Metrics = {}
        for stage, (algo, unit) in reversed(list(enumerate(self._units(state)))):
            rows = call(self._hand_over, state, Static(stage), batch[stage].rows)
            unit, own = algo.run_update(Masked(call, batch[stage].ready), unit, rows, ())
            state = state._replace(units=(*state.units[:stage], unit, *state.units[stage + 1 :]))
            metrics |= {f"stage{stage}_{name}": value for name, value in own.items()}
        return state, metrics

    def _hand_over(
        self, state: MultiStageState, stage: Static[int], rows: Transition
    ) -> Transition:
        """A stage's rows as its unit learns from them: as if the stage were the whole episode.

        A step into stage `j` terminates, with the reward `r + gamma U_j(s')`. `U_j` is the value
        that unit `j`'s targets give, and 0 if the episode terminated or `j` is an earlier stage.
        """
        stages, scaled = state.stages, state.experience.normalize(rows)
        next_obs, later_value = stages.without_stage(scaled.next_obs), torch.zeros_like(rows.reward)
        for later, (algo, unit) in enumerate(self._units(state)):
            if later > stage.value:
                entered = stages.is_in(later, rows.next_obs)
                later_value = torch.where(entered, algo._target_value(unit, next_obs), later_value)
        return scaled._replace(
            obs=stages.without_stage(scaled.obs),
            action=stages.part(stage.value, rows.action),
            reward=td_target(scaled.reward, later_value, rows.terminated, state.settings["gamma"]),
            next_obs=next_obs,
            terminated=rows.terminated | ~stages.is_in(stage.value, rows.next_obs),
        )

    def _seen(self, state: MultiStageState, obs: Tensor) -> Tensor:
        return state.stages.without_stage(state.experience.normalize_obs(obs))

    def _own_names(self, kind: str) -> dict[str, str]:
        """The settings of one kind alone: from their names here to their names in the unit."""
        marks = {entry.name: entry.metadata.get("unit", ("", "")) for entry in fields(self)}
        return {name: there for name, (owner, there) in marks.items() if owner == kind}

    def _refuse_absent_kinds(self, kinds: tuple[str, ...]) -> None:
        for kind in UNITS.keys() - set(kinds):
            refuse_unused(self, f"when no stage is {kind.upper()}", *self._own_names(kind))

    @cached_property
    def _by_kind(self) -> dict[str, DDPG | DQN]:
        shared = {entry.name for entry in fields(OffPolicy)} | {"critic_loss"}
        shared -= {"actor_network", "normalize_obs", "normalize_reward"}
        return {
            kind: cls(
                **{name: getattr(self, name) for name in shared},
                **{there: getattr(self, name) for name, there in self._own_names(kind).items()},
            )
            for kind, cls in UNITS.items()
        }
