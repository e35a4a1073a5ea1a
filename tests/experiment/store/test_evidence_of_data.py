"""Data that the user's code may change, reads from outside, or is handed along with other data."""

import json
import logging
import runpy
from itertools import count
from pathlib import Path
from textwrap import dedent

import pytest

import fnrl
from fnrl.envs.source import resolve
from fnrl.experiment.plan.continuation import running_code_of
from fnrl.experiment.plan.sweep import make_sweep
from fnrl.experiment.store.descriptions import Describer
from fnrl.experiment.store.differences import differences, env_differences
from fnrl.experiment.store.identity import EnvRecord, from_json, to_json

SCRIPTS = count()
BASE = """
import functools, glob, logging, os
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
import gymnasium as gym
import numpy as np

class Base(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 9, (1,)), gym.spaces.Discrete(2)
    length = 40

    def __init__(self, given=None):
        self.given = given

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        self.time += 1
        ends = self.time == self.length
        return np.float32([0]), float(self.pay()) if ends else 0.0, ends, False, {}

class Late(Base):
    length = 100_000
"""


def script(text):
    (file := Path(f"script{next(SCRIPTS)}.py")).write_text(BASE + dedent(text))
    return runpy.run_path(str(file.absolute()))


def stored(names):
    source = resolve(names.get("env", names["Env"]), names.get("kwargs"))
    return EnvRecord.from_json(json.loads(json.dumps(to_json(Describer().environment(source)))))


def edits(before, names):
    return "; ".join(env_differences("env", before, stored(names)))


def paying(reward, more="", base="Base"):
    return f"class Env({base}):\n    def pay(self): {reward}\n{more}\n"


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (
            paying("return self.given['r']", "    def set(self, c): self.given.update(c)")
            + "CONFIG = {'r': 1.25}\nenv = lambda: Env(CONFIG)",
            "CONFIG",
        ),
        (
            paying("return self.given[0]", "    def add(self, r): self.given.append(r)")
            + "kwargs = {'given': [1.25]}",
            "kwargs.given",
        ),
        (paying("C.setdefault('r', 0); return C['r']") + "C = {'r': 1.25}", "C['r']"),
        (paying("a.r = float(a.r); return a.r") + "a = Namespace(r='1.25')", "a.r"),
        (paying("r = G[0]; G[0] = 0; return r") + "G = np.array([1.25])", "G"),
        (paying("global left; left *= 0; return left") + "left = 1.25", "left"),
        (paying("return 1.25"), "Env.pay"),
        (paying("return 1") + "env = functools.partial(Env, given='run 1.25')", "given"),
    ],
)
def test_data_counts_though_the_code_could_change_it_and_is_named(text, name):
    before = stored(script(text))

    assert not edits(before, script(text))
    assert name in edits(before, script(text.replace("1.25", "7")))


COUNTING = "own = self.given; own['ends'] += 1; own['all'].append(1); return own['r']"
STATS = "STATS = {'ends': 0, 'all': [], 'r': 1}\n"


@pytest.mark.parametrize("giving", ["env = lambda: Env(STATS)", "kwargs = {'given': STATS}"])
def test_at_a_second_call_only_the_users_own_change_is_an_edit(giving):
    names = script(paying(COUNTING) + STATS + giving)
    before = stored(names)

    assert names["STATS"]["ends"]
    assert not edits(before, names)
    names["STATS"]["r"] = 2
    assert edits(before, names)


def test_a_value_that_the_code_converts_can_be_changed_between_calls():
    names = script(paying("a.r = float(a.r); return a.r") + "a = Namespace(r='1')")
    before = stored(names)

    assert not edits(before, names)
    names["a"].r = "2"
    assert "a.r" in edits(before, names)


def test_what_only_training_changes_is_no_edit():
    names = script(paying(COUNTING, base="Late") + STATS + "kwargs = {'given': STATS}")
    before = stored(names)
    assert names["STATS"]["ends"] == 0

    with running_code_of(
        make_sweep(fnrl.PPO(), names["Env"], None, None, names["kwargs"], None, None)
    ):
        names["Env"](names["STATS"]).pay()

    assert not edits(before, names)
    names["STATS"]["ends"] = 5
    assert "given.ends: 0 -> 5" in edits(before, names)


@pytest.mark.parametrize(
    ("code", "data"), [(COUNTING, STATS), ("self.given.append(1); return 1", "STATS = []\n")]
)
def test_what_the_code_only_adds_to_does_not_count(code, data):
    names = script(paying(code, base="Late") + data + "env = lambda: Env(STATS)")
    before = stored(names)

    names["env"]().pay()

    assert not edits(before, names)


CACHED = "@functools.cache\ndef load(name): return float(Path('levels', name + '.txt').read_text())"
READ = "float(Path({}).read_text())"


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (paying("return self.r", "    def __init__(self): self.r = load('2')") + CACHED, "2.txt"),
        (paying("open('out', 'a').close(); return " + READ.format("'levels/2.txt'")), "2.txt"),
        (paying("return " + READ.format("f'levels/{self.time - 40}.txt'")), "2.txt"),
        *(
            (paying("return 1", f"    def __init__(self): self.all = [*{listing}]"), "levels/*")
            for listing in (
                *("glob.glob('levels/*.txt')", "os.listdir('levels')"),
                *("Path('levels').glob('*.txt')", "Path('levels').iterdir()"),
            )
        ),
    ],
)
def test_a_data_file_counts_however_it_is_found(text, name):
    Path("levels").mkdir()
    for level in range(3):
        Path(f"levels/{level}.txt").write_text("1")
    stored(names := script(text))
    before = stored(names)  # any cache is full by now

    assert not edits(before, script(text))
    Path("levels/2.txt").write_text("7")
    assert name in edits(before, script(text))


@pytest.mark.parametrize(
    "text",
    [
        paying("Path(OUT).write_text(OUT); return 1", base="Late") + "OUT = 'out.txt'",
        paying("open(self.given, 'a').close(); return 1") + "kwargs = {'given': 'out.txt'}",
        paying("logging.info('see out.txt: %s', 'out.txt'); return 1")
        + "logging.root.addHandler(logging.FileHandler('out.txt', delay=True))",
        paying("n = len(os.listdir('.')); open(str(n), 'w').close(); return 1"),
    ],
)
def test_a_file_that_the_code_writes_is_no_edit(text, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    Path("out.txt").write_text("1")
    before = stored(script(text))

    Path("out.txt").write_text("11")

    assert not edits(before, script(text))


@pytest.mark.parametrize(
    ("reading", "name", "is_edit"),
    [
        ("os.environ['GOAL']", "GOAL", True),
        ("os.getenv('GOAL', 0)", "GOAL", True),
        ("os.environ.get(f'GAME_{self.time}', 0)", "GAME_40", True),
        ("os.environ['GOAL']", "OTHER", False),
        ("os.environ['SLURM_JOB_ID']", "SLURM_JOB_ID", False),
        ("os.environ['API_KEY']", "API_KEY", False),
    ],
)
def test_the_variables_that_the_code_names_count(monkeypatch, reading, name, is_edit):
    for own in ("GOAL", name):
        monkeypatch.setenv(own, "1")
    before = stored(names := script(paying(f"return {reading}")))

    monkeypatch.setenv(name, "2")

    assert (f"${name}" in (found := edits(before, names))) == bool(found) == is_edit


ARGS = "args = Namespace(goal=1.25, steps=1000)\n"
DATACLASS = (
    "@dataclass\nclass Args:\n    goal: float = 1.25\n    steps: int = 1000\nargs = Args()\n"
)
CLOSED = "env = lambda: Env(args)"


@pytest.mark.parametrize(
    ("text", "reads_all"),
    [
        (paying("return self.given.goal") + ARGS + CLOSED, False),
        (paying("return self.given.goal") + ARGS + "kwargs = {'given': args}", False),
        (paying("return self.given.goal") + ARGS + "env = functools.partial(Env, args)", False),
        (paying("return f(self.given)", "def f(c): return c.goal") + DATACLASS + CLOSED, False),
        (paying("return self.given['goal']") + ARGS.replace("Namespace", "dict") + CLOSED, False),
        (
            paying("return sum(self.given.values())") + ARGS.replace("Namespace", "dict") + CLOSED,
            True,
        ),
        (paying("return sum(vars(self.given).values())") + ARGS + CLOSED, True),
        (paying("return getattr(self.given, 'GOAL'.lower())") + ARGS + CLOSED, True),
        (paying("return len(repr(self.given))") + DATACLASS + CLOSED, True),
        (paying("return 1", "def env(): (e := Env()).c = args; return e") + ARGS, True),
    ],
)
def test_a_configuration_counts_by_what_the_code_can_read_of_it(text, reads_all):
    before = stored(script(text))

    assert edits(before, script(text.replace("1.25", "7.25")))
    assert bool(edits(before, script(text.replace("1000", "2000")))) == reads_all


def test_code_that_an_earlier_fnrl_stored_is_not_said_to_be_edited():
    old, new = from_json([{"code": "make", "hash": "1"}, {"code": "make", "digest": "2"}])

    for sides in ((old, new), (new, old)):
        (found,) = differences("env", *sides)
        assert found.startswith("env: an earlier fnrl stored make in one of them")
