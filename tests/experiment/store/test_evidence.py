"""Which changes to the user's code and data are edits. Each version is a project of its own."""

import importlib
import json
import sys
from collections import namedtuple
from dataclasses import make_dataclass
from enum import Enum
from functools import partial
from itertools import count
from pathlib import Path

import gymnasium as gym
import networkx
import pandas as pd
import pytest
import torch

import fnrl
from fnrl.envs.source import resolve
from fnrl.experiment.store.descriptions import Describer
from fnrl.experiment.store.differences import differences, env_differences
from fnrl.experiment.store.identity import EnvRecord, from_json, to_json
from tests.experiment.runs import PPO, train

PROJECTS = count()
ENV = '''
import json, os
from argparse import Namespace
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
import gymnasium as gym
import numpy as np
import fnrl

LIST, NESTED, ARRAY = [1.25], {"a": {"b": [2.25]}, "steps": 1000}, np.array([3.25])
args = Namespace(scale=4.25, steps=1000, resets=0)
HERE = Path(__file__).parent
LOG, STATS, BEST, total = [], {"bonus": 5.25, "ends": 0}, {}, 0

@dataclass
class Options:
    _weights: list

@cache
def table():
    return json.loads((HERE / "cached.json").read_text())

def closure(hidden):
    return lambda: hidden[0]

bonus = closure([6.25])

class Env(gym.Env):
    """An episode pays at its 200th step."""
    observation_space, action_space = gym.spaces.Box(-9, 9, (1,)), gym.spaces.Discrete(2)
    _private, made = {"x": 7.25}, 0

    def __init__(self, options, stats, noted, level=1):
        type(self).made += 1
        self.options, self.stats, self.noted = options, stats, noted
        self.level = json.loads((HERE / f"level{level}.json").read_text())

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        args.resets += 1
        self.time = 0
        return np.float32([self.np_random.random()]), {}

    def step(self, action):
        global total
        total += 1
        noted = self.noted
        noted.append(action)
        self.time += 1
        early = float(os.environ.get("early".upper(), 0)) + 0.5
        reward = self.last() if self.time == 200 else early * action
        return np.float32([self.np_random.random()]), reward, self.time == 200, False, {}

    def last(self):
        import helpers
        from package.deep import DEEP
        LOG.append(self.time)
        self.stats["ends"] += 1
        BEST[total] = 1
        return (LIST[0] + NESTED["a"]["b"][0] + ARRAY[0] + args.scale + self.stats["bonus"]
                + bonus() + self._private["x"] + self.options._weights[0] + self.level + table()
                + helpers.late() + DEEP[0] + json.loads((HERE / "late.json").read_text()))

options, noted = Options([8.25]), []
env, other = (lambda: Env(options, STATS, noted)), (lambda: 1000)
batched = fnrl.Batched(lambda seeds: gym.vector.SyncVectorEnv([env] * len(seeds)))
'''
FILES = {
    "helpers.py": "def late(): return 9.25\ndef unused(): return 1000",
    "package/deep.py": "DEEP = [10.25]",
    "level1.json": "11.25",
    "late.json": "12.25",
    "cached.json": "13.25",
}
ALGO = """
import json, os
from dataclasses import dataclass
from pathlib import Path
import torch
from gymnasium import spaces
import fnrl

WEIGHTS, CONFIG, calls = [1.25], {"net": {"gain": [2.25]}, "steps": 1000}, []

def outside(name):
    return float(os.environ.get(name.upper(), 1))

def loss(ratio, advantage, *, beta=0.5):
    calls.append(1)
    return -(WEIGHTS[0] * outside("loss") * beta * ratio * advantage).mean()

class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) * CONFIG["net"]["gain"][0] * outside("net")

@dataclass(frozen=True, kw_only=True)
class Mine(fnrl.PPO):
    _SCALES = [3.25]

    def run_update(self, call, state, batch, noise):
        batch = batch._replace(reward=batch.reward * self._SCALES[0] * outside("class"))
        return super().run_update(call, state, batch, noise)

class Line(fnrl.TensorEnv):
    observation_space, action_space, max_steps = spaces.Box(-99, 99, (1,)), spaces.Discrete(2), 50

    def __init__(self):
        self._goal = json.loads(Path(__file__).with_name("level1.json").read_text())

    def reset(self, key):
        return fnrl.random.uniform(key, (1,))

    def observe(self, state):
        return state

    def step(self, state, action, key):
        reward = outside("line") * action + 4.25 * (state[0] > 30)
        return state + action, reward, state[0] > self._goal

algo = Mine(policy_loss=loss, actor_network=Net, lr_schedule=lambda x: x * outside("rate"))
"""


@pytest.fixture
def project(monkeypatch):
    """Writes the files into a new directory, with `old` replaced by `new`, and imports them."""

    def forget():
        for name in ("mine", "helpers", "package", "package.deep"):
            sys.modules.pop(name, None)

    def imported(source, old="", new=""):
        home = Path(f"project{next(PROJECTS)}").absolute()
        (home / "package").mkdir(parents=True)
        for name, text in (FILES | {"mine.py": source}).items():
            (home / name).write_text(text.replace(old, new))
        forget()
        monkeypatch.setattr(sys, "path", [str(home), *(p for p in sys.path if "project" not in p)])
        return importlib.import_module("mine")

    yield imported
    forget()


def stored(value):
    return from_json(json.loads(json.dumps(to_json(Describer()(value)))))


def stored_env(source):
    return EnvRecord.from_json(json.loads(json.dumps(to_json(Describer().environment(source)))))


def env_edits(before, env):
    return env_differences("env", before, stored_env(resolve(env)))


@pytest.mark.parametrize(
    ("old", "new"), [*((f"{n}.25", f"{n}.5") for n in range(1, 14)), ("+ bonus()", "- bonus()")]
)
def test_an_edit_that_shows_late_in_an_episode_is_caught_however_it_is_read(project, old, new):
    before = stored_env(resolve(project(ENV).env))

    edited = project(ENV, old, new)

    assert env_edits(before, edited.env)


@pytest.mark.parametrize("name", ["env", "batched"])
def test_an_edit_that_only_behaviour_shows_is_caught(project, monkeypatch, name):
    env = getattr(project(ENV), name)
    before = stored_env(resolve(env))

    monkeypatch.setenv("EARLY", "1e-7")
    assert not env_edits(before, env)
    monkeypatch.setenv("EARLY", "0.01")
    assert env_edits(before, env)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("1000", "2000"),
        ("def last(self):", "\n\n    # a comment\n    def last(\n        self: 'Env',\n    ):"),
        ("An episode pays", "It pays"),
    ],
)
def test_comments_neighbours_and_a_new_place_are_no_edit(project, old, new):
    before = stored_env(resolve(project(ENV).env))

    assert not env_edits(before, project(ENV, old, new).env)


def test_what_an_environment_changes_as_it_runs_is_no_edit(project):
    mine = project(ENV)
    before = stored_env(resolve(mine.env))

    env = mine.env()
    env.reset(seed=0)
    for _ in range(200):
        env.step(1)

    assert mine.LOG
    assert not env_edits(before, mine.env)


def test_a_log_file_is_no_edit(project):
    logging = "LOG.append(self.time); open('episodes.csv', 'a').write('1')"
    mine = project(ENV, "LOG.append(self.time)", logging)
    Path("episodes.csv").write_text("1")
    before = stored_env(resolve(mine.env))

    Path("episodes.csv").write_text("11")

    assert not env_edits(before, mine.env)


def test_a_file_that_was_edited_after_its_import_does_not_speak_for_the_code(project):
    mine = project(ENV)
    Path(mine.__file__).write_text(ENV.replace("self.time == 200", "self.time == 300"))
    before = stored_env(resolve(mine.env))

    assert env_edits(before, project(ENV, "self.time == 200", "self.time == 300").env)


@pytest.mark.parametrize(
    ("old", "new", "is_edit"),
    [("1.25", "1.5", True), ("+ x", "- x", True), ("1000", "2000", False)],
)
def test_code_with_no_source_is_known_too(old, new, is_edit):
    source = (
        "CONFIG, calls = {'w': [1.25], 'steps': 1000}, []\n"
        "def loss(x, y): calls.append(1); return (CONFIG['w'][0] * y + x * (x > 99)).mean()"
    )
    sides = []
    for text, calls in ((source, 1), (source.replace(old, new), 3)):
        exec(text, names := {"__name__": "shell"})
        sides += [stored(PPO.replace(policy_loss=names["loss"])) for _ in range(calls)][-1:]

    assert any(differences("ppo", *sides)) == is_edit


@pytest.mark.parametrize(
    ("change", "place"),
    [
        *(("1.25", "ppo.policy_loss"), ("2.25", "ppo.actor_network"), ("3.25", "ppo")),
        *(("LOSS", "ppo.policy_loss"), ("NET", "ppo.actor_network"), ("CLASS", "ppo")),
        *(("RATE", "ppo.lr_schedule"), ("1000", "")),
    ],
)
def test_an_edit_to_an_algorithm_is_named(project, monkeypatch, change, place):
    before = stored(project(ALGO).algo)

    monkeypatch.setenv(change, "1.01")
    after = stored(project(ALGO, change, change if change.isalpha() else "7").algo)

    assert "".join(edit.partition(":")[0] for edit in differences("ppo", before, after)) == place


@pytest.mark.parametrize(
    "holding",
    [
        lambda x: [(n, x * (n == 1500)) for n in range(2000)],
        lambda x: pd.DataFrame({"name": ["a", "b"], "price": [1, x]}),
        lambda x: torch.tensor([1, x], dtype=torch.bfloat16),
        lambda x: {frozenset({"a", x}): None},
        lambda x: gym.spaces.Dict(a=gym.spaces.Box(0, x)),
        lambda x: Enum("Level", {"HARD": x}).HARD,
        lambda x: namedtuple("Pair", "a b")(1, x),
        lambda x: make_dataclass("Options", ["x"], slots=True)(x),
        lambda x: networkx.Graph([(0, 1, {"weight": x})]),
        lambda x: partial(max, key={"a": x}),
        lambda x: torch.nn.ParameterList([torch.tensor([x])]),
    ],
)
def test_data_counts_in_any_container(holding):
    def given(data):
        return stored(lambda: data)

    assert given(holding(2.0)) == given(holding(2.0)) != given(holding(3.0))


def test_another_fnrl_or_torch_is_no_edit(project, monkeypatch):
    def otherwise(self, *arguments):
        return update(self.replace(epochs=2), *arguments)

    algo, update = project(ALGO).algo, fnrl.PPO.run_update
    before = stored(algo)

    monkeypatch.setattr(torch, "__version__", "99.0")
    monkeypatch.setattr(torch.nn.Linear, "reset_parameters", lambda self: self.weight.data.zero_())
    monkeypatch.setattr(fnrl.PPO, "run_update", otherwise)

    assert not list(differences("ppo", before, stored(algo)))


@pytest.mark.parametrize("change", ["4.25", "11.25", "LINE", "1000"])
def test_a_tensor_environment_is_known_by_its_source_data_and_outputs(project, monkeypatch, change):
    before = stored_env(resolve(project(ALGO).Line()))

    monkeypatch.setenv(change, "1.01")
    edited = project(ALGO, change, change if change.isalpha() else "70")

    assert bool(env_edits(before, edited.Line())) == (change != "1000")


def test_built_in_code_is_not_run(monkeypatch):
    sources = [resolve("CartPole-v1"), resolve("FrozenLake-v1", {"is_slippery": False})]
    monkeypatch.setattr("fnrl.experiment.store.evidence.record._run", None)

    assert not any(stored_env(source).behaviour for source in sources)
    assert to_json(stored(fnrl.SAC()).settings["critic_loss"]).keys() == {"code", "digest"}


def test_seeds_are_not_added_to_an_edited_experiment(project):
    train(env=project(ENV).env, dir="run", steps=8)

    with pytest.raises(fnrl.FnrlError, match="has been edited"):
        train(env=project(ENV, "[1.25]", "[100]").env, dir="run", steps=8, seeds=4)

    assert len(train(env=project(ENV).env, dir="run", steps=8, seeds=4).members) == 4
