"""A state with a field for an add-on. Users' code may rely on the fields of the plain state."""

from collections import namedtuple
from functools import cache
from typing import Any

_ADDED = "_added_fields"  # tells these from a user's own fields of the same name


def with_field(state: Any, name: str, value: Any) -> Any:
    """`state` itself, if `value` is `()`."""
    kind: Any = type(state)
    return _wider(kind, name)(*state, value) if value else state


def added_field(state: Any, name: str) -> Any:
    """Its value, or `()`."""
    return getattr(state, name) if name in getattr(state, _ADDED, ()) else ()


@cache
def _wider(kind: Any, name: str) -> Any:
    wider: Any = namedtuple(kind.__name__, (*kind._fields, name), module=__name__)  # type: ignore[misc]
    properties = {word: own for word, own in vars(kind).items() if isinstance(own, property)}
    for word, member in (properties | {_ADDED: (*getattr(kind, _ADDED, ()), name)}).items():
        setattr(wider, word, member)
    return wider
