"""Where an environment keeps its state: on itself, or where its instances share it."""

import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from gymnasium.vector import SyncVectorEnv

from fnrl.envs.gymnasium.wrappers import wrappers_of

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


def own_places(env: Any) -> list[Place]:
    """Of a vector in this process, those of its first environment."""
    return [
        Place(f"{type(layer).__name__}.{name.lstrip('_')}", layer, name)
        for layer in _layers(env)
        for name in vars(layer)
        if name not in _LINKS
    ]


def shared_places(env: Any, other: Any) -> list[Place]:
    """Its classes' attributes and their modules' globals, after all that two instances hold."""
    theirs = {place.name: place.value for place in own_places(other)}
    places = [
        place._replace(name=f"the one object that each holds as {place.name}")
        for place in own_places(env)
        if not isinstance(place.value, int | float | None) and place.value is theirs.get(place.name)
    ]
    classes = [cls for layer in _layers(env) for cls in type(layer).__mro__ if _is_users(cls)]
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


def _layers(env: Any) -> Iterator[Any]:
    yield from wrappers_of(env)
    base = env.unwrapped
    yield base.envs[0].unwrapped if isinstance(base, SyncVectorEnv) else base


def _is_users(cls: type) -> bool:
    return cls.__module__.partition(".")[0] not in _LIBRARIES


def _public(owner: Any) -> list[tuple[str, Any]]:
    return [(name, x) for name, x in vars(owner).items() if not name.startswith("__")]
