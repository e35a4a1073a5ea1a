import shutil
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fnrl
from fnrl.experiment.plan import shards
from fnrl.experiment.plan.needs import Needs, needs_of
from fnrl.experiment.plan.sweep import make_sweep
from fnrl.experiment.running import placement
from tests.experiment.runs import PPO, Point, train

GB = 10**9
SAC = fnrl.SAC(hidden=(4,))


class Wide(Point):
    """Observations the size of Humanoid's."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (348,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(348, np.float32), {}

    def step(self, action):
        return np.zeros(348, np.float32), 0.0, False, True, {}


def needs(algo, env, steps, grid=None):
    sweep = make_sweep(algo, env, grid, None, None)
    return needs_of(sweep, [steps] * len(sweep.configurations), torch.device("cpu"))


def test_178_gb_of_replay_goes_into_shards_that_fit():
    (each,) = needs(SAC, Wide, 10**6)
    members = [(0, seed) for seed in range(64)]

    layout = shards.split(members, [each], workers=2, memory=16 * GB)

    assert 64 * each.memory == pytest.approx(178 * GB, rel=0.02)
    assert [len(shard) for shard in layout] == [2] * 32
    assert shards.shards_at_once(layout, [each], 16 * GB) == 2
    assert shards.shards_at_once(layout, [each], 8 * GB) == 1


def test_replay_counts_only_the_rows_that_will_be_filled():
    (each,) = needs(SAC, Wide, 1000)

    assert each.memory == pytest.approx(1000 * 2 * 348 * 4, rel=0.25)


def test_a_member_that_cannot_fit_is_refused(monkeypatch):
    monkeypatch.setattr(placement, "available_memory", lambda device: 2 * GB)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000 * GB))

    with pytest.raises(fnrl.FnrlError, match=r"needs 2.8 GB .* 2.0 GB is .*lower buffer_size"):
        train(SAC, Wide, steps=10**6, seeds=64)


def test_checkpoints_that_cannot_fit_are_refused(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=50 * GB))

    with pytest.raises(fnrl.FnrlError, match=r"need 179.\d GB.* 50.0 GB; lower buffer_size"):
        train(SAC, Wide, steps=10**6, seeds=64, dir="run")


def test_only_static_settings_keep_members_apart():
    each = needs(PPO, Point, 8, {"target_kl": [None, 0.1, 0.2], "epochs": [1, 2]})

    assert [each.index(one) for one in each] == [0, 1, 2, 3, 2, 3]


@given(st.lists(st.integers(0, 2), min_size=1, max_size=300), st.integers(1, 9))
def test_every_member_is_in_one_shard_of_its_own_kind(kinds, workers):
    each = [Needs(GB // 10, 0, 0, 0, widest, "hidden") for widest in (5, 64, 1024)]
    members = [(kind, seed) for seed, kind in enumerate(kinds)]

    layout = shards.split(members, each, workers, 20 * GB)

    assert sorted(member for shard in layout for member in shard) == sorted(members)
    for shard in layout:
        (kind,) = {kind for kind, _ in shard}
        assert len(shard) <= each[kind].widest
        assert workers * len(shard) * each[kind].memory <= 20 * GB
