"""Keeps compiled phases for the rest of the process, if they hold none of the user's code.

A user's function may read a global that has changed, so it is always traced again.
"""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import fields, is_dataclass
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from fnrl.core.settings import Configurable
from fnrl.core.user_code import is_fnrls
from fnrl.engine.phase import Compiled, Phase

MOST_KEPT = 512
kept: OrderedDict[Hashable, tuple[Phase, Compiled]] = OrderedDict()


class _UsersCode(Exception):
    pass


def lasting_name(phase: Phase) -> Hashable | None:
    """Equal for phases that trace alike on equal arguments. None if the user's code may run."""
    arguments = phase.structure.unflatten([None] * phase.structure.num_leaves)
    try:
        return _described((phase.function, arguments))
    except _UsersCode:
        return None


def keep(key: Hashable, found: tuple[Phase, Compiled]) -> None:
    kept[key] = found
    kept.move_to_end(key)
    if len(kept) > MOST_KEPT:
        kept.popitem(last=False)


def _described(value: Any) -> Any:
    kind = type(value)
    if kind in (type(None), bool, int, float, str):
        return repr(value)
    if kind is BuiltinFunctionType and value.__module__ == "_operator":  # it combines masks
        return value
    if kind in (tuple, list) or (isinstance(value, tuple) and is_fnrls(kind)):
        return kind, *map(_described, value)
    if kind is dict:
        return _described(sorted(value.items()))
    if kind is MethodType:
        return _described((value.__func__, value.__self__))
    if kind is partial:
        return _described((value.func, value.args, value.keywords))
    if not is_fnrls(value if kind is FunctionType else kind):
        raise _UsersCode
    if kind is FunctionType and value.__code__.co_freevars in ((), ("__class__",)):
        return value
    if isinstance(value, Configurable):  # phases read swept values from the state
        return kind, _described((value.static_settings(), sorted(value.swept_settings())))
    if is_dataclass(value):
        return kind, *(_described(getattr(value, f.name)) for f in fields(value) if f.compare)
    raise _UsersCode
