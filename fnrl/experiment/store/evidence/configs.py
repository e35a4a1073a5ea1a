"""Which entries of a configuration the user's code can read, as after `lambda: Env(args)`."""

import ast
from argparse import Namespace
from collections import deque
from collections.abc import Hashable, Mapping
from dataclasses import is_dataclass
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from fnrl.experiment.store.evidence.first_values import WHOLE, first_entries
from fnrl.experiment.store.evidence.ownership import is_users, module_of
from fnrl.experiment.store.evidence.scopes import Scope, closure_of, scope_of
from fnrl.experiment.store.evidence.syntax import Syntax
from fnrl.experiment.store.evidence.uses import Alias, Argument, Touch

Functions = Mapping[FunctionType, Syntax]
_REFLECTION = {"vars", "locals", "globals", "eval", "exec", "__dict__"}
_LOGS = (list, set, deque, dict)
# Their classes read no attribute that a subclass adds.
_INCURIOUS = (
    *("builtins", "abc", "typing", "torch.nn.modules.module", "fnrl.envs.tensor.env"),
    *("gymnasium.core", "gymnasium.vector.vector_env", "gymnasium.utils.record_constructor"),
)


def is_config(value: Any) -> bool:
    """A list is one too, since code that only adds to it reads none of it."""
    kind = type(value)
    is_record = is_dataclass(kind) and is_users(kind)
    has_lookups = hasattr(kind, "__getattr__") or hasattr(kind, "__getitem__")
    return (is_record and not has_lookups) or kind in (*_LOGS, Namespace, SimpleNamespace)


def parameter_of(callee: Any, place: int | str, functions: Functions) -> str | None:
    """The name that an argument has within a function or a class of the user's."""
    if isinstance(callee, type):
        return _parameter(_method(callee.__mro__, "__init__"), place, 1, functions)
    return _parameter(callee, place, 0, functions)


def keys_read(
    config: Any, name: str, functions: Functions, classes: list[type]
) -> set[Hashable] | None:
    """Of what the code knows by `name`. None if it may read any, as a library may."""
    bases = (base for cls in classes for base in cls.__mro__ if base not in classes)
    if any(module_of(base) not in _INCURIOUS for base in bases):
        return None
    names, keys = [name], set[Hashable]()
    for alias in names:
        for function, syntax in functions.items():
            if not syntax.has_source or alias in syntax.strings or _REFLECTION & syntax.uses.keys():
                return None
            for use in syntax.uses.get(alias, ()):
                found: list[str | None] = [None]
                if isinstance(use, Touch) and (read := _parts_read(config, use)) is not None:
                    keys.update(read)
                    found = []
                elif isinstance(use, Alias):
                    found = [use.name]
                elif isinstance(use, Argument):
                    found = _parameters(use, function, functions, classes) or found
                if None in found:
                    return None
                names += [new for new in found if new and new not in names]
    return keys


def _parts_read(config: Any, touch: Touch) -> list[Hashable] | None:
    """None for all, which a method of its class may read."""
    how, key = touch
    if key is WHOLE or isinstance(config, list | set | deque):
        return [] if touch == ("adds", WHOLE) and type(config) in _LOGS else None
    if how == "adds" and type(first_entries(config).get(key)) in _LOGS:
        return []
    is_attribute = not isinstance(config, dict) and key in first_entries(config)
    if isinstance(key, str) and hasattr(type(config), key) and not is_attribute:
        return None
    return [] if how == "sets" else [key]


def _parameters(
    use: Argument, caller: FunctionType, functions: Functions, classes: list[type]
) -> list[str | None]:
    """The name that the value has in each function that may be called."""
    match use.callee:
        case ast.Attribute(ast.Call(ast.Name("super")), name):
            cls = closure_of(caller).get("__class__")
            orders = [child.__mro__ for child in classes if cls in child.__mro__]
            callees = [_method(order[order.index(cls) + 1 :], name) for order in orders]
        case ast.Attribute(ast.Name("self"), name):
            callees = [_method(kind.__mro__, name) for kind in classes if hasattr(kind, name)]
        case _:
            callee = _value_of(use.callee, scope_of(caller, functions[caller]))
            return [parameter_of(callee, use.place, functions)]
    return [_parameter(callee, use.place, 1, functions) for callee in callees]


def _method(order: tuple[type, ...], name: str) -> Any:
    return next((vars(cls)[name] for cls in order if name in vars(cls)), None)


def _value_of(node: ast.expr, scope: Scope) -> Any:
    if isinstance(node, ast.Name):
        return scope[node.id][2] if node.id in scope else None
    if isinstance(node, ast.Attribute):
        module = _value_of(node.value, scope)
        return vars(module).get(node.attr) if isinstance(module, ModuleType) else None
    return None


def _parameter(callee: Any, place: int | str, bound: int, functions: Functions) -> str | None:
    if not isinstance(callee, FunctionType) or callee not in functions:
        return None
    code = callee.__code__
    if isinstance(place, int):
        return code.co_varnames[place + bound] if place + bound < code.co_argcount else None
    return place if place in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] else None
