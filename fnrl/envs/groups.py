"""One member's Gymnasium environments behind one interface: separate ones, or a vector one."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from fnrl.core.errors import FnrlError
from fnrl.core.spaces import Path, describe_place, one_line
from fnrl.envs.codecs import part_at


class Rows(NamedTuple):
    """Where a group writes, with a row for each environment.

    Writing copies at once, so an environment is free to reuse its observation array.
    """

    obs: Sequence[tuple[Path, np.ndarray]]
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray

    def write_obs(self, index: int | slice, obs: Any) -> None:
        for path, array in self.obs:
            value = part_at(obs, path)
            shape = array.shape[1:] if isinstance(index, int) else array.shape
            if getattr(value, "shape", None) != shape and np.shape(value) != shape:
                raise FnrlError(
                    f"the environment's {describe_place(path)} has shape {np.shape(value)}, "
                    f"but its space asks for {shape}"
                )
            array[index] = value


class Group(Protocol):
    """Environments that start an episode only when told to."""

    def reset(self, seeds: dict[int, int], rows: Rows) -> None:
        """Start an episode in each environment whose index is a key of `seeds`."""

    def step(self, action: Any, rows: Rows) -> None:
        """Step all the environments, with raw actions `[E, ...]` or a dict of them."""


class Separate:
    """Plain environments, stepped one after another."""

    def __init__(self, envs: Sequence[gym.Env]) -> None:
        self.envs = envs

    def reset(self, seeds: dict[int, int], rows: Rows) -> None:
        for index, seed in seeds.items():
            obs, _ = self.envs[index].reset(seed=seed)
            rows.write_obs(index, obs)

    def step(self, action: Any, rows: Rows) -> None:
        if isinstance(action, dict):
            action = [{name: a[i] for name, a in action.items()} for i in range(len(self.envs))]
        _, reward, terminated, truncated = rows
        for i, env in enumerate(self.envs):
            obs, reward[i], terminated[i], truncated[i], _ = env.step(action[i])
            rows.write_obs(i, obs)


class MaskedVector:
    """A vector environment that resets just the sub-environments in a `reset_mask`."""

    def __init__(self, env: VectorEnv) -> None:
        self.env = env

    def reset(self, seeds: dict[int, int], rows: Rows) -> None:
        indices = range(self.env.num_envs)
        mask = np.array([index in seeds for index in indices])
        seed: Any = next(iter(seeds.values()))  # all that the VectorEnv interface promises to take
        if isinstance(self.env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
            seed = [seeds.get(index) for index in indices]
        kept = [array[~mask] for _, array in rows.obs]
        obs, _ = self.env.reset(seed=seed, options=None if mask.all() else {"reset_mask": mask})
        rows.write_obs(slice(None), obs)
        for (_, array), before in zip(rows.obs, kept, strict=True):
            if not np.array_equal(array[~mask], before):
                raise FnrlError(
                    f"{self.env} changed sub-environments outside its reset_mask; "
                    "let the factory return a single environment"
                )

    def step(self, action: Any, rows: Rows) -> None:
        obs, rows.reward[:], rows.terminated[:], rows.truncated[:], _ = self.env.step(action)
        rows.write_obs(slice(None), obs)


class SameStepVector:
    """A vector environment that resets itself within a step. Only its first episodes are seeded."""

    def __init__(self, env: VectorEnv) -> None:
        self.env = env
        self.fresh_obs: Any = None

    def reset(self, seeds: dict[int, int], rows: Rows) -> None:
        if len(seeds) == self.env.num_envs:
            self.fresh_obs, _ = self.env.reset(seed=seeds[0])
        rows.write_obs(slice(None), self.fresh_obs)

    def step(self, action: Any, rows: Rows) -> None:
        result = self.env.step(action)
        self.fresh_obs, rows.reward[:], rows.terminated[:], rows.truncated[:], info = result
        rows.write_obs(slice(None), self.fresh_obs)
        for index in np.flatnonzero(rows.terminated | rows.truncated).tolist():
            rows.write_obs(index, info["final_obs"][index])


def single_spaces(env: object) -> tuple[spaces.Space, spaces.Space]:
    """The observation and action spaces of one environment."""
    prefix = "single_" if isinstance(env, VectorEnv) else ""
    for name in ("observation_space", "action_space"):
        if not isinstance(getattr(env, prefix + name, None), spaces.Space):
            raise FnrlError(f"the environment has no {prefix + name}; set it to a Gymnasium space")
    return getattr(env, prefix + "observation_space"), getattr(env, prefix + "action_space")


def failure(doing: str, error: Exception) -> FnrlError:
    """A one-line error for an exception from a user's environment."""
    detail = one_line(error)
    if isinstance(error, EOFError | ConnectionError) and not detail:
        detail = "a process that it relies on has died"
    return FnrlError(f"the environment raised {type(error).__name__} {doing}: {detail}")


class Maker:
    """Calls a factory, checks what it gives, and closes all of that in the end."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self.make = make
        self.made: list[Any] = []
        self.seen: dict[int, Any] = {}

    def group(self, num_envs: int) -> Group:
        """`num_envs` new environments."""
        env = self.adopt(self.call())
        if not isinstance(env, VectorEnv):
            return Separate([env, *(self.adopt(self.call()) for _ in range(num_envs - 1))])
        if env.num_envs != num_envs:
            raise FnrlError(
                f"the factory gives a vector of {env.num_envs} environments, but num_envs is "
                f"{num_envs}; set num_envs={env.num_envs}"
            )
        self.made[-1] = env = _without_autoreset(env)
        return _vector_group(env)

    def call(self) -> Any:
        """Whatever the factory returns next."""
        try:
            return self.make()
        except FnrlError:
            raise
        except Exception as error:
            raise failure("while being made", error) from error

    def adopt(self, env: Any) -> Any:
        """Take charge of `env`, which must be an environment that was not given before."""
        if not isinstance(env, gym.Env | VectorEnv):
            raise FnrlError(
                f"the factory returned a {type(env).__name__}; it must return a gymnasium.Env, "
                "a gymnasium.vector.VectorEnv or a fnrl.TensorEnv"
            )
        if id(env.unwrapped) in self.seen:
            raise FnrlError(
                "the factory returned the same environment twice; it must make a new one on each "
                "call, as in `lambda: MyEnv()`"
            )
        self.seen[id(env.unwrapped)] = env.unwrapped
        self.made.append(env)
        return env

    def close(self) -> None:
        while self.made:
            env = self.made.pop()
            if isinstance(env.unwrapped, AsyncVectorEnv):
                _close_async(env)
            else:
                env.close()


def _close_async(env: Any) -> None:
    """Close an AsyncVectorEnv, which itself fails to if one of its workers has died."""
    base = env.unwrapped
    if all(process.is_alive() for process in base.processes):
        env.close()
        return
    for process in base.processes:
        process.terminate()
        process.join()
    base.closed = True


def _without_autoreset(env: VectorEnv) -> VectorEnv:
    """Switch off the autoreset of Gymnasium's own vector environments.

    Their resets take no seed, and under SAME_STEP they do not copy the final observation.
    """
    if isinstance(env, VectorWrapper):
        env.env = _without_autoreset(env.env)
    elif isinstance(env, SyncVectorEnv):
        env.autoreset_mode = AutoresetMode.DISABLED
    elif isinstance(env, AsyncVectorEnv) and env.autoreset_mode != AutoresetMode.DISABLED:
        env.close()  # its workers were told the mode when they started
        return AsyncVectorEnv(
            env.env_fns,
            shared_memory=env.shared_memory,
            context=env.context,
            daemon=env.daemon,
            worker=env.worker,
            observation_mode=env.observation_mode,
            autoreset_mode=AutoresetMode.DISABLED,
        )
    return env


def _vector_group(env: VectorEnv) -> Group:
    if isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
        return MaskedVector(env)
    mode = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
    if mode in (AutoresetMode.DISABLED, AutoresetMode.DISABLED.value):
        return MaskedVector(env)
    if mode in (AutoresetMode.SAME_STEP, AutoresetMode.SAME_STEP.value):
        return SameStepVector(env)
    raise FnrlError(
        f"{type(env.unwrapped).__name__} has autoreset mode {getattr(mode, 'name', mode)}, which "
        "is supported only for SyncVectorEnv and AsyncVectorEnv; use SAME_STEP or DISABLED, or "
        "gymnasium.make_vec(..., vectorization_mode='sync')"
    )
