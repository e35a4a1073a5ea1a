import linecache
from dataclasses import make_dataclass
from functools import partial
from itertools import count
from pathlib import Path
from types import ModuleType

import pytest

from fnrl.experiment.store.bytecode_hashes import code_hash

CELLS = count()
MODULE = """
import numpy as np
SCALE = 2.0
TABLE = np.array([1.5, 2.5])
calls, total = [], 0
def helper(x): return x + 10
def outer(shift):
    def loss(x, power=3, *, beta=0.25):
        global total
        total += 1
        calls.append(x)
        return SCALE * helper(x) ** power + shift + beta * TABLE[0] if x not in {"a", "b"} else 0
    return loss
class Env:
    gravity = 9.8
    def step(self, action): return helper(action) - 7
f = outer(0.125)
g, steps = (lambda: Env()), 1000
from argparse import Namespace
from functools import cache
args, CONFIG = Namespace(mass=4.5, steps=1000, n=0), {"drag": 5.5, "steps": 1000, "n": 0}
KWARGS = {"goal": [6.5]}
@cache
def wind(): return 8.5
def h(x):
    args.n += 1
    CONFIG["n"] += 1
    return dict(mass=args.mass, drag=CONFIG["drag"], n=args.n + CONFIG["n"] + wind(), **KWARGS)
"""


def defined(source, with_source):
    """The names of a module, with its source at hand as in a notebook, or without."""
    file = f"<cell {next(CELLS)}>"
    if with_source:
        linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    names = {"__name__": "notebook"}
    exec(compile(source, file, "exec"), names)
    return names


@pytest.mark.parametrize("with_source", [True, False])
@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("f", "+ shift", "- shift"),
        ("f", "power=3", "power=4"),
        ("f", "0.25", "0.75"),
        ("f", "0.125", "0.5"),
        ("f", "SCALE = 2.0", "SCALE = 3.0"),
        ("f", "1.5", "1.75"),
        ("f", "x + 10", "x + 11"),
        ("g", "9.8", "1.6"),
        ("g", "- 7", "- 8"),
        ("g", "x + 10", "x + 11"),
        ("h", "4.5", "4"),
        ("h", "5.5", "5"),
        ("h", "6.5", "6"),
        ("h", "8.5", "8"),
    ],
)
def test_an_edit_changes_the_hash(name, old, new, with_source):
    before, after = (defined(text, with_source) for text in (MODULE, MODULE.replace(old, new)))

    assert code_hash(before[name]) != code_hash(after[name])


@pytest.mark.parametrize("with_source", [True, False])
def test_comments_neighbours_and_counters_do_not(with_source):
    moved = "\n\n" + MODULE.replace("1000", "2000").replace("+= 1", "+= 1  # a comment\n")
    before, after = defined(MODULE, with_source), defined(moved, with_source)
    after["f"](1.0), after["h"](1.0)

    assert [code_hash(before[name]) for name in "fgh"] == [code_hash(after[n]) for n in "fgh"]


def test_a_function_reached_through_the_users_module_counts():
    def through(source):
        helpers = ModuleType("helpers")
        helpers.helper = defined(source, with_source=True)["helper"]
        return code_hash(lambda x: helpers.helper(x))

    assert through(MODULE) == through(MODULE) != through(MODULE.replace("x + 10", "x + 11"))


def test_the_arguments_of_a_partial_and_the_attributes_of_an_object_count():
    class Loss:
        def __init__(self, weight):
            self.weight = weight

        def __call__(self, x):
            return self.weight * x

    def build():
        bound = [partial(max, [1]), partial(max, [2]), partial(max, key={"a": 1})]
        options = make_dataclass("Options", ["walls"])
        values = [Path("a"), Path("b"), {"a", "b"}, {"a", "c"}, options([1]), options([2])]
        return [*bound, *values, Loss(1), Loss(2), Loss(1).__call__, Loss(2).__call__]

    hashes = list(map(code_hash, build()))

    assert len(set(hashes)) == len(hashes)
    assert hashes == list(map(code_hash, build()))
