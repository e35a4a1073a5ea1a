"""A digest of the user's functions, and of the plain data that they are given.

A function that names a part, as in `args.beta` or `CONFIG["beta"]`, is given that part.
What the code has changed counts by its first value.
"""

import hashlib
import marshal
import os
import re
from array import array
from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import MISSING
from datetime import date, timedelta
from enum import Enum
from functools import cached_property, partial
from numbers import Number
from pathlib import Path, PurePath
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, registry, spaces
from torch import Tensor, nn

from fnrl.core.secrets import is_secret
from fnrl.experiment.store.evidence.configs import is_config, keys_read, parameter_of
from fnrl.experiment.store.evidence.data_files import Input, named_file, read_by
from fnrl.experiment.store.evidence.first_values import first_entries, first_whole, is_table
from fnrl.experiment.store.evidence.ownership import file_of, imported, is_users, module_of, unbound
from fnrl.experiment.store.evidence.scopes import Scope, closure_of, holder_of, parts_of, scope_of
from fnrl.experiment.store.evidence.syntax import CLASS, Access, Step, Syntax, syntax_of

_CONTAINERS = (list, dict, set, deque, np.ndarray)
_READERS = {"environ", "getenv", "expandvars"}
# These variables say where a job runs, and differ between harmless reruns.
_OF_THE_JOB = re.compile(
    r"SLURM_(?!ARRAY_TASK_ID$|PROCID$).*|(PBS|LSB)_JOBID|JOB_ID|HOSTNAME|HOME|USER|LOGNAME|PWD"
    r"|(PYTHON|LD_LIBRARY_)?PATH|TMP(DIR)?|TEMP|DISPLAY|TERM|CUDA_VISIBLE_DEVICES|\w+_NUM_THREADS"
    r"|MUJOCO_GL|SDL_\w+|WANDB_\w+|_"
)
DEEPEST, LONG = 40, 1000
_PLAIN = (type(None), int, float, Number, bytes, bytearray, array, range, slice, date, timedelta)


class Config(NamedTuple):
    """It counts for the value `root`. The code names it, or it is `passed` to a callee's place."""

    root: int
    access: Access
    value: Any
    passed: tuple[Any, int | str] | None = None


def _only_set(cls: type) -> set[Hashable]:
    """The class attributes that its methods set and never read, such as a last input."""
    syntaxes = [syntax_of(x) for x in vars(cls).values() if isinstance(x, FunctionType)]
    writes = (write for syntax in syntaxes for write in syntax.writes)
    names = {w.steps[0].key for w in writes if w.name == cls.__name__ and len(w.steps) == 1}
    return names.difference(*({*x.uses, *x.strings} for x in syntaxes))


class Walk:
    """One pass over all that some values lead to.

    Attributes:
        pieces: for each value, some digests. A definition counts for the first that leads to it.
        labelled: for each value, the digests of the functions and the data in it that have names.
        holders: by id, the containers and objects that the code might change.
        functions: the user's.
        named: the files that they or their data name.
        outputs: the files that they say they write.
        read: what those functions have been seen to read.
    """

    def __init__(self, values: Sequence[Any], *, hashes_arrays: bool = True) -> None:
        """The first value is what the user gave."""
        given, self._hashes_arrays = unbound(values[0]), hashes_arrays
        self._given, self._home = module_of(given), Path(file_of(given)).absolute().parent
        self.labelled = [defaultdict[str, list[str]](list) for _ in values]
        self.holders, self.named = dict[int, Any](), set[Path]()
        self._known: dict[int, tuple[Any, str]] = {}
        self._pending, self._depth, self._texts = deque[FunctionType | type](), 0, set[str]()
        self.functions, self._classes = dict[FunctionType, Syntax](), list[type]()
        self.outputs, self.read = set[Path | None](), set[Input]()
        self._configs: list[Config] = []
        self._keys: dict[tuple[int, str], set[Hashable] | None] = {}
        self.pieces: list[list[str]] = [[] for _ in values]
        for root, value in enumerate(values):
            self._root = root
            self._add(self._value(value))
        self._add_configs()
        self._add_variables()

    def _add(self, digest: str) -> None:
        """With the definitions that it has led to."""
        pieces = self.pieces[self._root]
        pieces.append(digest)
        while self._pending:
            code = self._pending.popleft()
            pieces.append(self._class(code) if isinstance(code, type) else self._function(code))

    def _add_configs(self) -> None:
        """An entry may lead to more code, which may read more entries."""
        added, size = set[tuple[int, str]](), -1
        while size != (size := len(self.functions) + len(self._classes)):
            self._keys.clear()
            for number, config in enumerate(self._configs):
                self._root = config.root
                for label, digest in self._entries_read(config):
                    if digest and (number, digest) not in added:
                        added.add((number, digest))
                        self._add(self._label(label, digest))

    def _entries_read(self, config: Config) -> Iterator[tuple[str, str]]:
        _, (start, steps), value, passed = config
        last = str(steps[-1].key) if steps else start
        name = parameter_of(*passed, self.functions) if passed else last
        if name and (id(value), name) not in self._keys:
            self._keys[id(value), name] = keys_read(value, name, self.functions, self._classes)
        if (keys := self._keys[id(value), name] if name else None) is None:
            yield str(config.access), hashed(name or "", self._value(value))
            return
        self.holders[id(value)], parts = value, parts_of(value, self._given) or {}
        for key in sorted((key for key in keys if key in parts), key=repr):
            label = Access(start, (*steps, Step(key, not isinstance(value, dict))))
            digest = self._part(value, key, parts[key])
            yield str(label), digest and hashed(name or "", repr(key), digest)

    def _partial(self, value: partial[Any]) -> str:
        pieces = [self._value(value.func)]
        given: list[tuple[Any, Any]] = [*enumerate(value.args), *sorted(value.keywords.items())]
        for place, part in given:
            access = Access(place if isinstance(place, str) else f"argument {place + 1}")
            if is_config(part) and not is_secret(place, part):
                self._configs.append(Config(self._root, access, part, (value.func, place)))
            elif digest := self._part(value.keywords, place, part):
                pieces += [access.name, self._label(access.name, digest)]
        return hashed(*pieces)

    def _add_variables(self) -> None:
        syntaxes = self.functions.values()
        if any(_READERS.intersection(syntax.uses or syntax.strings) for syntax in syntaxes):
            self._root, self.holders[id(os.environ)] = 0, os.environ
            keys = {str(step.key) for x in syntaxes for read in x.reads for step in read.steps}
            for name, text in _variables_named(self._texts | keys).items():
                self._add(hashed(name, self._label(f"${name}", self._text(text))))

    def _add_registered(self, env_id: str) -> None:
        """The user's own code behind an id, which `gymnasium.make` would build."""
        entry: Any = (spec := registry.get(env_id)) and spec.entry_point
        if isinstance(entry, str):
            module, _, name = entry.partition(":")
            entry = getattr(imported(module, None, None), name, None)
        if spec and entry and is_users(unbound(entry)):
            digest = self._all([entry, spec.kwargs, spec.max_episode_steps])
            self.pieces[self._root].append(self._label(env_id, digest))

    def _class(self, cls: type) -> str:
        unread = _only_set(cls)
        parts = {k: x for k, x in (parts_of(cls, self._given) or {}).items() if k not in unread}
        self._classes.append(cls)
        self.holders[id(cls)] = cls
        entries = vars(cls).get("__dataclass_fields__", {}).values()
        factories = [e.default_factory for e in entries if e.default_factory is not MISSING]
        bases = self._all([*cls.__bases__, *factories])
        return hashed(bases, self._parts(cls, parts, f"{cls.__name__}."))

    def _function(self, function: FunctionType) -> str:
        syntax, code = syntax_of(function), function.__code__
        self._home = Path(code.co_filename).absolute().parent
        self.functions[function] = syntax
        self.read |= read_by(code)
        self.holders[id(function.__globals__)] = function.__globals__
        for text in syntax.strings:
            self._text(text)
        scope = scope_of(function, syntax)
        for path in syntax.outputs:
            if isinstance(path, Access) and path.name in scope:
                path = str(self._reached(*scope[path.name], path.steps)[2])
            if isinstance(path, str):
                self.outputs.add(named_file(path, self._home))
        names = code.co_varnames[: code.co_argcount][::-1]
        defaults = dict(zip(names, (function.__defaults__ or ())[::-1], strict=False))
        defaults |= function.__kwdefaults__ or {}
        title = code.co_qualname.replace(".<locals>", "")
        pieces = [self._label(title, syntax.text), self._parts(function, defaults, "")]
        writes = [a for a in syntax.writes if a.name in scope and not self._is_blind(a, scope)]
        for access in (a for a in dict.fromkeys(syntax.reads + writes) if a.name in scope):
            for steps in self._ways(access, scope[access.name][2], syntax):
                pieces.append(self._read(Access(access.name, steps), scope, syntax))
        return hashed(*filter(None, pieces))

    def _read(self, access: Access, scope: Scope, syntax: Syntax) -> str:
        holder, key, value, count = self._reached(*scope[access.name], access.steps)
        access = Access(access.name, access.steps[:count])
        is_followed = syntax.has_source and all(step.is_attribute for step in access.steps)
        if is_followed and is_config(value) and not is_secret(key, value):
            self.holders[id(holder)] = holder
            self._configs.append(Config(self._root, access, value))
            return ""
        digest = self._part(holder, key, value)
        is_code = isinstance(value, type | FunctionType | ModuleType)
        return digest if is_code else self._label(str(access), digest)

    def _is_blind(self, write: Access, scope: Scope) -> bool:
        """Whether it runs no code of the object that it writes to, as `LOG.append(x)` does not."""
        *steps, last = write.steps
        *_, value, count = self._reached(*scope[write.name], steps)
        if isinstance(value, _CONTAINERS):
            return not is_users(type(value))
        is_descriptor = hasattr(getattr(type(value), str(last.key), 0), "__get__")
        is_plain = last.is_attribute and not is_descriptor
        return count == len(steps) and is_plain and not callable(getattr(value, str(last.key), 0))

    def _ways(self, access: Access, value: Any, syntax: Syntax) -> list[tuple[Step, ...]]:
        """With no source, it is taken to read the parts whose names it mentions."""
        parts = None if syntax.has_source else parts_of(value, self._given)
        words = [word for word in syntax.strings if word in (parts or ())]
        ways: list[tuple[Step, ...]] = [(Step(word, True),) for word in words]
        return ways if ways and not callable(value) else [access.steps]

    def _reached(
        self, holder: Any, key: Hashable, value: Any, steps: Sequence[Step]
    ) -> tuple[Any, Hashable, Any, int]:
        """The last place that `steps` name, its value, and how many of them lead there."""
        for count, step in enumerate(steps):
            self.holders[id(holder)] = holder
            if is_secret(key, value):
                return holder, key, value, count
            if step.key == CLASS:
                holder, key, value = value, CLASS, value if isinstance(value, type) else type(value)
                continue
            owner = holder_of(value, step, self._given)
            if owner is None:
                return holder, key, value, count
            holder, key, value = owner[0], step.key, owner[1]
        return holder, key, value, len(steps)

    def _label(self, name: str, digest: str) -> str:
        if digest:
            self.labelled[self._root][name].append(digest)
        return digest

    def _value(self, value: Any) -> str:
        if isinstance(value, Enum):
            return hashed(value.name, self._value(value.value))
        if isinstance(value, np.generic):
            return repr(value.item())
        if isinstance(value, _PLAIN):
            return repr(value)
        if isinstance(value, str | PurePath):
            return self._text(str(value))
        if self._depth > DEEPEST:
            return type(value).__name__
        if id(value) not in self._known:
            self._known[id(value)] = value, type(value).__name__
            self._depth += 1
            with suppress(Exception):  # such as a proxy for something that has closed
                self._known[id(value)] = value, self._compound(value)
            self._depth -= 1
        return self._known[id(value)][1]

    def _text(self, text: str) -> str:
        """A path counts by what is there, or from the code's own directory, since both may move."""
        if file := named_file(text, self._home):
            self.named.add(file)
        if text not in self._texts:
            self._texts.add(text)
            self._add_registered(text)
        if text.startswith("/") and Path(text).is_relative_to(self._home.parent):
            return repr(os.path.relpath(text, self._home))
        return repr(text)

    def _compound(self, value: Any) -> str:
        if isinstance(value, type | FunctionType):
            return self._definition(value)
        if isinstance(value, partial):
            return self._partial(value)
        if isinstance(value, MethodType):
            return self._all([value.__func__, value.__self__])
        if isinstance(value, staticmethod | classmethod):
            return self._value(value.__func__)
        if isinstance(value, property | cached_property):
            return self._all(getattr(value, name, None) for name in ("func", "fget", "fset"))
        if (contents := self._contents(first_whole(value))) is not None:
            self.holders[id(value)] = value
            return hashed(contents, self._users_class(value))
        if callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):
            return hashed(self._value(value.__wrapped__), self._users_class(value))
        parts = parts_of(value, self._given)
        if isinstance(value, ModuleType):
            return self._parts(vars(value), parts) if parts else value.__name__.partition(".")[0]
        if parts is not None:
            self.holders[id(value)] = value
        if isinstance(value, Mapping) and parts is not None:
            return hashed(self._parts(value, parts), self._users_class(value))
        owner = f"{type(value).__name__}."
        pieces = [self._value(type(value)), self._parts(value, parts or {}, owner)]
        if isinstance(value, nn.Module):
            pieces.append(self._all(value.children()))
            pieces.append(self._all(value.state_dict(keep_vars=True).values()))
        return hashed(*pieces)

    def _contents(self, value: Any) -> str | None:
        """Of a collection that has no named parts."""
        if isinstance(value, list | tuple | dict) and len(value) > LONG:
            with suppress(ValueError):  # far quicker, if it holds only built-in types
                first: Any = first_entries(value) if isinstance(value, dict) else value
                return hashlib.sha256(marshal.dumps(first, 2)).hexdigest()
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            return self._parts(value, value._asdict())
        if isinstance(value, list | tuple | deque):
            return self._all(value)
        if isinstance(value, set | frozenset):
            return hashed(*sorted(map(self._value, value)))
        is_numeric = type(value) is np.ndarray and not value.dtype.hasobject
        if not self._hashes_arrays and (is_numeric or isinstance(value, Tensor) or is_table(value)):
            return ""
        if isinstance(value, Tensor):
            dense = value.detach().cpu().to_dense()
            return self._contents((dense.double() if dense.is_floating_point() else dense).numpy())
        if isinstance(value, np.memmap) and value.filename:
            return self._all([value.shape, value.offset, Path(value.filename)])
        if isinstance(value, np.ndarray):
            if value.dtype.hasobject:
                return self._contents(value.ravel().tolist())
            data = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
            return f"{value.shape} {hashlib.sha256(data.data).hexdigest()}"
        if isinstance(value, spaces.Box):
            return self._all([value.low, value.high])
        if isinstance(value, Space) and not is_users(type(value)):
            return self._all(getattr(value, n, None) for n in ("n", "nvec", "start", "spaces"))
        if is_table(value):
            table = value.to_frame() if value.ndim == 1 else value
            columns = [(name, x.to_numpy()) for name, x in table.items()]
            return self._all([value.index.to_numpy(), columns])
        return None

    def _all(self, values: Iterable[Any]) -> str:
        return hashed(*map(self._value, values))

    def _users_class(self, value: Any) -> str:
        return self._value(type(value)) if is_users(type(value), self._given) else ""

    def _parts(self, holder: Any, parts: Mapping[Any, Any], owner: str | None = None) -> str:
        """With an `owner`, they are labelled."""
        keys = sorted(((self._value(key), key) for key in list(parts)), key=lambda pair: pair[0])
        pieces = []
        for text, key in keys:
            if digest := self._part(holder, key, parts[key]):
                pieces.append(text + digest)
                if owner is not None and not callable(parts[key]):
                    self._label(f"{owner}{key}", digest)
        return hashed(*pieces)

    def _part(self, holder: Any, key: Hashable, value: Any) -> str:
        """Empty for secrets."""
        self.holders[id(holder)] = holder
        is_code = isinstance(value, type | FunctionType)
        return "" if is_secret(key, value) and not is_code else self._value(value)

    def _definition(self, value: type | FunctionType) -> str:
        if is_users(value, self._given):
            self._pending.append(value)
        elif isinstance(value, FunctionType):  # a decorator's, or one that a library has built
            if "__wrapped__" in vars(value):
                return self._value(vars(value)["__wrapped__"])
            if closure := closure_of(value):
                return hashed(value.__name__, self._all(closure.values()))
        return value.__name__


def _variables_named(texts: Collection[str]) -> dict[str, str]:
    """Of the environment: in full, after a `$`, or by a beginning, as in `f"GAME_{name}"`."""
    names = {*texts, *(n for text in texts if "$" in text for n in re.findall(r"\$\{?(\w+)", text))}
    starts = tuple(text for text in texts if len(text) > 2 and text.endswith("_"))
    return {
        name: value
        for name, value in sorted(first_entries(os.environ).items())
        if (name in names or name.startswith(starts))
        and not (_OF_THE_JOB.fullmatch(name) or is_secret(name, value))
    }


def hashed(*pieces: str) -> str:
    return hashlib.sha256("\0".join(pieces).encode(errors="backslashreplace")).hexdigest()[:16]
