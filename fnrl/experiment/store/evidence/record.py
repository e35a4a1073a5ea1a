"""Gathers the evidence of one piece of the user's code, and compares two records of it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from itertools import islice
from typing import Any, NamedTuple

import torch

from fnrl.engine.reproducible import reproducible
from fnrl.experiment.store.evidence.data_files import Input, alike, digests_of, watching_files
from fnrl.experiment.store.evidence.first_values import Snapshot
from fnrl.experiment.store.evidence.outputs import Row, are_close, undisturbed
from fnrl.experiment.store.evidence.ownership import is_users
from fnrl.experiment.store.evidence.values import hashed
from fnrl.experiment.store.evidence.walk import Walk

Record = dict[str, Any]
MOST_PARTS = 200
KEYS = ("digest", "parts", "files", "outputs", "inputs")
FIXED, ACTED = "fixed", "actions"


class Probe(NamedTuple):
    """A way to run some code.

    Attributes:
        inputs: outputs are compared only if these agree. With `ACTED`, a row starts with its own.
        built: fills with the objects that the code builds.
        may_vary: whether it is not known to give the same rows each time.
    """

    rows: Callable[[], Iterable[Row]]
    inputs: str = FIXED
    built: Sequence[Any] = ()
    may_vary: bool = False


class Evidence(NamedTuple):
    """Of some values.

    Attributes:
        digests: one for each, and then one for the user's classes among what the probe built.
        parts: for each of those, short digests by name, to say what differs.
        behaviour: the files that they read and their outputs, as far as there are any.
    """

    digests: list[str]
    parts: list[dict[str, str]]
    behaviour: Record


@contextmanager
def noting_changes(*values: Any) -> Iterator[Walk]:
    """Takes what changes in `values` meanwhile as the work of their code."""
    walk = Walk(values, hashes_arrays=False)
    snapshot = Snapshot(walk.holders.values())
    try:
        yield walk
    finally:
        snapshot.note_changes()


@contextmanager
def watching(*values: Any) -> Iterator[Iterable[Input]]:
    """Notes changes, and gives what the code reads."""
    with noting_changes(*values) as walk:
        is_built_in = isinstance(values[0], str) and not walk.functions
        with nullcontext(()) if is_built_in else watching_files(walk.named) as read:
            yield read


def gathered(values: Sequence[Any], probe: Probe | None) -> Evidence:
    read, outputs, built = set[Input](), list[Row](), list[type]()
    if probe:
        with watching(*values) as seen:
            outputs = _run(probe)
            if probe.may_vary and _differ(outputs, _run(probe), probe.inputs):
                outputs = []
        read, built = set(seen), [*dict.fromkeys(filter(is_users, map(type, probe.built)))]
    walk = Walk([*values, built] if probe else values)
    read |= walk.read
    patterns = {pattern for syntax in walk.functions.values() for pattern in syntax.patterns}
    files = digests_of(read, walk.named - walk.outputs, alike(read, patterns))
    record = {"files": files, "outputs": outputs, "inputs": outputs and probe and probe.inputs}
    parts = [
        {name: hashed(*own)[:6] for name, own in islice(labelled.items(), MOST_PARTS)}
        for labelled in walk.labelled
    ]
    return Evidence(walk.digests, parts, {key: x for key, x in record.items() if x})


def is_edited(a: Record, b: Record) -> bool:
    return a["digest"] != b["digest"] or any(_other_files(a, b)) or has_other_outputs(a, b)


def what_differs(a: Record, b: Record) -> list[str]:
    """The names of functions, values and files, as far as they are known."""
    ours, theirs = a.get("parts", {}), b.get("parts", {})
    names = [name for name in ours if theirs.get(name, ours[name]) != ours[name]]
    names = (names or sorted(ours.keys() ^ theirs.keys())) if a["digest"] != b["digest"] else []
    return names + _other_files(a, b) or ["its outputs"] * has_other_outputs(a, b)


def _other_files(a: Record, b: Record) -> list[str]:
    """As far as both have them. A name has a digest for each file that bears it."""
    ours, theirs = ({n: set(x.split()) for n, x in own.get("files", {}).items()} for own in (a, b))
    return [n for n, x in ours.items() if n in theirs and not (x <= theirs[n] or x >= theirs[n])]


def has_other_outputs(a: Record, b: Record) -> bool:
    is_comparable = "inputs" in a and a["inputs"] == b.get("inputs")
    return is_comparable and _differ(a["outputs"], b["outputs"], a["inputs"])


def _differ(ours: list[Row], theirs: list[Row], inputs: str) -> bool:
    for a, b in zip(ours, theirs, strict=False):
        if inputs == ACTED and not are_close(a[:2], b[:2]):  # another algorithm chose the actions
            return False
        if not are_close(a, b):
            return True
    return False


def _run(probe: Probe) -> list[Row]:
    """As far as it gets. The code need not take these inputs, and training reports real faults."""
    rows, dtype = [], str(torch.get_default_dtype()).removeprefix("torch.")
    with undisturbed(), reproducible(dtype), suppress(Exception):
        for row in probe.rows():
            rows.append(row)
    return rows
