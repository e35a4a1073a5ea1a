"""`fnrl.train` itself on a GPU. `scripts/gpu` runs these first."""

from functools import partial

import gymnasium as gym
import pytest
from torch.testing import assert_close

import fnrl
from tests.experiment.runs import train
from tests.goals import TensorWalk, Walk
from tests.pictures import Dot, stacked
from tests.recipes import recipes
from tests.support import EVERY_FORM, tiny

pytestmark = [pytest.mark.gpu, pytest.mark.compiled]

RESETS = {"intervention": recipes.reset_networks, "intervene_every": 18}
# Changes to an algorithm's tiny form, and its environment.
PARTS = {
    "ppo-pixels": ({"encoder": "cnn"}, Dot()),
    "dqn-pixels": ({"encoder": "cnn", "normalize_obs": False}, stacked),
    "dqn-priorities": ({"prioritized": True, "n_step": 3}, "CartPole-v1"),
    "dqn-hindsight": ({"hindsight": 2}, Walk),
    "sac-hindsight": ({"hindsight": 2}, TensorWalk(continuous=True)),
    "sac-resets": (RESETS, "Pendulum-v1"),
    "ppo-mujoco": ({}, "Hopper-v5"),
    "sac-gymnasium": ({}, partial(gym.make, "Pendulum-v1", max_episode_steps=5)),
}


def form(name):
    if name not in PARTS:
        return tiny(name)
    changes, env = PARTS[name]
    return tiny(name.partition("-")[0])[0].replace(**changes), env


def weights(run):
    return [member.params for member in run.members]


def test_ppo_learns_cartpole(device):
    algo = fnrl.preset("ppo", "CartPole-v1")

    run = train(algo, "CartPole-v1", steps=50_000, seeds=32, device=device, compile=True)

    assert run.scores()["score"].median() > 400


@pytest.mark.parametrize("name", [*PARTS, *EVERY_FORM])
def test_a_run_follows_the_cpu_and_resumes_to_the_same_bits(name, device):
    algo, env = form(name)
    algo, options = algo.replace(schedule_steps=100), {"device": device, "compile": True}

    train(algo, env, steps=32, dir="halves", **options)
    resumed = train(algo, env, steps=96, dir="halves", **options)
    unbroken = train(algo, env, steps=96, **options)

    assert [member.status for member in resumed.members] == ["finished"] * 2
    assert_close(weights(resumed), weights(unbroken), atol=0, rtol=0)
    assert_close(weights(unbroken), weights(train(algo, env, steps=96)), atol=1e-3, rtol=1e-2)
