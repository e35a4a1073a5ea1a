"""Which code is the user's. Libraries go by name alone, so that upgrading one is no edit."""

import sys
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec, resolve_name
from types import FunctionType, ModuleType
from typing import Any

from fnrl.core.user_code import is_installed

_LIBRARIES = {"fnrl", "torch", "gymnasium", "numpy"}


def unbound(value: Any) -> Any:
    while isinstance(value, partial):
        value = value.func
    return value


def module_of(value: Any) -> str:
    if isinstance(value, FunctionType):  # `functools.wraps` copies `__module__`
        return str(value.__globals__.get("__name__"))
    return str(getattr(value, "__name__" if isinstance(value, ModuleType) else "__module__", ""))


def file_of(value: Any) -> str:
    if isinstance(value, FunctionType):
        return value.__code__.co_filename
    module = value if isinstance(value, ModuleType) else sys.modules.get(module_of(value))
    return vars(module).get("__file__") or "" if module else ""


def is_users(value: Any, given: str = "") -> bool:
    """Of a function, a class or a module. The module `given` counts even if it is installed."""
    package = (module := module_of(value)).partition(".")[0]
    if package in _LIBRARIES or package in sys.builtin_module_names:
        return False
    if file := file_of(value):
        return not is_installed(file) or (
            module == given and package not in sys.stdlib_module_names
        )
    return not any(map(is_installed, getattr(value, "__path__", ())))


def imported(module: str, name: str | None, package: str | None) -> ModuleType | None:
    """The module of an import inside a function, if it is the user's. It may not have run yet."""
    with suppress(Exception):  # the code reports that itself, if it ever gets there
        module = resolve_name(module, package)
        if (top := module.partition(".")[0]) not in sys.modules:
            spec = find_spec(top)
            assert spec
            places = [spec.origin or "", *(spec.submodule_search_locations or ())]
            if top in sys.stdlib_module_names or any(map(is_installed, places)):
                return None
        if is_users(import_module(top)):
            found = import_module(module)
            if name and not hasattr(found, name):
                import_module(f"{module}.{name}")
            return found
    return None
