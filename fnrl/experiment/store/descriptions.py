"""Algorithms and environments as JSON values, and how those read to a user."""

import math
from collections import ChainMap
from collections.abc import Collection, Container, Iterator, Mapping
from functools import partial
from textwrap import shorten
from typing import Any
from weakref import WeakKeyDictionary

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import load_env_creator

from fnrl.algorithms.base import Algorithm
from fnrl.algorithms.table import ALGORITHMS
from fnrl.core.secrets import withheld
from fnrl.core.user_code import is_fnrls
from fnrl.envs.source import EnvSource, watchers
from fnrl.envs.space_json import space_to_json
from fnrl.envs.trial_policies import TrialPolicyFactory, constant
from fnrl.experiment.store import upgrade
from fnrl.experiment.store.evidence import record
from fnrl.experiment.store.evidence.algorithm_outputs import probe_of_class, probe_of_setting
from fnrl.experiment.store.evidence.configs import is_config
from fnrl.experiment.store.evidence.first_values import first_nested
from fnrl.experiment.store.evidence.ownership import unbound
from fnrl.experiment.store.evidence.trajectories import probe_of_env
from fnrl.experiment.store.evidence.values import hashed
from fnrl.training.sources import Sources, by_task

Json = Any
SHOWN_LETTERS, SHOWN_NAMES = 120, 4
KEPT_FOR_LIFE = ("stepping", "images", "logged")  # these change nothing in an environment
# What fnrl does with an environment. These are no part of what the environment is.
_HANDLING = ("shaping", "allow_flaws")
# By a source's `make`, which lasts for one call of `train` or `tune`.
_evidence: WeakKeyDictionary[Any, record.Evidence] = WeakKeyDictionary()
watchers.append(record.watching)


class Code(dict[str, Json]):
    """The entry for code that is at hand. `value` is that code."""

    value: Any


def name_of(value: Any) -> str:
    return getattr(own := unbound(value), "__name__", type(own).__name__)


def _entry(name: str, value: Any, digest: str, parts: Json, behaviour: Json = ()) -> Code:
    entry = Code(code=name, digest=digest, **({"parts": parts} if parts else {}), **dict(behaviour))
    entry.value = value
    return entry


class Describer:
    """Turns values into JSON. Code becomes a name and evidence, gathered once for each object."""

    def __init__(
        self, make_policy: TrialPolicyFactory = constant, runs: Container[str] | None = None
    ) -> None:
        """`make_policy` plays trajectories. `runs` has the only settings whose code it may run."""
        self._make_policy, self._runs = make_policy, runs
        self._code: dict[int, Code] = {}
        self._probed: dict[tuple[int, type, str], Code] = {}

    def __call__(self, value: Any) -> Json:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, float) and not math.isfinite(value):
            return {"code": str(value), "digest": ""}
        if isinstance(value, bool | int | float | str | None):
            return value
        if isinstance(value, list | tuple):
            return [self(part) for part in value]
        if isinstance(value, Mapping):
            return {str(key): self(part) for key, part in value.items()}
        if isinstance(value, Algorithm):
            settings = {n: self._setting(value, n, x) for n, x in value.settings().items()}
            name = built_in_name(value) or self._setting(value, "", type(value))
            return {"algorithm": name, "settings": settings}
        if isinstance(value, EnvSource):
            return self._environment(value)
        return self._code.get(id(value)) or self._gathered(value, None)

    def sources(self, env: Sources) -> Json:
        """A list of `[task, environment]`, where a lone environment's task is null."""
        return [[task, self(source)] for task, source in by_task(env).items()]

    def _gathered(self, value: Any, probe: record.Probe | None) -> Code:
        digests, parts, behaviour = record.gathered([value], probe)
        self._code[id(value)] = _entry(name_of(value), value, digests[0], parts[0], behaviour)
        return self._code[id(value)]

    def _setting(self, algo: Algorithm, name: str, value: Any) -> Json:
        """The algorithm's class has no `name`."""
        if isinstance(value, int | float | str | list | tuple | Mapping | None) or is_fnrls(value):
            return self(value)
        if self._runs is not None and name not in self._runs:
            return self(value)
        if (key := (id(value), type(algo), name)) not in self._probed:
            probe = probe_of_setting(algo, name, value) if name else probe_of_class(value)
            self._probed[key] = self._gathered(value, probe)
        return self._probed[key]

    def _environment(self, source: EnvSource) -> Json:
        registered = _registered(source.name)
        digests, parts, behaviour = self._evidence_of(source, registered)
        origin = source.origin
        entry = {
            "source": source.id or _entry(name_of(origin), origin, digests[0], parts[0]),
            "kwargs": self._kwargs(source, registered[0] if source.id and registered else origin),
            "twin": source.tensor is not None and source.make is not None,
            **stepping_of(source),
            "max_steps": source.max_steps,
            "observation_space": space_to_json(source.observation_space),
            "action_space": space_to_json(source.action_space),
            "shaping": list(source.shaping),
            "allow_flaws": source.allow_flaws,
            "eval_env": self(source.eval_env),
        }
        if registered:
            own = slice(0 if source.id else 1, 2)
            joined = hashed(*digests[own]), dict(ChainMap(*parts[own]))
            entry["registered"] = _entry(name_of(registered[0]), registered, *joined)
        if behaviour or not source.id:
            joined = hashed(*digests[3:]), dict(ChainMap(*parts[3:]))
            entry["behaviour"] = dict(_entry(source.name, None, *joined, behaviour))
        return entry

    def _kwargs(self, source: EnvSource, callee: Any) -> Json:
        """An object such as argparse's counts by what `callee` reads of it."""
        found = {}
        for key, x in withheld(first_nested(source.kwargs)).items():
            if is_config(x) and not isinstance(x, Collection) and callable(callee):
                digests, parts, files = record.gathered([partial(callee, **{key: x})], None)
                found[key] = _entry(name_of(x), x, digests[0], parts[0], files)
            else:
                found[key] = self(x)
        return found

    def _evidence_of(self, source: EnvSource, registered: Any) -> record.Evidence:
        """Gymnasium's and fnrl's own environments are not run."""
        if source.make and source.make in _evidence:
            return _evidence[source.make]
        is_own = not source.id or registered or holds_code(Describer()(withheld(source.kwargs)))
        given = registered[0] if source.id and registered else source.origin
        values = [given, registered, source.kwargs, None if source.id else source.tensor]
        evidence = record.gathered(
            values, probe_of_env(source, self._make_policy) if is_own else None
        )
        if source.make:
            _evidence[source.make] = evidence
        return evidence


def stepping_of(source: EnvSource) -> Json:
    return Describer()({key: getattr(source, key) for key in KEPT_FOR_LIFE})


def _registered(env_id: str) -> tuple[Any, Any] | None:
    """The code behind an id that is not Gymnasium's own, and its arguments."""
    spec = gym.registry.get(env_id)
    if spec is None or spec.entry_point is None or str(spec.entry_point).startswith("gymnasium."):
        return None
    entry = spec.entry_point
    return load_env_creator(entry) if isinstance(entry, str) else entry, spec.kwargs


def built_in_name(algo: Algorithm) -> str | None:
    return next((name for name, cls in ALGORITHMS.items() if type(algo) is cls), None)


def is_code(value: Json) -> bool:
    has_code = isinstance(value, dict) and {"code", "digest"} <= value.keys()
    return (has_code and value.keys() <= {"code", *record.KEYS}) or upgrade.is_hashed(value)


def holds_code(value: Json) -> bool:
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return is_code(value) or any(map(holds_code, parts))


def _is_algorithm(value: Json) -> bool:
    return isinstance(value, dict) and value.keys() == {"algorithm", "settings"}


def readable(value: Json, with_hash: bool = False) -> Any:
    """A stored setting as users know it: tuples for lists, and names for code."""
    if is_code(value):
        return value["code"] + (f" #{value.get('digest') or value['hash']:.8}" if with_hash else "")
    if _is_algorithm(value):
        settings = readable(value["settings"], with_hash).items()
        return f"{readable(value['algorithm'])}({', '.join(f'{n}={v}' for n, v in settings)})"
    if isinstance(value, dict):
        return {key: readable(part, with_hash) for key, part in value.items()}
    if isinstance(value, list):
        return tuple(readable(part, with_hash) for part in value)
    return value


class Edit(str):
    """A difference within code that has kept its name."""


def differences(path: str, stored: Json, given: Json) -> Iterator[str]:
    """One phrase for each place where two descriptions differ."""
    if stored == given:
        return
    if is_code(stored) and is_code(given) and stored["code"] == given["code"]:
        if what := _edit(stored, given):
            yield Edit(f"{path}: {what}")
    elif _is_algorithm(stored) and _is_algorithm(given):
        if stored["algorithm"] != given["algorithm"]:
            yield from differences(path, stored["algorithm"], given["algorithm"])
        else:
            yield from differences(path, stored["settings"], given["settings"])
    elif all(isinstance(value, dict) and not is_code(value) for value in (stored, given)):
        for key in stored | given:
            place = f"{path}.{key}" if path else key
            yield from differences(place, stored.get(key), given.get(key))
    elif all(
        isinstance(x, list) and holds_code(x) and len(x) == len(given) for x in (given, stored)
    ):
        for place, pair in enumerate(zip(stored, given, strict=True)):
            yield from differences(f"{path}[{place}]", *pair)
    else:
        yield _change(path, readable(stored), readable(given))


def _edit(stored: Json, given: Json) -> str:
    """Of two entries for code of one name. Empty if they are the same code."""
    name, are_old = stored["code"], [upgrade.is_hashed(own) for own in (stored, given)]
    edited = f"{name}, or code that it uses, has been edited, or its data"
    if are_old[0] != are_old[1] and not isinstance(given, Code):
        return (
            f"an earlier fnrl stored {name} in one of them, in a form that cannot be compared "
            "until that run is resumed once with its code"
        )
    if any(are_old):
        return edited if upgrade.is_edited(stored, given) else ""
    if not record.is_edited(stored, given):
        return ""
    names = record.what_differs(stored, given)
    more = ", and more" if len(names) > SHOWN_NAMES else ""
    return edited + (f" (see {', '.join(names[:SHOWN_NAMES])}{more})" if names else "")


def env_differences(name: str, stored: Json, given: Json) -> list[str]:
    """Of one task. Its behaviour is named only if nothing else explains it."""
    apart = {*_HANDLING, "eval_env", "behaviour"}
    sides = ({key: x for key, x in own.items() if key not in apart} for own in (stored, given))
    found = list(differences(name, *sides))
    if not found and "behaviour" in stored and "behaviour" in given:
        found += differences(name, stored["behaviour"], given["behaviour"])
    was, now = stored["eval_env"], given["eval_env"]
    if was and now:
        return found + env_differences(f"{name}.eval_env", was, now | _kept(was))
    return found + list(differences(f"{name}.eval_env", *(x and x["source"] for x in (was, now))))


def _kept(stored: Json) -> Json:
    return {key: stored[key] for key in KEPT_FOR_LIFE}


def _change(path: str, old: Any, new: Any) -> str:
    """Of long tuples, the first entry that differs."""
    if isinstance(old, tuple) and isinstance(new, tuple) and len(repr((old, new))) > SHOWN_LETTERS:
        if len(old) != len(new):
            return f"{path}: {len(old):,} entries -> {len(new):,}"
        for place in (place for place in range(len(old)) if old[place] != new[place]):
            return _change(f"{path}[{place}]", old[place], new[place])
    sides = (
        shorten(repr(side), 200, placeholder=" ...", break_long_words=False) for side in (old, new)
    )
    return f"{path}: {' -> '.join(sides)}"
