"""Refuses settings that were changed, and that training would ignore."""

import warnings
from collections import defaultdict
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fnrl.algorithms.base import Algorithm
from fnrl.algorithms.presets import given_by_preset
from fnrl.core.errors import FnrlError
from fnrl.core.setting_docs import setting_docs
from fnrl.core.settings import changed_settings
from fnrl.core.spaces import one_line
from fnrl.core.user_code import is_fnrls
from fnrl.engine.phase import Untraceable
from fnrl.envs.generators import generators_kept
from fnrl.experiment.plan.planning import Plan
from fnrl.experiment.plan.sweep import Configuration, Sweep, scheduled
from fnrl.nets.module import refuse_shared_draws, refuse_shared_modules
from fnrl.training.dry_run import SMALL, Usage, capped, dry_run
from fnrl.training.impurity import refuse_impure, refuse_impure_envs
from fnrl.training.sources import Sources, by_task, first_state

_OFF = {"encoder": None, "memory": None, "prioritized": False}
_BUILT_IN: dict[str, Usage] = {}  # the user's code may change between calls, so it is not kept


@dataclass(eq=False)
class _Form:
    """What the configurations that may share a shard have in common."""

    algo: Algorithm
    env: Sources

    @cached_property
    def usage(self) -> Usage | None:
        """None if the code fails. Training will then say why, with the real sizes and data."""
        try:
            return usage_of(self.algo, self.env)
        except Untraceable:
            raise
        except Exception as error:
            if not is_fnrls(type(self.algo)):
                _refuse_unready(self.algo, self.env, error)
            warnings.warn(
                f"{type(self.algo).__name__} fails on made-up steps ({one_line(error):.200}), so "
                "it is not known whether it uses each setting",
                RuntimeWarning,
                stacklevel=1,
            )
            return None

    def uses(self, name: str) -> bool:
        """A setting of the user's own may be meant for a metric alone."""
        if self.usage is None or name in self.usage.used:
            return True
        bases = filter(is_fnrls, type(self.algo).__mro__)
        return name in self.usage.reported and not any(hasattr(base, name) for base in bases)


def usage_of(algo: Algorithm, env: Sources) -> Usage:
    algo = scheduled(algo, 1)
    with suppress(Exception):  # the small sizes may not suit it
        if (key := _built_in_key(small := capped(algo, SMALL), env)) is None:
            return dry_run(small, env)
        if key not in _BUILT_IN:
            _BUILT_IN[key] = dry_run(small, env)
        return _BUILT_IN[key]
    return dry_run(algo, env)


def _refuse_unready(algo: Algorithm, env: Sources, error: Exception) -> None:
    """An update that knows nothing of a part may fail on it, as on an encoder's other size."""
    for name in sorted(_OFF.keys() & changed_settings(algo).keys()):
        try:
            usage_of(algo.replace(**{name: _OFF[name]}), env)
        except Exception:
            continue
        raise FnrlError(
            f"{type(algo).__name__} fails with {name} and not without it: {one_line(error):.300}; "
            f"drop {name}, or use it in the update as the built-in algorithms do"
        ) from error


def _built_in_key(algo: Algorithm, env: Sources) -> str | None:
    static = algo.static_settings()
    plain = (str, int, float, tuple, type(None))
    if is_fnrls(type(algo)) and all(isinstance(x, plain) or is_fnrls(x) for x in static.values()):
        envs = [
            (x.id, x.kwargs, x.observation_space, x.action_space) for x in by_task(env).values()
        ]
        return repr((type(algo), static, [*algo.swept_settings()], envs))
    return None


def refuse_ignored_in(plan: Plan) -> None:
    """What the run already holds may go on as it is."""
    if not plan.sweep.is_drawn:
        indices = enumerate(plan.named.algos)
        stored = {place for place, index in indices if index < plan.first_new}
        refuse_ignored(plan.sweep, stored, bool(plan.manifest.options.compile))


def refuse_ignored_by(algo: Algorithm, *envs: Sources) -> None:
    named = {str(number): env for number, env in enumerate(envs)}
    refuse_ignored(Sweep([Configuration("", name, {}, algo) for name in named], named))


def refuse_ignored(sweep: Sweep, stored: Container[int] = (), is_compiled: bool = False) -> None:
    """A setting passes if it is used in any of a variant's configurations that change it.

    For a key of the grid, any variant of the same class will do, since the others are controls.
    The configurations at the places in `stored` are never refused.
    """
    known: list[tuple[Any, _Form]] = []

    def form_of(algo: Algorithm, env: str) -> _Form:
        key = env, type(algo), algo.static_settings(), algo.swept_settings().keys()
        if (form := next((form for other, form in known if other == key), None)) is None:
            known.append((key, form := _Form(algo, sweep.envs[env])))
        return form

    candidates: dict[Any, dict[_Form, None]] = defaultdict(dict)
    changers: dict[Any, Configuration] = {}
    shard_mates: dict[_Form, list[Configuration]] = defaultdict(list)
    for place, c in enumerate(sweep.configurations):
        form = form_of(c.algo, c.env)
        for name, algo in _changes(c):
            change = name, type(algo) if name in c.point else c.variant
            candidates[change][form if algo is c.algo else form_of(algo, c.env)] = None
            if place not in stored:
                changers.setdefault(change, c)
        if place not in stored:
            shard_mates[form].append(c)

    ignored: dict[str, dict[str, _Form]] = defaultdict(dict)
    for change, c in changers.items():
        name, forms = change[0], candidates[change]
        if not any(form.uses(name) for form in forms) and (
            name in c.point or name not in given_by_preset(c.algo)
        ):
            ignored[c.variant][name] = next(iter(forms))
    if ignored:
        raise FnrlError("\n".join(_refusal(*pair, sweep) for pair in ignored.items()))
    if is_compiled and shard_mates:
        refuse_impure_envs(sweep.envs)
    for form, mates in shard_mates.items():
        _refuse_reading_from_self(form, mates)
        may_be_stale = is_compiled and not is_fnrls(type(form.algo).run_update)
        if may_be_stale and form.usage and form.usage.stale_use:
            raise FnrlError(form.usage.stale_use)
        if _built_in_key(form.algo, form.env) is None:
            if form.usage and form.usage.may_vary:
                refuse_impure(capped(scheduled(form.algo, 1), SMALL), form.env, is_compiled)
            with generators_kept():
                refuse_shared_modules(state := first_state(form.algo, 0, form.env))
                refuse_shared_draws(state)


def _changes(c: Configuration) -> Iterator[tuple[str, Algorithm]]:
    """Each changed setting, and an algorithm that shows whether it matters."""
    rules = c.algo._rules()
    for name, value in changed_settings(c.algo).items():
        is_off = value is None and name in rules and rules[name].swept
        # A trained member's algorithm has the horizon that `train` gave it.
        if name in c.point or not (is_off or name == "schedule_steps"):
            default = getattr(type(c.algo), name, None)
            yield name, c.algo.replace(**{name: default}) if is_off else c.algo


def _refusal(variant: str, ignored: dict[str, _Form], sweep: Sweep) -> str:
    *others, last = ignored
    names = f"{', '.join(others)} and {last} have" if others else f"{last} has"
    cls, them = type(ignored[last].algo), "them" if others else "it"
    several = any(c.variant != variant for c in sweep.configurations)
    where = cls.__name__ + (f" (the variant {variant!r})" if several else "")
    text = f"{names} no effect in {where}, with its other settings and this environment; "
    if is_fnrls(cls):
        meanings = (f"\n  {x.name}: {x.meaning}" for x in setting_docs(cls) if x.name in ignored)
        return f"{text}drop {them}, or turn on what uses {them}{''.join(meanings)}"
    usual = f"use {them} in the class's code"
    remedies = (form.usage.remedies.get(n, usual) for n, form in ignored.items() if form.usage)
    return f"{text}drop {them}, or {', and '.join(dict.fromkeys(remedies))}"


def _refuse_reading_from_self(form: _Form, mates: list[Configuration]) -> None:
    """One algorithm object serves a whole shard, so all would get its first member's value."""
    if len(mates) < 2 or is_fnrls(cls := type(form.algo)) or form.usage is None:
        return
    for name in sorted(form.usage.from_self):
        if len({getattr(c.algo, name) for c in mates}) > 1:
            raise FnrlError(
                f"{name} differs between members, but {cls.__name__} reads self.{name} as it "
                f"trains, which is one value for all; read state.settings[{name!r}] there"
            )
