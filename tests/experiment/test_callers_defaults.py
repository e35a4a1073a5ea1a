"""A stored policy acts the same whatever torch's defaults are in the process that loads it."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

import fnrl
from tests.experiment.runs import PPO, train

FAR = np.array([[1e9], [1e9 + 1]])


class FarAway(gym.Env):
    """Action 0 pays at 1e9, and action 1 at 1e9 + 1, which are one number in float32."""

    observation_space = spaces.Box(0, 2e9, (1,), np.float64)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = self.np_random.integers(2)
        return FAR[self.side], {}

    def step(self, action):
        return FAR[self.side], float(action == self.side), True, False, {}


@pytest.mark.slow
def test_a_float64_policy_keeps_its_precision_under_float32(float64):
    algo = fnrl.PPO(hidden=(), rollout_steps=16, batch_size=16, lr=0.05, normalize_obs=True)
    train(algo, FarAway, seeds=1, steps=256, dir="run")
    torch.set_default_dtype(torch.float32)

    run = fnrl.load("run")
    policy = run.members[0].policy()
    policy.export("a.pt2")
    policy.export("a.onnx")

    assert run.evaluate(env=FarAway).mean() == 1
    assert policy.act(FAR).tolist() == [0, 1]
    assert torch.export.load("a.pt2").module()(torch.tensor(FAR)).tolist() == [0, 1]
    assert onnxruntime.InferenceSession("a.onnx").run(None, {"obs": FAR})[0].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("change", "value", "usual"),
    [
        (torch.set_default_dtype, torch.float64, torch.float32),
        (torch.set_default_device, "meta", None),
        (torch.set_num_threads, 2, 1),
    ],
)
def test_no_default_changes_a_bit_of_an_action(change, value, usual):
    def results():
        run = fnrl.load("run")
        return run.members[0].policy().act(obs).tobytes(), run.scores().to_csv()

    train(PPO.replace(hidden=(300, 300), normalize_obs=True), seeds=1, dir="run")
    obs = np.random.default_rng(0).normal(size=(64, 2))
    expected = results()
    change(value)
    try:
        assert results() == expected
    finally:
        change(usual)
