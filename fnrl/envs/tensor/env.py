"""Environments written as pure tensor functions, which vmap and compile with the agent."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from gymnasium import spaces
from torch import Tensor

from fnrl.core import random
from fnrl.core.errors import FnrlError
from fnrl.core.ordinary.mode import ordinary_torch
from fnrl.core.tree import select, tree_map
from fnrl.core.user_code import is_fnrls
from fnrl.envs.batch import Outcome
from fnrl.envs.codecs import Codec, action_decoder, observation_encoder
from fnrl.envs.infos import entry


class TensorEnv(ABC):
    """One environment as three pure functions. fnrl batches them, counts steps and resets.

    The state is any pytree of tensors with fixed shapes. The functions may not branch on a tensor,
    call `.item()` or change their arguments. All randomness comes from `key`, by `fnrl.random`.

    Attributes:
        observation_space: the space of what `observe` returns.
        action_space: the space of what `step` takes.
        max_steps: an episode is truncated after this many steps.
    """

    observation_space: spaces.Space
    action_space: spaces.Space
    max_steps: int

    @abstractmethod
    def reset(self, key: Tensor) -> Any:
        """The first state of an episode, on `key.device`."""

    @abstractmethod
    def observe(self, state: Any) -> Any:
        """The observation: a tensor, or dicts and tuples of them as in `observation_space`."""

    @abstractmethod
    def step(
        self, state: Any, action: Any, key: Tensor
    ) -> tuple[Any, Tensor | float, Tensor | bool]:
        """The next state, the reward `[]` and whether the episode terminated `[]`."""

    def _info(self, state: Any) -> Any:
        """What the optional method `info(state)` gives: scalars by name, for `log_info`."""
        return method(state) if callable(method := getattr(self, "info", None)) else {}


class EnvState(NamedTuple):
    """One member's environments. Every leaf has a leading axis of `num_envs`.

    Attributes:
        state: the environments' own state.
        obs: `[E, features]`, the encoded observation to act on next.
        elapsed: `[E]` int32, steps taken in the current episode.
        key: `[E]`, the source of all later randomness.
        logged: `[E, keys]`, the last step's values for `log_info`, if that names any.
    """

    state: Any
    obs: Tensor
    elapsed: Tensor
    key: Tensor
    logged: Any = ()


@dataclass(frozen=True)
class TensorBatch:
    """`num_envs` copies of `env` for one member. An episode that ends restarts in the same step."""

    env: TensorEnv
    num_envs: int
    logged: tuple[str, ...] = field(default=(), kw_only=True)
    _encode: Codec = field(init=False, repr=False, compare=False)
    _decode: Codec = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_encode", observation_encoder(self.env.observation_space))
        object.__setattr__(self, "_decode", action_decoder(self.env.action_space))

    def start(self, key: Tensor) -> EnvState:
        """The first episodes, from the member's environment key."""
        return self._for_each(self._start_one, random.bits(key, (self.num_envs,)))

    def step(self, env_state: EnvState, action: Any) -> tuple[EnvState, Outcome[Tensor]]:
        """Apply an algorithm's action `[E, ...]`, nested or not."""
        return self._for_each(self._step_one, env_state, action)

    def check(self, env_state: EnvState) -> None:
        """Raise if the steps so far have shown a fault in the environment."""

    def _for_each(self, function: Callable[..., Any], *args: Any) -> Any:
        unwrapped = getattr(self.env, "env", self.env)
        with ordinary_torch(not (is_fnrls(type(self.env)) and is_fnrls(type(unwrapped)))):
            return torch.func.vmap(function)(*args)

    def _start_one(self, key: Tensor) -> EnvState:
        key, reset_key = random.bits(key, (2,)).unbind()
        state = self.env.reset(reset_key)
        elapsed = torch.zeros_like(key, dtype=torch.int32)
        return EnvState(state, self._observe(state), elapsed, key, self._logged(state, key))

    def _step_one(self, before: EnvState, action: Any) -> tuple[EnvState, Outcome[Tensor]]:
        key, step_key, reset_key = random.bits(before.key, (3,)).unbind()
        action = self._decode(tree_map(_neutral_if_nan, action))
        state, reward, terminated = self.env.step(before.state, action, step_key)
        state = tree_map(_like, state, before.state)
        elapsed = before.elapsed + 1
        outcome = Outcome(
            self._observe(state),
            _scalar("reward", reward, torch.get_default_dtype(), key),
            _scalar("terminated", terminated, torch.bool, key),
            elapsed >= self.env.max_steps,
        )
        done, logged = outcome.terminated | outcome.truncated, self._logged(state, key)
        state = select(done, self.env.reset(reset_key), state)
        elapsed = torch.where(done, 0, elapsed)
        return EnvState(state, self._observe(state), elapsed, key, logged), outcome

    def _logged(self, state: Any, beside: Tensor) -> Tensor | tuple[()]:
        if not self.logged:
            return ()
        if not (info := self.env._info(state)):
            raise FnrlError(
                "log_info is set, but this tensor environment or twin has no info; give it a "
                "method info(state) that gives a dict of scalars, or name environments in log_info"
            )
        values, dtype = {key: entry(info, key) for key in self.logged}, torch.get_default_dtype()
        return torch.stack([_scalar(f"info[{k!r}]", x, dtype, beside) for k, x in values.items()])

    def _observe(self, state: Any) -> Tensor:
        obs = self._encode(self.env.observe(state))
        if not isinstance(obs, Tensor) or obs.ndim != 1:
            raise FnrlError("observe must return tensors with the shapes of observation_space")
        return obs


def _neutral_if_nan(action: Tensor) -> Tensor:
    """A diverged member's action could become a bad index, which fails its neighbours too."""
    return torch.where(action.isnan(), 0.0, action) if action.is_floating_point() else action


def _like(new: Tensor, old: Tensor) -> Tensor:
    if new.shape != old.shape:
        raise FnrlError(
            f"step turned a state of shape {tuple(old.shape)} into {tuple(new.shape)}; "
            "it must keep the shapes that reset gives"
        )
    return new.to(old.dtype)


def _scalar(name: str, value: Tensor | float, dtype: torch.dtype, beside: Tensor) -> Tensor:
    if not isinstance(value, Tensor):
        return torch.full_like(beside, value, dtype=dtype)
    if value.ndim != 0:
        raise FnrlError(f"step must return a scalar {name}, not one of shape {tuple(value.shape)}")
    return value.to(dtype)
