"""Finds and replaces the tensors that a module holds, whether or not it has registered them."""

import sys
from collections import deque
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fnrl.core.torch_private import MODULE_TABLES
from fnrl.core.tree import leaves

_CASTS = {"to", "type", "type_as", "float", "double", "long", "cpu", "cuda", "contiguous", "detach"}


def registered(module: nn.Module) -> dict[str, Tensor]:
    """Its parameters and its floating-point buffers, which always belong to the member."""
    buffers = {name: x for name, x in module.named_buffers() if x.is_floating_point()}
    return dict(module.named_parameters()) | buffers


def held(module: nn.Module, kind: Any = Tensor) -> dict[str, Any]:
    """Every value of that kind in its attributes, containers and helper objects, by dotted path."""
    return swap(module, lambda _, value: value, kind)


def swap(module: nn.Module, new: Callable[[str, Any], Any], kind: Any = Tensor) -> dict[str, Any]:
    """Put `new(path, value)` in the place of each value that it holds. Gives the old ones."""
    found, seen = {}, set()

    def visit(value: Any, path: str) -> Any:
        if isinstance(value, kind):
            found[path[1:]] = value
            return new(path[1:], value)
        if isinstance(value, tuple):
            parts = [visit(part, f"{path}.{index}") for index, part in enumerate(value)]
            if all(a is b for a, b in zip(parts, value, strict=True)):
                return value
            return getattr(value, "_make", type(value))(parts)
        if (holder := _holder(value)) and id(holder) not in seen:
            seen.add(id(holder))
            fill(holder, path)
        return value

    def fill(holder: Any, path: str) -> None:
        entries = holder.items() if hasattr(holder, "items") else enumerate(holder)
        for index, (key, part) in enumerate([*entries]):
            if isinstance(part, (dict, set)) and not part:
                continue  # most of a module's attributes are empty tables of hooks
            word = key if isinstance(key, str | int) else index
            if word in MODULE_TABLES:
                fill(part, path)
            elif (other := visit(part, f"{path}.{word}")) is not part:
                holder[key] = other

    visit(module, "")
    return found


def _holder(value: Any) -> Any:
    """The list or dict in which `value` keeps things, unless it is Python's own, as a logger is."""
    if isinstance(value, dict | list | deque):
        return value
    is_pythons = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
    if isinstance(value, type) or (is_pythons and not isinstance(value, SimpleNamespace)):
        return None
    return getattr(value, "__dict__", None)


class Uses(TorchFunctionMode):
    """Notes which of some tensors are computed with. A cast of one stands for it.

    Attributes:
        origins: for each of them, and each cast, the tensor itself.
    """

    def __init__(self, watched: Any) -> None:
        super().__init__()
        self.origins: dict[Tensor, Tensor] = {x: x for x in watched}
        self.used: set[Tensor] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **(kwargs or {}))
        if out is not None and not any(isinstance(x, Tensor) for x in leaves(out)):
            return out  # such as a shape
        if getattr(func, "__name__", None) in _CASTS and args:
            if args[0] in self.origins:
                self.origins[out] = self.origins[args[0]]
        else:
            given = (x for x in leaves((args, kwargs)) if isinstance(x, Tensor))
            self.used |= {self.origins[x] for x in given if x in self.origins}
        return out
