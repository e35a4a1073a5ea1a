"""What was set in an imported module reaches the processes that import it afresh."""

import sys
from argparse import Namespace
from functools import partial
from importlib import import_module
from pathlib import Path
from threading import Lock

import gymnasium as gym
import pytest
import torch

import fnrl
from fnrl import FnrlError
from fnrl.core import imported_values
from fnrl.core.tree import leaves

SOURCE = """
import logging, threading
from dataclasses import dataclass
from functools import lru_cache
import gymnasium as gym, numpy as np, torch

@dataclass(frozen=True, slots=True)
class Config:
    rate: float = 1.0

class Knobs:
    gain = 1

def linear(slope):
    return lambda x: slope * x

BETA, ARGS, HANDLE, TABLE, SQUASH = 1.0, None, None, np.ones(3), torch.tanh
PRESETS = {"a": {"x": 1}, "b": {"x": 2}}
CHOSEN, DEFAULTS, CONFIG, STAGES = PRESETS["a"], {"y": 1, "z": 1}, Config(), [{"n": 1}]
SCHEDULE, TEACHER = linear(1), torch.nn.Linear(1, 1)
LOCK, LOG, SET_UP, _is_ready, _open = threading.Lock(), logging.getLogger(), [], False, None

@lru_cache
def cached():
    return Knobs.gain

def read(defaults=DEFAULTS):
    with LOCK:
        LOG.debug(HANDLE)
    return (
        BETA, ARGS, TABLE.tolist(), SQUASH, CHOSEN, PRESETS, defaults, CONFIG.rate, STAGES,
        cached(), SCHEDULE(1), TEACHER.weight.item(),
    )

def lazily():
    global _is_ready, _open
    if not _is_ready:
        _is_ready, _open = True, threading.Lock()
        SET_UP.append(_open)
    return _open.locked(), len(SET_UP)

def loss(value, target):
    return BETA * (value - target).square().mean()

class Env(gym.Env):
    action_space = gym.spaces.Discrete(2)
    def reward(self):
        return BETA
"""


@pytest.fixture
def mine(monkeypatch):
    Path("my_values.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(Path.cwd())
    yield import_module("my_values")
    del sys.modules["my_values"]


def sent(value):
    pickled = imported_values.dumps(value)
    del sys.modules["my_values"]
    return imported_values.loads(pickled)


def test_values_of_every_kind_arrive(mine):
    mine.BETA, mine.ARGS, mine.SQUASH = 0.0, Namespace(sizes=[1, 2]), torch.relu
    mine.CHOSEN, mine.CONFIG, mine.SCHEDULE = mine.PRESETS["b"], mine.Config(3.0), mine.linear(4)
    mine.TABLE[1] = mine.Knobs.gain = mine.DEFAULTS["y"] = mine.STAGES[0]["n"] = 5
    del mine.DEFAULTS["z"]

    arrived = sent(mine.read)

    assert arrived is not mine.read
    assert arrived() == mine.read()


def test_a_script_and_a_registered_id_lead_to_the_module(mine):
    mine.BETA = 0.25
    mine.Env.action_space.sample()  # it makes a generator
    assert sent(lambda: mine.loss(torch.ones(1), 0))() == 0.25
    sys.modules["my_values"] = mine
    sent(gym.envs.registration.EnvSpec("Mine-v0", "my_values:Env"))
    assert import_module("my_values").Env().reward() == 0.25


def test_each_process_does_its_own_lazy_set_up(mine):
    mine.lazily()
    assert sent(mine.lazily)() == (False, 1)


def test_what_cannot_be_sent_is_refused_by_name(mine):
    mine.HANDLE = Lock()
    with pytest.raises(FnrlError, match=r"my_values.HANDLE is not .* workers=1"):
        sent(mine.read)


@pytest.mark.slow
def test_workers_train_with_the_value_that_was_set(mine):
    algo = fnrl.PPO(value_loss=mine.loss, hidden=(4,), num_envs=2, rollout_steps=8, batch_size=16)
    train = partial(fnrl.train, algo, "CartPole-v1", steps=32, seeds=2, compile=False)
    mine.BETA = 0.0

    here, there = (train(workers=n, progress=False).members[0].params for n in (1, 2))

    torch.testing.assert_close(leaves(here), leaves(there))
