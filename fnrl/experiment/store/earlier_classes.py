"""The settings that algorithms had in formats 1 and 2. Only `upgrade` and its hash read this."""

import tomllib
from collections.abc import Collection
from inspect import get_annotations, isabstract
from pathlib import Path
from typing import Any

from fnrl.core.user_code import is_fnrls, users_fields

Fields = dict[str, bool]  # in their order, and whether each had a place in `repr`
_TABLE = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())


def _built_in_fields(name: str) -> Fields:
    words = _TABLE.get(name, {}).get("fields", "").split()
    return {word.strip("[]"): not word.startswith("[") for word in words}


def earlier_fields(cls: type) -> Fields:
    """Those that a dataclass of the user's had then, or a built-in one."""
    if is_fnrls(cls):
        return _built_in_fields(cls.__name__)
    found = {name: x for base in cls.__bases__[::-1] for name, x in earlier_fields(base).items()}
    fields = vars(cls).get("__dataclass_fields__", {})
    declared = (fields[name] for name in get_annotations(cls) if name in fields)
    return found | {f.name: f.repr for f in declared if f._field_type.name == "_FIELD"}


def captured_fields(cls: type) -> dict[str, Any]:
    """The fields of the user's that hid a built-in setting of their name, and its default."""
    built_in = next(base for base in cls.__mro__ if is_fnrls(base))
    if built_in.__name__ not in _TABLE or isabstract(built_in):
        return {}
    first = {name for name, is_shown in earlier_fields(built_in).items() if is_shown}
    hidden = users_fields(cls) & getattr(built_in, "__dataclass_fields__", {}).keys() - first
    return {name: getattr(built_in, name, None) for name in sorted(hidden)}


def unset_values(stored: Collection[str]) -> dict[str, Any]:
    """What None stood for. A user's class is not at hand, so its base is told by the settings."""

    def required(name: str) -> set[str]:
        fields = _built_in_fields(name)
        return {field for field, is_shown in fields.items() if is_shown} or set(fields)

    bases = [name for name in _TABLE if required(name) <= set(stored)]
    nearest = max(bases, key=lambda name: len(required(name)), default="Algorithm")
    names = ["Algorithm", *{"ReplaySettings"}.intersection(bases), nearest]
    return {key: x for name in names for key, x in _TABLE[name].get("unset", {}).items()}
