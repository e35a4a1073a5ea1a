"""The Python state that some values lead to: their attributes, closures and globals, and so on."""

import dis
import gc
import os
import random
import re
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from itertools import islice
from threading import Event
from types import (
    BuiltinMethodType,
    CodeType,
    FrameType,
    FunctionType,
    GeneratorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any, Literal
from weakref import ProxyTypes

import numpy as np
import torch
from torch import Tensor, nn

from fnrl.core.holders import (
    GENERATORS,
    GLOBAL_GENERATORS,
    WHOLE,
    Change,
    Generator,
    Holder,
    Items,
    Numbers,
    Slot,
    Variables,
)
from fnrl.core.other_threads import names_of_threads
from fnrl.core.torch_private import is_plain_tensor
from fnrl.core.user_code import is_installed, line_of

MOST_PARTS, MOST_READ = 20_000, 2**20
MOST_ENTERED = 2**10  # entries of one table, so that a large one does not hide all beyond it
NEAREST, IDLE = 256, 50  # between thorough looks, for 50 times as long, it glances at the nearest
_ATOMS = {type(None), bool, int, float, complex, str, bytes, object, range, torch.dtype}
_STATELESS = {"fnrl", "torch", "math", "builtins", "abc", "typing", "functools", "collections"}
_BENEATH = {"fnrl", "torch", "numpy", "gymnasium", "optree", "cloudpickle"}
_WITH_PLAIN_OBJECTS = {"fnrl", "torch", "gymnasium", "argparse", "types", "collections"}
_WITH_A_VALUE = {"ctypes", "multiprocessing"}
_GENERATED = {"__eq__", "__hash__", "__repr__", "__setattr__", "__delattr__", "__replace__"}
_IMMUTABLE_TYPE = 1 << 8  # the flag of a class that is written in C
_LAYERS = ("_modules", "_parameters", "_buffers")

Owner = Literal["fnrl", "user", "library"]  # of the last object on the way to a value


class Reachable:
    """A snapshot of all that the user's code among `roots` can reach. fnrl's own state is left out.

    Attributes:
        functions: the user's.
        has_users_code: whether there is any.
        is_open: whether it also reaches what cannot be looked into, such as a clock or an iterator.
    """

    def __init__(
        self, roots: Any, ignored: Collection[tuple[int, Hashable]] = (), data: Iterable[Any] = ()
    ) -> None:
        """`ignored` has the `place` of each change that does not matter. `data` is the user's."""
        self.holders, self.generators = list[Holder](), list[Holder]()
        self.functions = list[FunctionType]()
        self.has_users_code = self.is_open = False
        self._ignored, self._packages, self._idle_until = ignored, {"__main__"}, 0.0
        self._seen: dict[tuple[int, Owner], Any] = {}
        self._ways = defaultdict[int, list[Any]](list)  # to a value: entries, or else its parents
        self._pending = deque[tuple[Any, str, Owner]]([(roots, "", "fnrl")])
        self._pending += [(value, "an argument", "user") for value in data]
        while self._pending and len(self._seen) < MOST_PARTS:
            value, name, owner = self._pending.popleft()
            if (id(value), owner) not in self._seen and type(value) not in ProxyTypes:
                self._seen[id(value), owner] = self._visited = value
                with suppress(Exception):  # such as a proxy for something that has closed
                    self._visit(value, name, owner)
        for name, generator in GLOBAL_GENERATORS.items() if self.has_users_code else ():
            self._add_generator(generator, name)
        if self.holders:
            self._spare(*names_of_threads(self.functions))

    def changes(self) -> list[Change]:
        return [change for holder in self.holders for change in holder.changes()]

    def draws(self) -> list[Change]:
        return [change for holder in self.generators for change in holder.changes()]

    def may_vary(self) -> bool:
        """After the code has run: whether another run might go otherwise."""
        return self.has_users_code and bool(self.is_open or self.changes() or self.draws())

    def expect_changes(self) -> None:
        """Have `has_changed` look thoroughly next time, unless there is too much to read."""
        if sum(holder.size for holder in self.holders) <= MOST_READ:
            self._idle_until = 0.0

    def has_changed(self) -> bool:
        """For frequent use. An unexpected change to a large array may show a moment late."""
        if (start := time.perf_counter()) < self._idle_until:
            return any(holder.glance() for holder in self.holders[:NEAREST])
        if not (has_changed := bool(self.changes())):
            self._idle_until = start + IDLE * (time.perf_counter() - start)
        return has_changed

    def restore(self) -> None:
        for holder in (*self.holders, *self.generators):
            holder.restore()

    def entries(self) -> Iterator[Change]:
        """Each place that may be written to, with its value."""
        for holder in self.holders:
            for key, value in islice(holder.saved.items(), MOST_ENTERED):
                if (entry := Change(holder, key, value, value)).is_writable:
                    yield entry

    def ways_to(self, value: Any) -> list[Change]:
        """The nearest entries through which all ways to it lead, if there are such."""
        found, seen, pending = list[Change](), {id(value)}, [value]
        while pending:
            if not (ways := self._ways.get(id(pending.pop()))):
                return []
            found += [way for way in ways if isinstance(way, Change)]
            pending += [x for x in ways if not isinstance(x, Change) and id(x) not in seen]
            seen.update(map(id, ways))
        return found

    def _spare(self, shared: set[str], only_theirs: set[str]) -> None:
        """What other threads use is never written to, and is not watched if no one else uses it."""
        for holder in self.holders.copy() if shared else ():
            name = re.sub(r"\[.*", "", holder.name).rpartition(".")[2]
            if isinstance(holder, Variables):
                holder.shared, holder.loose = shared, {*holder.loose, *only_theirs}
            elif name in only_theirs:
                self.holders.remove(holder)
            elif name in shared:
                holder.shared = {WHOLE, *holder.saved}

    def _visit(self, value: Any, name: str, owner: Owner) -> None:
        if isinstance(value, GENERATORS):
            if value not in GLOBAL_GENERATORS.values():
                self._add_generator(value, f"the generator in {name}")
        elif isinstance(value, Tensor | np.ndarray):
            if owner != "fnrl" and (isinstance(value, np.ndarray) or is_plain_tensor(value)):
                self._add(Numbers(name, value), owner)
        elif isinstance(value, FunctionType):
            self._function(value, owner)
        elif isinstance(value, type):
            self._class(value, owner)
        elif isinstance(value, ModuleType):
            self._module(value, (), owner)
        elif isinstance(value, MethodType | BuiltinMethodType | MethodWrapperType):
            self._follow(getattr(value, "__func__", None), name, owner)
            self._follow(value.__self__, name, owner)
        elif isinstance(value, partial):
            self._follow(value.func, name, owner)
            inner = owner if _is_of(value.func, _BENEATH) else "user"
            given = {f"argument {place}": x for place, x in enumerate(value.args, 1)}
            for key, part in (given | value.keywords).items():
                self._follow(part, key, inner)
        elif isinstance(value, MappingProxyType):
            self._follow(gc.get_referents(value)[0], name, owner)
        elif isinstance(value, property | staticmethod | classmethod):
            self._follow(value.fget if isinstance(value, property) else value.__func__, name, owner)
        else:
            self._object(value, name, owner)

    def _object(self, value: Any, name: str, owner: Owner) -> None:
        cls = type(value)
        if self._is_users(cls, owner):
            self._follow(cls, name, owner)
            inner: Owner = "user"
        elif _is_of(cls, _WITH_PLAIN_OBJECTS) or cls.__module__ == "builtins":
            inner = owner
        elif owner == "fnrl":
            return
        else:
            inner, self.is_open = "library", True
        self.is_open |= isinstance(value, Iterator)
        if isinstance(value, dict | list | deque | set):
            self._add(Items(name, value), inner)
        elif isinstance(value, tuple | frozenset):
            for index, part in enumerate(value):
                self._follow(part, f"{name}[{index}]", inner)
        elif isinstance(value, GeneratorType) and value.gi_frame:
            for key, part in value.gi_frame.f_locals.items():
                self._follow(part, key, inner)
        attributes = object.__getattribute__(value, "__dict__") if cls.__dictoffset__ else {}
        if inner == "library" and _is_of(cls, sys.stdlib_module_names):
            # No logger, queue or connection is entered, but a cached function is.
            self._follow(attributes.get("__wrapped__") or attributes.get("func"), name, owner)
            if isinstance(value, Event):
                self._add(Slot(name, value, "_flag"), inner)
            elif _is_of(cls, _WITH_A_VALUE) and hasattr(cls, "value"):
                self._add(Slot(f"{name}.value", value, "value"), inner)
            return
        prefix = f"{cls.__name__}." if inner == "user" and owner == "fnrl" else f"{name}."
        if isinstance(value, nn.Module):
            self._layers(value, f"{cls.__name__}.", inner, owner)
        elif cls.__dictoffset__:
            self._add(Variables(prefix, attributes), inner)
        for base in cls.__mro__:
            for key, member in vars(base).items() if "__slots__" in vars(base) else ():
                if isinstance(member, MemberDescriptorType):
                    self._add(Slot(prefix + key, value, key), inner)

    def _layers(self, module: nn.Module, prefix: str, inner: Owner, owner: Owner) -> None:
        """A module that lends its code to the members does not lend them its weights."""
        attributes = vars(module)
        usual = {key for key in _attributes_of_modules() if not attributes.get(key)}
        self._add(Variables(prefix, attributes), inner, skipped={*usual, *_LAYERS})
        for key in _LAYERS:
            self._follow(attributes[key] or None, prefix + key, owner)

    def _function(self, function: FunctionType, owner: Owner) -> None:
        code, is_users = function.__code__, self._is_users(function, owner)
        inner: Owner = "user" if is_users else owner
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if is_users and name != "__class__":
                self._add(Slot(name, cell, "cell_contents"), inner)
            else:
                with suppress(ValueError):
                    self._follow(cell.cell_contents, name, "fnrl")
        if not is_users:
            self.is_open |= owner != "fnrl" and not _is_of(function, _STATELESS)
            return
        self.functions.append(function)
        variables, attributes, imports = _names_in(code)
        self.is_open |= "open" in variables
        if {"environ", "getenv"} & {*variables, *attributes}:
            texts = {step.argval for step in instructions(code) if step.opname == "LOAD_CONST"}
            keys = [text for text in texts if isinstance(text, str) and text.isidentifier()]
            self._add(Variables("$", os.environ, keys), "library")
        scope = Variables("", function.__globals__, variables)
        modules = {key for key, x in scope.saved.items() if isinstance(x, ModuleType)}
        if variables:
            self._add(scope, inner, skipped=modules)
        for module in (*map(scope.saved.get, modules), *map(sys.modules.get, imports)):
            self.is_open |= module is None
            if module is not None:
                self._module(module, attributes, inner)
        self._add(Variables(f"{function.__name__}.", vars(function)), inner)
        names = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(names, reversed(function.__defaults__ or ()), strict=False))
        for name, value in (defaults | (function.__kwdefaults__ or {})).items():
            self._follow(value, name, inner)

    def _class(self, cls: type, owner: Owner) -> None:
        if not self._is_users(cls, owner):
            self.is_open |= owner != "fnrl" and not _is_of(cls, _STATELESS)
            return
        members = vars(cls).items()
        skipped = {k for k, x in members if k.startswith(("__", "_abc_")) and not callable(x)}
        self._add(Variables(f"{cls.__name__}.", cls), "user", skipped | _GENERATED)
        for base in cls.__bases__:
            self._follow(base if self._is_users(base, "fnrl") else None, "", "fnrl")

    def _module(self, module: ModuleType, used: Collection[str], owner: Owner) -> None:
        """If it is not known which of its variables are `used`, any may be."""
        if not self._is_users(module, owner):
            self.is_open |= not _is_of(module, _STATELESS)
            return
        keys = [key for key in vars(module) if key in used]
        keys = keys or [key for key in vars(module) if not key.startswith("__")]
        self._add(Variables(f"{module.__name__}.", vars(module), keys), "user")

    def _add(self, holder: Holder, owner: Owner, skipped: Collection[Hashable] = ()) -> None:
        target = id(holder.target)
        if (target, WHOLE) in self._ignored:
            return
        holder.loose = {key for place, key in self._ignored if place == target}
        holder.is_foreign = owner == "library"
        if owner != "fnrl":
            self.holders.append(holder)
            self._ways[target] += [self._visited] * (holder.target is not self._visited)
        for key, value in islice(holder.saved.items(), MOST_ENTERED):
            if not (type(value) in _ATOMS or key is WHOLE or key in skipped or key in holder.loose):
                entry = Change(holder, key, value, value) if owner == "user" else None
                self._follow(value, holder.name_of(key), owner, entry)

    def _add_generator(self, generator: Any, name: str) -> None:
        """`vmap` itself refuses a draw from one of torch's."""
        if isinstance(generator, random.SystemRandom):
            self.is_open = True
        elif not isinstance(generator, torch.Generator):
            self.generators.append(Generator(name, generator))

    def _follow(self, value: Any, name: str, owner: Owner, entry: Change | None = None) -> None:
        if type(value) not in _ATOMS:
            self._ways[id(value)].append(entry or self._visited)
            self._pending.append((value, name, owner))

    def _is_users(self, definition: Any, owner: Owner) -> bool:
        """An installed package counts if the user gave fnrl something from it."""
        if _is_beneath(definition):
            return False
        package, file = _origin(definition)
        if owner == "fnrl":
            self._packages.add(package)
        self.has_users_code |= (is_users := package in self._packages or not is_installed(file))
        return is_users


def is_users_own(definition: Any) -> bool:
    """Of a function, a class or a module that is in no installed package."""
    return not (_is_beneath(definition) or is_installed(_origin(definition)[1]))


def _is_beneath(definition: Any) -> bool:
    """Whether it is of Python, of fnrl or of a library that fnrl is built on."""
    package, file = _origin(definition)
    is_standard = package in sys.stdlib_module_names and is_installed(file)
    return package in _BENEATH or is_standard or file == "<frozen"


@contextmanager
def leaving_no_mark(roots: Any) -> Iterator[Reachable]:
    """For a trial of the user's code. Afterwards what that can reach is as it was."""
    before = Reachable(roots)
    try:
        yield before
    finally:
        before.restore()


def line_of_change(change: Change, run: Callable[[], object]) -> str:
    """The user's line in `run` that first makes such a change, as `user_line` gives it."""
    found, running = list[str](), [""]

    def look(frame: FrameType, event: str, _: Any) -> Any:
        if found or not (line := line_of(frame)):
            return None
        if any(each.key == change.key for each in change.holder.changes()):
            found.append(running[-1])
        if event == "call":
            running.append(line)
        elif event == "return":
            running.pop()
        else:
            running[-1] = line
        return look

    debugger = sys.gettrace()
    sys.settrace(look)
    try:
        with suppress(Exception):
            run()
    finally:
        sys.settrace(debugger)
    return found[0] if found else ""


@cache
def _names_in(code: CodeType) -> tuple[list[str], set[str], set[str]]:
    """The globals, the attributes and the imported modules of it and the functions within it."""
    steps = list(instructions(code))
    variables = {step.argval for step in steps if step.opname.endswith("_GLOBAL")}
    attributes = {s.argval for s in steps if s.opname.endswith(("_ATTR", "_METHOD", "_FROM"))}
    return sorted(variables), attributes, {s.argval for s in steps if s.opname == "IMPORT_NAME"}


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """With those of the functions within it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from instructions(constant)


@cache
def _attributes_of_modules() -> list[str]:
    return [key for key in vars(nn.Module()) if key.startswith("_")]


def _origin(definition: Any) -> tuple[str, str]:
    """Its package and its file. One of a script or a notebook may have no file."""
    if isinstance(definition, FunctionType):  # `functools.wraps` copies `__module__`
        space = definition.__globals__
    elif isinstance(definition, ModuleType):
        space = vars(definition)
    else:
        name = str(getattr(definition, "__module__", ""))
        if isinstance(definition, type) and definition.__flags__ & _IMMUTABLE_TYPE:
            return name.partition(".")[0], "<frozen"
        if name in ("abc", "types") and not hasattr(sys.modules[name], definition.__name__):
            name = "__main__"  # they only made it, as `make_dataclass` does
        space = vars(sys.modules[name]) if name in sys.modules else {"__name__": name}
    package = str(space.get("__name__")).partition(".")[0]
    is_built_in = package in sys.builtin_module_names and package != "__main__"
    return package, "<frozen" if is_built_in else str(space.get("__file__") or "")


def _is_of(definition: Any, packages: Collection[str]) -> bool:
    return _origin(definition)[0] in packages
