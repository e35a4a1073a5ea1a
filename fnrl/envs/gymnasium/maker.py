"""Builds Gymnasium environments from a user's factory, and closes them again."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.async_vector_env import AsyncState

from fnrl.core.errors import FnrlError
from fnrl.core.spaces import one_line
from fnrl.core.user_code import user_line
from fnrl.envs.generators import isolate, made
from fnrl.envs.gymnasium.groups import Group, MaskedVector, SameStepVector, Separate
from fnrl.envs.gymnasium.vectors import without_autoreset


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
    kind = type(error).__name__
    return FnrlError(f"{user_line(error)}the environment raised {kind} {doing}: {detail}")


@contextmanager
def reported(doing: str) -> Iterator[None]:
    """Turns an exception into a `failure`."""
    try:
        yield
    except FnrlError:
        raise
    except Exception as error:
        raise failure(doing, error) from error


class NotMade(FnrlError):
    """The factory raised an error."""


class Maker:
    """Calls a factory, checks what it gives, and closes all of that in the end."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self.make = make
        self.made: list[Any] = []
        self.seen: dict[int, Any] = {}
        self.seconds = 0.0  # of the last call
        self.draws = set[str]()  # the global generators that seeded calls have used

    def group(self, seeds: Sequence[int]) -> Group:
        """A new environment for each seed, which serves any global generator as it is made."""
        env, num_envs = self.adopt(self.call(seeds[0])), len(seeds)
        if not isinstance(env, VectorEnv):
            return Separate([env, *(self.adopt(self.call(seed)) for seed in seeds[1:])])
        if env.num_envs != num_envs:
            raise FnrlError(
                f"the factory gives a vector of {env.num_envs} environments, but num_envs is "
                f"{num_envs}; set num_envs={env.num_envs}"
            )
        return _vector_group(without_autoreset(env, seeds))

    def call(self, seed: int | None = None) -> Any:
        """Whatever the factory returns next."""
        began = time.monotonic()
        try:
            env, drew = (self.make(), set[str]()) if seed is None else made(self.make, seed)
        except FnrlError:
            raise
        except Exception as error:
            remedy = "; if only so many can be open at once, set max_envs" if self.seen else ""
            raise NotMade(f"{failure('while being made', error)}{remedy}") from error
        self.seconds, self.draws = time.monotonic() - began, self.draws | drew
        return env

    def switch_to(self, make: Callable[[], Any]) -> None:
        """Close what it has made, and make one environment with `make`."""
        self.close()
        self.make = make
        self.adopt(self.call(0))

    def hand_over(self) -> Any:
        """One that it has made already, or else a new one. Whoever takes it must close it."""
        if not self.made:
            self.adopt(self.call())
        return self.made.pop()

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
            close_env(self.made.pop())


def close_env(env: Any) -> None:
    """An AsyncVectorEnv's own `close` fails or hangs after an unfinished step."""
    base = env.unwrapped
    if not isinstance(base, AsyncVectorEnv) or (
        base._state == AsyncState.DEFAULT and all(process.is_alive() for process in base.processes)
    ):
        env.close()
        return
    for process in base.processes:
        process.terminate()
        process.join()
    base.closed = True


def _vector_group(env: VectorEnv) -> Group:
    if isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
        return MaskedVector(env)
    isolate(env)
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
