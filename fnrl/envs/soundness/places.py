"""Where an environment keeps its state: on itself, or where its instances share it."""

import sys
from collections.abc import Callable
from functools import partial
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from gymnasium.vector import SyncVectorEnv

from fnrl.envs.generators import watched
from fnrl.envs.gymnasium.wrappers import layers_of

_LIBRARIES = ("builtins", "typing", "abc", "gymnasium", "fnrl")
_LINKS = ("env", "reset", "step")  # to the next wrapper, and to the streams that fnrl gives it


class Place(NamedTuple):
    """An attribute of a class, a module or one layer of an environment."""

    name: str
    owner: Any
    attribute: str

    @property
    def value(self) -> Any:
        return vars(self.owner).get(self.attribute)


def instance_places(env: Any) -> list[Place]:
    """Of a vector in this process, those of its first environment."""
    return [
        Place(f"{type(layer).__name__}.{name.lstrip('_')}", layer, name)
        for layer in reversed(layers_of(env, enter=True))
        if not isinstance(layer, SyncVectorEnv)
        for name in vars(layer)
        if name not in _LINKS
    ]


def shared_places(env: Any, other: Any) -> list[Place]:
    """Its classes' attributes and their modules' globals, after all that two instances hold."""
    theirs = {place.name: place.value for place in instance_places(other)}
    places = [
        place._replace(name=f"the one object that each holds as {place.name}")
        for place in instance_places(env)
        if not isinstance(place.value, int | float | None) and place.value is theirs.get(place.name)
    ]
    layers = reversed(layers_of(env, enter=True))
    classes = [cls for layer in layers for cls in type(layer).__mro__ if _is_users(cls)]
    for module in filter(None, dict.fromkeys(sys.modules.get(cls.__module__) for cls in classes)):
        for name, value in _public(module):
            if isinstance(value, type) and value.__module__ == module.__name__:
                classes.append(value)
            elif not (callable(value) or isinstance(value, ModuleType)):
                places.append(Place(f"the module global {name}", module, name))
    for cls in dict.fromkeys(classes):
        for name, value in _public(cls):
            kind = "a variable of" if isinstance(value, FunctionType) else "the class attribute"
            places.append(Place(f"{kind} {cls.__name__}.{name}", cls, name))
    return places


def intercept(env: Any, method: str, around: Callable[[Callable[[], Any]], Any]) -> None:
    """From now on `around` gets each call of that method, and makes it."""
    inner = getattr(env, method)
    setattr(env, method, lambda *args, **how: around(partial(inner, *args, **how)))


def note_draws(env: Any, draws: set[str], *methods: str) -> None:
    """`draws` gains the names of the global generators that those methods use."""

    def noting(call: Callable[[], Any]) -> Any:
        result, used = watched(call)
        draws.update(used)
        return result

    for method in methods:
        intercept(env, method, noting)


def _is_users(cls: type) -> bool:
    return cls.__module__.partition(".")[0] not in _LIBRARIES


def _public(owner: Any) -> list[tuple[str, Any]]:
    return [(name, x) for name, x in vars(owner).items() if not name.startswith("__")]
