"""How two records differ, in words."""

from collections.abc import Iterator
from textwrap import shorten
from typing import Any

from fnrl.experiment.store import upgrade
from fnrl.experiment.store.evidence.record import what_differs
from fnrl.experiment.store.identity import (
    AlgorithmRecord,
    Code,
    EnvRecord,
    EnvRecords,
    Value,
    holds_code,
    readable,
)
from fnrl.experiment.text import listed

SHOWN_LETTERS, SHOWN_NAMES = 120, 4


class Edit(str):
    """A difference within code that has kept its name."""


def differences(path: str, stored: Value, given: Value) -> Iterator[str]:
    """One phrase for each place where they differ. A key that is absent counts as None."""
    match stored, given:
        case _ if stored == given:
            return
        case Code() as old, Code() as new if old.name == new.name:
            if what := _edit(old, new):
                yield Edit(f"{path}: {what}")
        case AlgorithmRecord() as ours, AlgorithmRecord() as theirs:
            if ours.algorithm != theirs.algorithm:
                yield from differences(path, ours.algorithm, theirs.algorithm)
            else:
                yield from differences(path, ours.settings, theirs.settings)
        case dict(was), dict(now):
            for key in was | now:
                yield from differences(f"{path}.{key}" if path else key, was.get(key), now.get(key))
        case list(a), list(b) if len(a) == len(b) and holds_code(a) and holds_code(b):
            for place, pair in enumerate(zip(a, b, strict=True)):
                yield from differences(f"{path}[{place}]", *pair)
        case _:
            yield _change(path, readable(stored), readable(given))


def _edit(stored: Code, given: Code) -> str:
    """Empty if they are the same code."""
    edited = f"{stored.name}, or code that it uses, has been edited, or its data"
    if stored.is_bytecode != given.is_bytecode and given.value is None:
        return (
            f"an earlier fnrl stored {stored.name} in one of them, in a form that cannot be "
            "compared until that run is resumed once with its code"
        )
    if stored.is_bytecode:
        return edited if upgrade.is_edited(stored, given) else ""
    if not (names := what_differs(stored, given)):
        return edited if stored.digest != given.digest else ""
    return f"{edited} (see {listed(names, SHOWN_NAMES)})"


def task_differences(name: str, stored: EnvRecords, given: EnvRecords) -> Iterator[str]:
    yield from differences(f"{name}.tasks", list(stored), list(given))
    for task in filter(given.__contains__, stored):
        yield from env_differences(task or name, stored[task], given[task])


def env_differences(name: str, stored: EnvRecord, given: EnvRecord) -> list[str]:
    """Of one task. Its behaviour is named only if nothing else explains it."""
    # The first two say what fnrl does with an environment, and not what that is.
    apart = dict.fromkeys(("shaping", "allow_flaws", "eval_env", "behaviour"))
    found = list(differences(name, vars(stored) | apart, vars(given) | apart))
    if not found and stored.behaviour and given.behaviour:
        found += differences(name, stored.behaviour, given.behaviour)
    was, now, name = stored.eval_env, given.eval_env, f"{name}.eval_env"
    if was and now:
        return found + env_differences(name, was, now.stepped_like(was))
    return [*found, *differences(name, *(x.source if x else None for x in (was, now)))]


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
