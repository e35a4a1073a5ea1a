"""Environments with goals, in the convention of Gymnasium-Robotics.

The observation is a Dict with `achieved_goal` and `desired_goal`. The environment has
`compute_reward(achieved_goal, desired_goal, info)`, and may have `compute_terminated`.
"""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from fnrl.core import random
from fnrl.core.errors import FnrlError
from fnrl.core.spaces import observation_size, observation_spans, one_line
from fnrl.core.tree import take
from fnrl.data.samplers.hindsight import Span, Verdict
from fnrl.envs.gymnasium.maker import Maker, failure
from fnrl.envs.source import EnvSource
from fnrl.envs.trial_policies import random_legal

NAMES = ("achieved_goal", "desired_goal")
METHODS = ("compute_reward", "compute_terminated")
TRIAL_STEPS = 8
_NO_INFO = "(hindsight gives it an empty info)"


@dataclass(frozen=True, eq=False)
class _Goals:
    source: EnvSource
    space: Any  # of one goal
    achieved: Span
    desired: Span

    def decode(self, flat: Tensor) -> Tensor:
        """Flat goals `[N, size]` as members of their space."""
        space = self.space
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
            parts = zip(flat.split(counts.tolist(), -1), np.ravel(space.start), strict=True)
            flat = torch.stack([part.argmax(-1) + int(start) for part, start in parts], -1)
        return flat.reshape(len(flat), *space.shape)

    def random_action(self, obs: Tensor, step: int) -> Any:
        return random_legal(self.source.action_space, self.source.mask, obs, random.key(step))

    def close(self) -> None:
        """Release any environment that it holds."""


class TensorGoals(_Goals):
    """The methods of a `TensorEnv` take one pair of goals, and compile with the sampler."""

    def judge(self, achieved: Tensor, desired: Tensor, asked: Tensor) -> Verdict:
        def one(*pair: Tensor) -> Verdict:
            methods = (getattr(self.source.tensor, name, lambda *_: False) for name in METHODS)
            zero = pair[0].new_zeros((), dtype=achieved.dtype)
            reward, ends = ((zero + method(*pair, {})).reshape(()) for method in methods)
            return reward.to(achieved.dtype), ends != 0

        goals = (self.decode(each.flatten(0, -2)) for each in (achieved, desired))
        reward, ends = torch.func.vmap(one)(*goals)
        return reward.view(asked.shape), ends.view(asked.shape)

    def trial(self) -> tuple[Tensor, Tensor]:
        envs = self.source.tensor_batch(TRIAL_STEPS)
        first = envs.start(random.key(0))
        return envs.step(first, self.random_action(first.obs, 0))[1][:2]


class PythonGoals(_Goals):
    """The methods of a Gymnasium environment. They run on an instance that takes no steps."""

    @cached_property
    def _maker(self) -> Maker:
        assert self.source.make
        return Maker(self.source.make)

    @cached_property
    def _methods(self) -> list["_Method | None"]:
        env = self._maker.adopt(self._maker.call())
        env.reset(seed=0)
        if not env.has_wrapper_attr(METHODS[0]):
            raise _no_reward(self.source)
        return [
            _Method(env.get_wrapper_attr(name)) if env.has_wrapper_attr(name) else None
            for name in METHODS
        ]

    def judge(self, achieved: Tensor, desired: Tensor, asked: Tensor) -> Verdict:
        found = torch.zeros(len(METHODS), *asked.shape, dtype=achieved.dtype)
        if (wanted := asked.cpu()).any():
            goals = (self.decode(each.cpu()[wanted]).numpy() for each in (achieved, desired))
            pairs = [each.astype(self.space.dtype) for each in goals]
            for name, method, values in zip(METHODS, self._methods, found, strict=True):
                try:
                    values.numpy()[wanted.numpy()] = method(*pairs) if method else 0
                except Exception as error:
                    raise failure(f"in {name} {_NO_INFO}", error) from error
        if not found.isfinite().all():
            raise FnrlError(f"{self.source.name}.compute_reward gave a reward that is not finite")
        return found[0].to(asked.device), (found[1] != 0).to(asked.device)

    def trial(self) -> tuple[Tensor, Tensor]:
        with closing(self.source.open(torch.arange(1), 1)) as envs:
            actions = (self.random_action(envs.observe(), step) for step in range(TRIAL_STEPS))
            steps = [[x[0, 0].clone() for x in envs.step(action, None)[:2]] for action in actions]
        next_obs, reward = map(torch.stack, zip(*steps, strict=True))
        return next_obs, reward

    def close(self) -> None:
        self._maker.close()
        vars(self).pop("_methods", None)


class _Method:
    """Calls a method once for all pairs of goals if it takes batches, and else once for each."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method
        self._takes_batches: bool | None = None

    def __call__(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        if self._takes_batches is None:
            self._takes_batches = self._agrees_on_a_batch(achieved, desired)
        return (self._together if self._takes_batches else self._each)(achieved, desired)

    def _agrees_on_a_batch(self, achieved: np.ndarray, desired: np.ndarray) -> bool:
        """The trial has goals that are met, and a length that no axis of a goal shares."""
        rows = np.arange(max([TRIAL_STEPS, *achieved.shape[1:]]) + 1) % len(achieved)
        pairs = achieved[[*rows, *rows]], np.concatenate([achieved[rows], desired[rows]])
        expected = self._each(*pairs)
        try:
            found = self._together(*pairs)
        except Exception:
            return False
        return found.shape == expected.shape and np.allclose(found, expected)

    def _together(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        return np.asarray(self._method(achieved, desired, np.full(len(achieved), {})), float)

    def _each(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        found = [self._method(a, d, {}) for a, d in zip(achieved, desired, strict=True)]
        return np.array(found, float).reshape(len(achieved))


def goals_of(source: EnvSource) -> TensorGoals | PythonGoals:
    """Refuses an environment that lacks goals, or that pays other rewards than it computes."""
    whole = source.observation_space
    parts = {path: (leaf, (at.start, at.stop)) for path, leaf, at in observation_spans(whole)}
    if any((name,) not in parts for name in NAMES):
        raise FnrlError(
            f"hindsight needs a Dict observation with the arrays {' and '.join(NAMES)}, but "
            f"{source.name} has {one_line(whole):.200}; add them, or drop hindsight"
        )
    (space, achieved), (other, desired) = (parts[name,] for name in NAMES)
    if len({(type(s), s.shape, observation_size(s)) for s in (space, other)}) > 1:
        raise FnrlError(
            f"hindsight puts an achieved_goal, {one_line(space):.100}, in place of a desired_goal, "
            f"{one_line(other):.100}; give them one kind of space and one shape"
        )
    if source.stepping == "batched" or source.vector_size:
        raise FnrlError(
            "hindsight calls the compute_reward of a single environment; pass an id or a factory "
            "of those in place of a vector environment, and set num_envs"
        )
    if source.tensor and not hasattr(source.tensor, METHODS[0]):
        raise _no_reward(source)
    kind = TensorGoals if source.tensor else PythonGoals
    with closing(goals := kind(source, space, achieved, desired)):
        _check_rewards(goals)
    return goals


def _check_rewards(goals: TensorGoals | PythonGoals) -> None:
    source, (next_obs, paid) = goals.source, goals.trial()
    achieved, desired = (next_obs[:, slice(*span)] for span in (goals.achieved, goals.desired))
    try:
        computed, _ = goals.judge(achieved, desired, torch.ones(TRIAL_STEPS, dtype=torch.bool))
    except FnrlError:
        raise
    except Exception as error:
        raise failure(f"in a trial of {' or '.join(METHODS)} {_NO_INFO}", error) from error
    if (wrong := ~torch.isclose(paid, computed, 1e-4, 1e-4)).any():
        step, own = (float(x[0]) for x in take((paid, computed), wrong))
        raise FnrlError(
            f"a step of {source.name} paid {step:g}, but compute_reward gives {own:g} for its "
            f"goals {_NO_INFO}; make the reward depend on the goals alone, and let any wrapper "
            "that changes rewards or goals define compute_reward too"
        )


def _no_reward(source: EnvSource) -> FnrlError:
    return FnrlError(
        f"hindsight needs the environment's compute_reward(achieved_goal, desired_goal, info), "
        f"which {source.name} lacks; define it, or drop hindsight"
    )
