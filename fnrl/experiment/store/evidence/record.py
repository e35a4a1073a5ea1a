"""Gathers the evidence of one piece of the user's code, and compares two records of it."""

import random
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch

from fnrl.core.tree import leaves
from fnrl.engine.reproducible import reproducible
from fnrl.envs.generators import generators_kept
from fnrl.experiment.store.evidence.data_files import Input, alike, digests_of, watching_files
from fnrl.experiment.store.evidence.first_values import changes_noted
from fnrl.experiment.store.evidence.ownership import is_users
from fnrl.experiment.store.evidence.walk import Walk, hashed
from fnrl.experiment.store.identity import Code

MOST_PARTS = 200
FIXED, ACTED = "fixed", "actions"
Row = list[float]  # for each tensor, a weighted mean and the mean of its magnitudes
RELATIVE, ABSOLUTE = 1e-4, 1e-6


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
    """Of some values, and then of the user's classes among what a probe built.

    Attributes:
        pieces: for each of those, the digests of what it leads to.
        labelled: for each, those digests by name, to say what differs.
    """

    pieces: list[list[str]]
    labelled: Sequence[dict[str, list[str]]]
    files: dict[str, str]
    outputs: list[Row]
    inputs: str

    def source(self, name: str, value: Any, which: slice = slice(1)) -> Code:
        """The record of some of the values, by their source and data alone."""
        named = chain.from_iterable(part.items() for part in self.labelled[which])
        parts = {label: hashed(*digests)[:6] for label, digests in islice(named, MOST_PARTS)}
        return Code(name, hashed(*chain(*self.pieces[which])), parts, value=value)

    def whole(self, name: str, value: Any, which: slice = slice(1)) -> Code:
        """With the files that all the values read, and their outputs."""
        code = self.source(name, value, which)
        return replace(code, files=self.files, outputs=self.outputs, inputs=self.inputs)


@contextmanager
def noting_changes(*values: Any) -> Iterator[Walk]:
    """Takes what changes in `values` meanwhile as the work of their code."""
    walk = Walk(values, hashes_arrays=False)
    with changes_noted(walk.holders.values()):
        yield walk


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
    inputs = probe.inputs if probe and outputs else ""
    return Evidence(walk.pieces, walk.labelled, files, outputs, inputs)


def what_differs(a: Code, b: Code) -> list[str]:
    """The names of functions, values and files, as far as they are known."""
    names = [name for name, digest in a.parts.items() if b.parts.get(name, digest) != digest]
    names = (names or sorted(a.parts.keys() ^ b.parts.keys())) if a.digest != b.digest else []
    return names + _other_files(a, b) or ["its outputs"] * has_other_outputs(a, b)


def _other_files(a: Code, b: Code) -> list[str]:
    """As far as both have them. A name has a digest for each file that bears it."""
    ours, theirs = ({n: set(x.split()) for n, x in code.files.items()} for code in (a, b))
    return [n for n, x in ours.items() if n in theirs and not (x <= theirs[n] or x >= theirs[n])]


def has_other_outputs(a: Code, b: Code) -> bool:
    return a.inputs == b.inputs and _differ(a.outputs, b.outputs, a.inputs)


def _differ(ours: list[Row], theirs: list[Row], inputs: str) -> bool:
    for a, b in zip(ours, theirs, strict=False):
        if inputs == ACTED and not _are_close(a[:2], b[:2]):  # another algorithm chose the actions
            return False
        if not _are_close(a, b):
            return True
    return False


def _run(probe: Probe) -> list[Row]:
    """As far as it gets. The code need not take these inputs, and training reports real faults.

    Global generators start from a fixed seed, and are put back.
    """
    rows, dtype = [], str(torch.get_default_dtype()).removeprefix("torch.")
    with generators_kept(), warnings.catch_warnings(action="ignore"):
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(0)
        with reproducible(dtype), suppress(Exception):
            for row in probe.rows():
                rows.append(row)
    return rows


def row_of(values: Iterable[Any]) -> Row:
    """One pair for each tree of tensors."""
    row = []
    for tree in values:
        parts = [x.detach().cpu().double().numpy().ravel() for x in leaves(tree)]
        flat = np.nan_to_num(np.concatenate([[], *parts]), posinf=0, neginf=0)
        sums = (flat * np.sin(2.4 * np.arange(len(flat)) + 1)).sum(), np.abs(flat).sum()
        row += [float(f"{np.nan_to_num(total) / max(len(flat), 1):.6g}") for total in sums]
    return row


def _are_close(a: Sequence[float], b: Sequence[float]) -> bool:
    if len(a) != len(b):
        return False
    ours, theirs = np.reshape(a, (-1, 2)), np.reshape(b, (-1, 2))
    return bool((np.abs(ours - theirs) <= RELATIVE * ours[:, 1:] + ABSOLUTE).all())
