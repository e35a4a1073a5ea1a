"""What an environment changes outside itself: global generators, class attributes, globals."""

import pickle
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any

import numpy as np
import torch

from fnrl.envs.gymnasium.wrappers import wrappers_of

_GENERATORS: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
    "NumPy's global generator": (np.random.get_state, np.random.set_state),
    "Python's global generator": (random.getstate, random.setstate),
    "torch's global generator": (
        lambda: torch.get_rng_state().numpy(),
        lambda state: torch.set_rng_state(torch.from_numpy(state)),
    ),
}
_LIBRARIES = ("builtins", "typing", "abc", "gymnasium", "fnrl")


@contextmanager
def generators_kept() -> Iterator[None]:
    """So that a trial changes nothing for an environment that draws from them."""
    states = [(restore, get()) for get, restore in _GENERATORS.values()]
    try:
        yield
    finally:
        for restore, state in states:
            restore(state)


def changed_by(action: Callable[[], Any], env: Any) -> list[str]:
    """The names of the shared things that `action` changes, the global generators first."""
    before = dict(_shared(env))
    action()
    return [name for name, value in _shared(env) if before.get(name) != value]


def is_generator(name: str) -> bool:
    return name in _GENERATORS


def _shared(env: Any) -> Iterator[tuple[str, bytes]]:
    places: dict[str, Any] = {name: get() for name, (get, _) in _GENERATORS.items()}
    inner = getattr(env.unwrapped, "envs", [env])[0].unwrapped
    for cls in (cls for part in (*wrappers_of(env), inner) for cls in type(part).__mro__):
        if cls.__module__.partition(".")[0] in _LIBRARIES:
            continue
        module = sys.modules.get(cls.__module__)
        places |= {f"the class attribute {cls.__name__}.{n}": x for n, x in _data(vars(cls))}
        places |= {f"the module global {n}": x for n, x in _data(vars(module) if module else {})}
    for name, value in places.items():
        with suppress(Exception):  # such as a connection
            yield name, pickle.dumps(value)


def _data(names: Any) -> list[tuple[str, Any]]:
    public = ((name, x) for name, x in names.items() if not name.startswith("__"))
    return [(name, x) for name, x in public if not (callable(x) or isinstance(x, ModuleType))]
