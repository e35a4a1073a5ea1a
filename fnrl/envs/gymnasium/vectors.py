"""Changes to Gymnasium's own vectors, `SyncVectorEnv` and `AsyncVectorEnv`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from fnrl.envs.generators import make_isolated

Factory = Callable[[], Any]


def remake_each(env: Any, change: Callable[[int, Factory], Factory]) -> None:
    """Start `env` again, with no autoreset, and `change(index, factory)` for each sub-environment.

    Their own resets take no seed, and under SAME_STEP they do not copy the final observation.
    """
    kind: Any = SyncVectorEnv
    base, kept = env.unwrapped, ["copy", "observation_mode"]
    if isinstance(base, SyncVectorEnv):
        factories = [partial(lambda made: made, each) for each in base.envs]
    else:
        base.close()  # its workers were told everything when they started
        base.closed, kind, factories = False, AsyncVectorEnv, base.env_fns
        kept += ["shared_memory", "context", "daemon", "worker"]
    how = {name: getattr(base, name) for name in kept} | {"autoreset_mode": AutoresetMode.DISABLED}
    kind.__init__(base, [change(*pair) for pair in enumerate(factories)], **how)


def local_envs(env: Any) -> list[Any]:
    """The single environments of `env` that step in this process, and that fnrl can reach."""
    if isinstance(env.unwrapped, SyncVectorEnv):
        return list(env.unwrapped.envs)
    return [] if isinstance(env, VectorEnv) else [env]


def without_autoreset(env: VectorEnv, seeds: Sequence[int]) -> VectorEnv:
    """The workers of an `AsyncVectorEnv` also get `Streams`, since nothing here can watch them."""
    if isinstance(base := env.unwrapped, AsyncVectorEnv):
        remake_each(env, lambda index, make: partial(make_isolated, make, seeds[index]))
    elif isinstance(base, SyncVectorEnv):
        base.autoreset_mode = AutoresetMode.DISABLED
    return env
