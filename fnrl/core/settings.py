"""Declaring and checking settings.

A swept setting is a number that enters kernels as a tensor: it may differ between members and
never causes a compilation. Every other setting is static, and changes the graph or the loop.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import MISSING, Field, dataclass, field, fields, is_dataclass, replace
from functools import cache
from inspect import getattr_static, ismemberdescriptor, signature
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np

from fnrl.core.errors import FnrlError
from fnrl.core.losses import declarable, declared_settings, refuse_lost_defaults, settings_taken
from fnrl.core.setting_hints import unknown_setting
from fnrl.core.user_code import is_fnrls

MAX_LAYERS = 64
MAX_WIDTH = 65_536


class Rule(NamedTuple):
    """What a setting accepts, in words and as a test, and the form in which it is kept.

    With `loss_inputs`, the setting's `function` takes those, and may then ask for settings.
    """

    expects: str
    accepts: Callable[[Any], bool]
    convert: Callable[[Any], Any] = lambda value: value
    optional: bool = False
    swept: bool = False
    loss_inputs: tuple[str, ...] | None = None
    function: Callable[[Any], Any] = lambda value: value

    def check(self, name: str, value: Any) -> Any:
        if value is None and self.optional:
            return None
        if not self.accepts(value):
            or_none = ", or None" if self.optional else ""
            raise FnrlError(f"{name} must be {self.expects}{or_none}; got {value!r}")
        return self.convert(value)

    def field(self, default: Any) -> Any:
        rule = self._replace(optional=self.optional or default is None)
        return field(default=default, metadata={"rule": rule})


def _is_number(value: Any) -> bool:
    is_real = isinstance(value, Real) and not isinstance(value, bool)
    return is_real and abs(value) < math.inf


def number_rule(low: float = -math.inf, high: float = math.inf) -> Rule:
    span = f" from {low:g} to {high:g}" if high < math.inf else f" of at least {low:g}"
    expects = "a finite number" + (span if low > -math.inf else "")
    return Rule(expects, lambda value: _is_number(value) and low <= value <= high, float)


def count_rule(low: int, high: int) -> Rule:
    return Rule(
        f"a whole number from {low:,} to {high:,}",
        lambda value: _is_number(value) and value == int(value) and low <= value <= high,
        int,
    )


def swept(
    default: float | None, low: float = 0.0, high: float = math.inf, *, optional: bool = False
) -> Any:
    """A number that may differ between members. None, where allowed, is a static choice."""
    return number_rule(low, high)._replace(swept=True, optional=optional).field(default)


def positive(default: float | None) -> Any:
    """A swept setting that must be above zero."""
    rule = Rule("a number above 0", lambda value: _is_number(value) and value > 0, float)
    return rule._replace(swept=True).field(default)


def number(default: float | None, low: float = -math.inf, high: float = math.inf) -> Any:
    """A static number."""
    return number_rule(low, high).field(default)


def count(default: int | None, low: int = 1, high: int = 10**8) -> Any:
    """A static whole number."""
    return count_rule(low, high).field(default)


def flag(default: bool) -> Any:
    """A static switch."""
    return Rule("True or False", lambda value: isinstance(value, bool | np.bool_), bool).field(
        default
    )


def choice(default: str, *others: str, or_function: bool = False) -> Any:
    """One of some names, in any letter case; or, if `or_function`, the user's own function."""
    options = (default, *(other for other in others if other != default))

    def accepts(value: Any) -> bool:
        return (
            value.lower() in options if isinstance(value, str) else or_function and callable(value)
        )

    expects = "one of " + ", ".join(options) + (", or a function" if or_function else "")
    return Rule(expects, accepts, lambda v: v.lower() if isinstance(v, str) else v).field(default)


def widths(default: tuple[int, ...]) -> Any:
    """The sizes of hidden layers."""
    width = count_rule(1, MAX_WIDTH)
    return Rule(
        f"a list of up to {MAX_LAYERS} layer widths from 1 to {MAX_WIDTH:,}, such as [64, 64]",
        lambda value: (
            isinstance(value, list | tuple)
            and len(value) <= MAX_LAYERS
            and all(map(width.accepts, value))
        ),
        lambda value: tuple(map(int, value)),
    ).field(default)


def function(default: Callable[..., Any] | None = None) -> Any:
    """A user's function."""
    return Rule("a function", callable).field(default)


def loss(default: Callable[..., Any], inputs: int = 2) -> Any:
    """A loss of `inputs` tensors, which may ask for settings as `fnrl.core.losses` describes."""
    names = (*signature(default).parameters, *[""] * inputs)[:inputs]
    return Rule("a function", callable, loss_inputs=names).field(default)


def function_of(*inputs: str) -> Any:
    """A user's function of `inputs`, which may ask for settings as a loss does."""
    return Rule(f"a function of ({', '.join(inputs)})", callable, loss_inputs=inputs).field(None)


def added(setting: Any) -> Any:
    """A setting that a built-in class gained after its release. None means what it did before.

    It gives way to a user's field, method or loss keyword of the same name, so built-in code
    reads it by `added_value`. It has no `repr`, which is part of the hash of a user's subclass.
    """
    rule = setting.metadata["rule"]._replace(optional=True)
    return field(default=None, repr=False, metadata={"rule": rule, "added": True})


def added_value(algo: Any, name: str) -> Any:
    kind: Any = type(algo)
    return getattr(algo, name) if name in _added_names(kind)[0] else None


@cache
def _added_names(cls: Any) -> tuple[set[str], set[str]]:
    """The `added` settings that `cls` has, and those whose names it uses for something else."""
    bases = [base for base in cls.__mro__ if is_fnrls(base) and is_dataclass(base)]
    names = {entry.name for base in bases for entry in fields(base) if "added" in entry.metadata}
    own = [vars(base) for base in cls.__mro__ if not is_fnrls(base)]
    taken = {name for name in names if any(name in each for each in own)}
    taken |= {entry.name for entry in fields(cls) if "added" not in entry.metadata} & names
    return names - taken, taken


def _setting_fields(cls: Any, base: Any = None) -> list[Field[Any]]:
    """The fields of `cls`, or of one of its bases, less those that have given way."""
    taken = _added_names(cls)[1]
    return [f for f in fields(base or cls) if not ("added" in f.metadata and f.name in taken)]


@dataclass(frozen=True, kw_only=True)
class Configurable:
    """A frozen dataclass whose fields are checked settings. A plain field is static."""

    # Values given to the settings that the losses declare. Set them through `replace`.
    _loss_settings: tuple[tuple[str, float], ...] = field(default=(), repr=False)

    def __new__(cls, *_: Any, **settings: Any) -> Self:
        names = [entry.name for entry in fields(cls)]
        for name in settings:
            if name not in names:
                raise unknown_setting(name, [n for n in names if n[0] != "_"], cls.__name__)
        return super().__new__(cls)

    def __init_subclass__(cls, **keywords: Any) -> None:
        """`__init__` sets every field, which must not fail on a user's property of that name."""
        super().__init_subclass__(**keywords)
        for entry in fields(cls):
            own = getattr_static(cls, entry.name, None)
            if "added" in entry.metadata and isinstance(own, property) and not own.fset:
                setattr(cls, entry.name, own.setter(lambda *_: None))

    def __post_init__(self) -> None:
        for entry in set(fields(self)) - set(_setting_fields(type(self))):
            vars(self).pop(entry.name, None)  # it would hide the user's method
        for name, rule in self._rules().items():
            object.__setattr__(self, name, rule.check(name, getattr(self, name)))
        declared = self._declared_by_losses()
        given = {n: number_rule().check(n, v) for n, v in self._loss_settings if n in declared}
        object.__setattr__(self, "_loss_settings", tuple(sorted({**declared, **given}.items())))
        self.check_settings()

    def check_settings(self) -> None:
        """Refuse combinations of settings. Each one is already known to be valid alone."""

    def settings(self) -> dict[str, Any]:
        """Every setting by name, including those that the losses declare."""
        own = {entry.name: getattr(self, entry.name) for entry in _setting_fields(type(self))}
        declared = dict(own.pop("_loss_settings"))
        return own | declared

    def swept_settings(self) -> dict[str, float]:
        return self._own_swept() | dict(self._loss_settings)

    def static_settings(self) -> dict[str, Any]:
        """Members can be trained in one batched call when these are equal."""
        swept_names = self.swept_settings()
        return {name: value for name, value in self.settings().items() if name not in swept_names}

    def replace(self, **settings: Any) -> Self:
        """A copy with other values, for any of `settings()`."""
        kind: Any = type(self)
        names = {entry.name for entry in _setting_fields(kind)}
        if later := _added_names(kind)[0] & settings.keys():  # a loss may declare one of them
            for _, function, inputs in self._functions(settings):
                names -= later & declarable(function, inputs).keys()
        others = {name: settings.pop(name) for name in list(settings) if name not in names}
        changed = replace(self, _loss_settings=(*self._loss_settings, *others.items()), **settings)
        for name in others:
            if name not in changed.settings():
                raise unknown_setting(name, changed.settings(), type(self).__name__)
        return changed

    @classmethod
    @cache
    def _rules(cls) -> dict[str, Rule]:
        """A field that a subclass gives a plain default keeps the rule that it inherits."""
        defaults = {entry.name: entry.default for entry in _setting_fields(cls)}
        for name in dir(cls):
            value = getattr_static(cls, name, None)
            # `in` tries equality too, which a class that has been sent to a worker needs.
            replaced = defaults.get(name, MISSING) is not MISSING and value not in [defaults[name]]
            if (replaced and not ismemberdescriptor(value)) or isinstance(value, Field):
                raise FnrlError(
                    f"{cls.__name__}.{name} would be ignored; give it a type annotation, and "
                    "decorate the class with @dataclass(frozen=True, kw_only=True)"
                )
        return {
            entry.name: entry.metadata["rule"]
            for base in filter(is_dataclass, reversed(cls.__mro__))
            for entry in _setting_fields(cls, base)
            if "rule" in entry.metadata
        }

    def _own_swept(self) -> dict[str, float]:
        values = {name: getattr(self, name) for name, rule in self._rules().items() if rule.swept}
        return {name: value for name, value in values.items() if value is not None}

    def _functions(self, changes: dict[str, Any]) -> Iterator[tuple[str, Any, tuple[str, ...]]]:
        """Each setting that may ask for others, after `changes`: name, function and inputs."""
        for name, rule in self._rules().items():
            value = changes.get(name, getattr(self, name))
            if rule.loss_inputs is not None and rule.accepts(value):
                yield name, rule.function(value), rule.loss_inputs

    def _declared_by_losses(self) -> dict[str, float]:
        own = self._own_swept()
        losses = list(self._functions({}))
        declared: dict[str, float] = {}
        for each in losses:
            declared |= declared_settings(*each, own)
        for entry in fields(self):
            gives_way = "added" in entry.metadata and added_value(self, entry.name) is None
            if entry.name in declared and not gives_way:
                raise FnrlError(
                    f"a loss declares {entry.name!r}, which is a static or unset setting of "
                    f"{type(self).__name__}; rename the parameter"
                )
        defaults = {entry.name: entry.default for entry in fields(self) if entry.name in own}
        for each in losses:
            refuse_lost_defaults(*each, defaults | declared)
        return declared


def setting_names(algo: Configurable, changes: dict[str, Any]) -> set[str]:
    """Those that `algo` would have after `changes`, which may bring functions that declare more."""
    kind: Any = type(algo)
    names = {entry.name for entry in _setting_fields(kind)} - {"_loss_settings"}
    return names.union(*(declarable(f, inputs) for _, f, inputs in algo._functions(changes)))


def refuse_unused(algo: Configurable, reason: str, *names: str) -> None:
    """Raise if one of `names` is not at its default. `reason` follows "has no effect"."""
    for entry in fields(algo):
        if entry.name in names and getattr(algo, entry.name) != entry.default:
            raise FnrlError(f"{entry.name} has no effect {reason}; leave it at its default")


def warn_unused(algo: Configurable, reason: str, *names: str) -> None:
    """The same as a warning, unless a user's class or function may have a use for the setting."""
    if not is_fnrls(type(algo)):
        return
    taken = set().union(*(settings_taken(f, len(inputs)) for _, f, inputs in algo._functions({})))
    for entry in fields(algo):
        if entry.name in {*names} - taken and getattr(algo, entry.name) != entry.default:
            warnings.warn(f"{entry.name} has no effect {reason}", RuntimeWarning, stacklevel=1)


def why_unused(algo: Configurable, name: str) -> str | None:
    """What `warn_unused` says of that setting, as far as the other settings decide it."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        algo.check_settings()
    messages = (str(each.message) for each in caught or ())
    return next((text for text in messages if text.startswith(f"{name} has no effect")), None)
