"""Tiny eager runs, and ways to compare them."""

import os
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import psutil
import torch

import fnrl
from fnrl.experiment.store.checkpoints import last_checkpoint
from fnrl.experiment.store.files import read_tensors

ROOT = Path(__file__).parents[2]
PPO = fnrl.PPO(hidden=(4,), num_envs=2, rollout_steps=4, batch_size=8, epochs=1, schedule_steps=1e6)
SAC = fnrl.SAC(
    hidden=(4,), train_freq=4, batch_size=4, buffer_size=10, learning_starts=4, schedule_steps=1e6
)


class Point(gym.Env):
    """Episodes of three steps, near `centre`, with lopsided action bounds."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gym.spaces.Box(np.float32([0, -3]), np.float32([10, -1]))

    def __init__(self, centre=0.0):
        self.centre = centre

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.time = self.np_random.normal(size=2), 0
        return np.float32(self.place + self.centre), {}

    def step(self, action):
        self.place, self.time = self.place + 0.1 * (action - [5, -2]), self.time + 1
        reward = -float(self.place @ self.place)
        return np.float32(self.place + self.centre), reward, False, self.time == 3, {}


def train(algo=PPO, env=Point, **options):
    defaults = {"steps": 16, "seeds": 2, "compile": False, "progress": False, "workers": 1}
    return fnrl.train(algo, env, **defaults | options)


def stop_at(steps):
    return lambda progress: progress.stop() if progress.steps >= steps else None


def same_tensors(a, b):
    return a.keys() == b.keys() and all(
        a[name].numpy().tobytes() == b[name].numpy().tobytes() for name in a
    )


def everything_stored(directory):
    """Every tensor of each shard's last checkpoint, and the rows that its replay holds."""
    found = {}
    for shard in sorted(Path(directory, "shards").iterdir()):
        checkpoint = last_checkpoint(shard)
        tensors = read_tensors(checkpoint.path)
        # The open window's float64 sums depend on when they were added up; the tables have them.
        found |= {(shard.name, n): x for n, x in tensors.items() if not n.startswith("logbook")}
        for buffer, files in checkpoint.rows.items():
            for file in files:
                found |= numbered_rows((shard.name, buffer), read_tensors(shard / file))
    return found


def numbered_rows(place, stored):
    spans = zip(stored.pop("first").tolist(), stored.pop("end").tolist(), strict=True)
    numbers = [(slot, row) for slot, span in enumerate(spans) for row in range(*span)]
    return {
        (*place, *number): torch.cat([x[index].flatten().double() for x in stored.values()])
        for index, number in enumerate(numbers)
    }


def assert_same_run(directory, unbroken):
    """`unbroken` was saved once, so it holds exactly the rows that are still in replay."""
    got, expected = everything_stored(directory), everything_stored(unbroken)
    different = [name for name, x in expected.items() if not same_tensors({0: got[name]}, {0: x})]
    assert not different, different[:10]
    runs = fnrl.load(directory), fnrl.load(unbroken)
    assert {member.status for member in runs[0].members} == {"finished"}
    for table in (fnrl.Run.episodes, fnrl.Run.scores):
        pd.testing.assert_frame_equal(*map(table, runs), check_exact=True)
    pd.testing.assert_frame_equal(*(run.dataframe() for run in runs), rtol=1e-6)


def start_python(code, *arguments, **options):
    """A new process that can import the tests."""
    env = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    return subprocess.Popen([sys.executable, "-c", code, *arguments], env=env, **options)


def run_python(code, *arguments):
    with start_python(code, *arguments) as process:
        assert process.wait() == 0


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
