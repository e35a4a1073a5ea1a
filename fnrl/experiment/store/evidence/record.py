"""Gathers the evidence of one piece of the user's code, and compares two records of it."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fnrl.engine.reproducible import reproducible
from fnrl.experiment.store.evidence.data_files import digests_of, watching_files
from fnrl.experiment.store.evidence.outputs import Row, are_close, undisturbed
from fnrl.experiment.store.evidence.ownership import is_users
from fnrl.experiment.store.evidence.walk import Place, Walk

Record = dict[str, Any]
KEYS = ("digest", "files", "outputs", "inputs")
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
        behaviour: the files that they read and their outputs, as far as there are any.
    """

    digests: list[str]
    behaviour: Record
    state: set[Place]


def gathered(values: Sequence[Any], probe: Probe | None, state: Iterable[Place] = ()) -> Evidence:
    """What running the code changes is its state, and no evidence."""
    walk = before = _settled(values, set(state), ())
    read, written, outputs = set[Path](), set[Path](), list[Row]()
    if probe:
        with watching_files() as (read, written):
            outputs = _run(probe)
        if probe.may_vary and _differ(outputs, _run(probe), probe.inputs):
            outputs, read = [], set()
        roots = [*values, [*dict.fromkeys(filter(is_users, map(type, probe.built)))]]
        walk = Walk(roots, before.state, probe.built)
        changed = {place for place, x in before.held.items() if walk.held.get(place, x) != x}
        if changed or walk.state != before.state:
            walk = _settled(roots, walk.state | changed, probe.built)
    written |= {path for path, time in before.files.items() if walk.files.get(path, time) != time}
    files = digests_of(read.union(() if walk.writes_files else walk.files) - written)
    record = {"files": files, "outputs": outputs, "inputs": outputs and probe and probe.inputs}
    return Evidence(walk.digests, {key: x for key, x in record.items() if x}, walk.state)


def is_edited(a: Record, b: Record) -> bool:
    """Files and outputs count as far as both have them. A cache may spare the reading of a file."""
    ours, theirs = a.get("files", {}), b.get("files", {})
    has_other_files = any(theirs.get(name, x) != x for name, x in ours.items())
    return a["digest"] != b["digest"] or has_other_files or has_other_outputs(a, b)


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


def _settled(values: Sequence[Any], state: set[Place], built: Sequence[Any]) -> Walk:
    """A pass may find that what it has counted already is state."""
    while (walk := Walk(values, state, built)).state != state:
        state = walk.state
    return walk
