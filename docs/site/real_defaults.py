"""Makes the reference show what the source only names: defaults such as `Options.seeds`."""

import dataclasses
import inspect
import sys
from functools import reduce

import griffe

import fnrl._public
import fnrl.testing  # noqa: F401
from fnrl.algorithms.table import ALGORITHMS


def _live(node):
    """None if no public name imports its module."""
    names = node.path.removeprefix(f"{node.module.path}.").split(".")
    return reduce(lambda x, name: getattr(x, name, None), names, sys.modules.get(node.module.path))


class RealDefaults(griffe.Extension):
    def on_function(self, *, func, **_):
        if inspect.isfunction(live := _live(func)):
            if "draw" in func.parameters:  # Hypothesis supplies it
                del func.parameters["draw"]
            for name, parameter in inspect.signature(live).parameters.items():
                is_plain = isinstance(parameter.default, int | float | str | tuple | None)
                if is_plain and name in func.parameters:
                    func.parameters[name].default = repr(parameter.default)

    def on_class(self, *, cls, **_):
        """An algorithm's fields are left to the page of settings."""
        live = _live(cls)
        if any(live in algorithm.__mro__ for algorithm in ALGORITHMS.values()):
            fields = dataclasses.fields(live) if dataclasses.is_dataclass(live) else ()
            for name in {"__init__", *(field.name for field in fields)} & cls.members.keys():
                cls.del_member(name)
