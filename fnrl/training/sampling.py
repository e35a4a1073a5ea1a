"""Runs an algorithm's samplers for the replay loops."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fnrl.algorithms.base import OffPolicy
from fnrl.algorithms.common.sampled_rows import TD_ERROR, ReplaySettings
from fnrl.core import random
from fnrl.core.call import Call, Scattering
from fnrl.core.errors import FnrlError
from fnrl.core.losses import Metrics
from fnrl.core.tree import Static, leaves, tree_map
from fnrl.data.normalizers import reward_limit
from fnrl.data.replay import Put, Ring
from fnrl.data.samplers.base import DISCOUNT, NUMBER, WEIGHT, Replay, Sampler, overrides
from fnrl.data.samplers.hindsight import (
    Endings,
    Episodes,
    Hindsight,
    Pairs,
    Relabelled,
    Verdict,
    real_pairs,
    real_reward,
)
from fnrl.data.samplers.n_step import NStep
from fnrl.data.samplers.priorities import Prioritized
from fnrl.data.transition import Transition
from fnrl.envs.goals import PythonGoals, goals_of
from fnrl.envs.source import EnvSource
from fnrl.training.loop_state import LoopState, next_key

Samplers = dict[str, Sampler]


def samplers_of(algo: OffPolicy, env: EnvSource) -> Samplers:
    """By the setting that asks for each, in the order in which they work on a batch."""
    samplers: Samplers = {}
    if not isinstance(algo, ReplaySettings):
        return samplers
    if algo.prioritized:
        samplers["prioritized"] = Prioritized(algo.buffer_size)
    if algo.sampler is not None:
        samplers["sampler"] = algo.sampler
    if (steps := algo.n_step) > 1:
        samplers["n_step"] = NStep(steps)
    if ratio := algo.hindsight:
        longest = min(algo.buffer_size, env.max_steps or algo.buffer_size)
        samplers["hindsight"] = Hindsight(ratio, goals_of(env), algo.num_envs, steps, longest)
    return samplers


@dataclass(frozen=True)
class Sampling:
    """Its public methods order phases. Each sampler's state is in `loop.samplers`, by name."""

    algo: OffPolicy
    samplers: tuple[tuple[str, Sampler], ...]

    @classmethod
    def of(cls, algo: OffPolicy, env: EnvSource) -> "Sampling | None":
        samplers = samplers_of(algo, env)
        return cls(algo, (*samplers.items(),)) if samplers else None

    def check(self, row: Transition, iteration_steps: int) -> None:
        name = self.samplers[0][0]
        if self.algo.buffer_size < iteration_steps:
            raise FnrlError(
                f"{name} needs room for the {iteration_steps:,} rows of one iteration, but "
                f"buffer_size is {self.algo.buffer_size:,}; raise it"
            )
        if taken := sorted(row.extras.keys() & {NUMBER, DISCOUNT, WEIGHT}):
            raise FnrlError(f"{name} needs the name {taken[0]!r} in extras; rename what act keeps")

    def first_states(self, capacity: int) -> dict[str, Any]:
        """Those of one member."""
        states = {name: sampler.init(capacity) for name, sampler in self.samplers}
        if not all(isinstance(leaf, Tensor) for leaf in leaves(states)):
            raise FnrlError(
                "a sampler's init must return a tree of tensors; wrap the rest in Static"
            )
        return states

    def add(self, call: Call, loop: LoopState, rows: int) -> LoopState:
        """Tell the samplers of the newest `rows`."""
        for name, _ in self._overriding("add"):
            loop = self._step(call, loop, self._add, name, Static(rows))
        if (hindsight := self._hindsight) and not hindsight.goals.knows_endings:
            loop = self._note_endings(call, loop, Static(rows))
        return loop

    def draw(self, call: Call, loop: LoopState, where: Tensor) -> tuple[LoopState, Transition, Any]:
        """Also gives a batch and an update's noise."""
        stream, (batch, noise) = call.step(
            self._sample, loop.sampling, loop.samplers, *_seen(loop), where=where
        )
        if goals := self._python_goals:  # so this iteration is not recorded
            verdict = goals.judge(*batch.pairs)
            batch = call(self._reward, loop.samplers["hindsight"], _seen(loop), batch, verdict)
        return loop._replace(sampling=stream), batch, noise

    def feedback(
        self, call: Call, loop: LoopState, batch: Transition, metrics: Metrics, where: Tensor
    ) -> tuple[LoopState, Metrics]:
        """Hand the rows' errors to the samplers. Gives the update's other metrics."""
        if WEIGHT not in batch.extras:
            return loop, metrics
        number, error = batch.extras[NUMBER], metrics.get(TD_ERROR)
        for name, sampler in self._overriding("feedback"):
            if error is None or error.shape != number.shape:
                raise FnrlError(
                    f"{name} needs |q - target| for each row, but {type(self.algo).__name__}'s "
                    f"update gives no metric {TD_ERROR!r} of shape [batch_size]; return it"
                )
            mask = None if sampler._ignores_nan else where
            loop = self._step(call, loop, self._feedback, name, number, error, where, mask=mask)
        return loop, {name: value for name, value in metrics.items() if name != TD_ERROR}

    def close(self) -> None:
        if goals := self._python_goals:
            goals.close()

    @property
    def _hindsight(self) -> Any:
        return dict(self.samplers).get("hindsight")

    @property
    def _python_goals(self) -> PythonGoals | None:
        goals = self._hindsight and self._hindsight.goals
        return goals if isinstance(goals, PythonGoals) else None

    def _overriding(self, method: str) -> list[tuple[str, Sampler]]:
        return [(name, sampler) for name, sampler in self.samplers if overrides(sampler, method)]

    def _step(
        self,
        call: Call,
        loop: LoopState,
        phase: Any,
        name: str,
        *args: Any,
        mask: Tensor | None = None,
    ) -> LoopState:
        state = loop.samplers[name]
        state, _ = call.step(Scattering(phase), state, Static(name), _seen(loop), *args, where=mask)
        return loop._replace(samplers=loop.samplers | {name: state})

    def _replay(self, state: Any, ring: Ring, frames: Any, put: Put = Tensor.index_put) -> Replay:
        remaining, limit = self.algo.remaining(state), reward_limit(state.experience)
        return Replay(self.algo.num_envs, state.settings, remaining, ring, frames, put, limit)

    def _add(
        self, put: Put, state: Any, name: Static[str], seen: Any, rows: Static[int]
    ) -> tuple[Any, tuple[()]]:
        replay = self._replay(*seen, put=put)  # type: ignore[misc]
        return dict(self.samplers)[name.value].add(state, replay, _newest(replay, rows.value)), ()

    def _feedback(
        self,
        put: Put,
        state: Any,
        name: Static[str],
        seen: Any,
        number: Tensor,
        error: Tensor,
        updated: Tensor,
    ) -> tuple[Any, tuple[()]]:
        replay, error = self._replay(*seen, put=put), error.where(updated, torch.nan)  # type: ignore[misc]
        return dict(self.samplers)[name.value].feedback(state, replay, number, error), ()

    def _sample(
        self, stream: Tensor, states: dict[str, Any], state: Any, ring: Ring, frames: Any
    ) -> tuple[Tensor, tuple[Any, Any]]:
        stream, key = next_key(stream)
        replay, size = self._replay(state, ring, frames), self.algo.batch_size
        # Compiled code never reads these rows if a sampler draws others.
        uniform = random.randint(random.fold_in(key, "rows"), (size,), ring.size)
        batch: Any = replay.read(replay.oldest + uniform)
        # A weight is what asks the update for its errors.
        ones = {WEIGHT: torch.ones_like(batch.reward)} if self._overriding("feedback") else {}
        for name, sampler in self.samplers:
            arguments = states[name], replay, random.fold_in(key, name), batch
            if isinstance(sampler, Hindsight) and self._python_goals:
                batch = sampler.relabel(*arguments)
            else:
                batch = _checked(sampler.sample(*arguments), batch, name, ones)
        return stream, (batch, self.algo.update_noise(state, key))

    def _reward(
        self, episodes: Episodes, seen: Any, batch: Relabelled, verdict: Verdict
    ) -> Transition:
        return self._hindsight.reward(episodes, self._replay(*seen), batch, verdict)

    def _note_endings(self, call: Call, loop: LoopState, rows: Static[int]) -> LoopState:
        """Tell hindsight what the goals of the newest `rows` paid, and which rows terminated."""
        episodes, goals = loop.samplers["hindsight"], self._python_goals
        pairs, paid, terminated = call(self._newest_pairs, _seen(loop), rows)
        rewards, _ = goals.judge(*pairs) if goals else call(self._hindsight.goals.judge, *pairs)
        endings, _ = call.step(_include, episodes.endings, paid, rewards, pairs.asked, terminated)
        noted = {"hindsight": episodes._replace(endings=endings)}
        return loop._replace(samplers=loop.samplers | noted)

    def _newest_pairs(self, seen: Any, rows: Static[int]) -> tuple[Pairs, Tensor, Tensor]:
        replay = self._replay(*seen)
        new = replay.read(_newest(replay, rows.value))
        pairs = real_pairs(self._hindsight.goals, new, torch.ones_like(new.terminated))
        return pairs, new.reward, new.terminated


def _include(
    endings: Endings, paid: Tensor, rewards: Tensor, asked: Tensor, terminated: Tensor
) -> tuple[Endings, tuple[()]]:
    return endings.including(real_reward(paid, rewards, asked), terminated), ()


def _newest(replay: Replay, rows: int) -> Tensor:
    return replay.newest + torch.arange(1 - rows, 1, device=replay.newest.device)


def _seen(loop: LoopState) -> tuple[Any, Ring, Any]:
    return loop.state, loop.buffers["replay"], loop.frames


def _checked(batch: Any, given: Transition, name: str, defaults: Metrics) -> Transition:
    """A sampler's result, with `defaults` for any extras that it lacks."""
    if not isinstance(batch, Transition) or NUMBER not in batch.extras:
        raise FnrlError(
            f"{name}.sample must return a Transition that keeps extras[{NUMBER!r}]; change the "
            "batch that it is given, or use replay.read"
        )
    known = batch.extras.keys() & {NUMBER, DISCOUNT, WEIGHT}
    shapes = {key: batch.extras[key].shape for key in known}
    found = dict(zip(batch._fields, tree_map(Tensor.size, batch[:-1]), strict=False)) | shapes
    for part, shape in found.items():
        if shape != (wanted := getattr(given, part, given.reward).shape):
            raise FnrlError(f"{name}.sample gives {part} the shape {[*shape]}; make it {[*wanted]}")
    return batch._replace(extras=defaults | batch.extras)
