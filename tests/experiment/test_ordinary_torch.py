"""Distributions, attention and torch's own draws, in the losses and networks of a whole run."""

import math

import gymnasium as gym
import pytest
import torch
from torch import nn
from torch.distributions import Beta, Normal
from torch.nn import functional as F

import fnrl
from bench.reliability.breadth.check import check
from fnrl.engine.calls import make_call
from tests.experiment.runs import PPO, everything_stored, same_tensors, train

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error:.*performance drop")
WAYS = [
    pytest.param(True, id="kernel", marks=pytest.mark.compiled),
    pytest.param("inductor", marks=[pytest.mark.compiled, pytest.mark.inductor]),
]


class Attending(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.embed, self.head = nn.Linear(1, 4), nn.Linear(4 * inputs, outputs)
        self.layer = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)

    def forward(self, x):
        return self.head(self.layer(self.embed(x[..., None])).flatten(1))


def noisy_likelihood(value, returns):
    side = F.one_hot((returns > value).long(), 2)[:, 0]
    noise = Normal(0.0, 0.1).sample(value.shape)
    loss = -((1 + side) * Normal(value, 1.0).log_prob(returns + noise)).mean()
    return loss, {"noise": noise[0]}


def by_hand(value, returns):
    return 0.5 * (value - returns).square().mean()


def trained_critics(directory, algo, **options):
    train(algo, dir=directory, **options)
    found = {name: x for name, x in everything_stored(directory).items() if "critic" in name[1]}
    assert found
    return found


@pytest.mark.parametrize("compile", WAYS)
def test_a_compiled_run_equals_the_eager_one(compile, tmp_path, float64):
    algo = PPO.replace(value_loss=noisy_likelihood, critic_network=Attending)

    eager, compiled = (
        trained_critics(tmp_path / str(x), algo, compile=x) for x in (False, compile)
    )

    torch.testing.assert_close(compiled, eager)


def test_a_likelihood_trains_as_its_formula_does(tmp_path):
    def likelihood(value, returns):
        return -Normal(value, 1.0).log_prob(returns).mean()

    ours, expected = (
        trained_critics(tmp_path / loss.__name__, PPO.replace(value_loss=loss))
        for loss in (likelihood, by_hand)
    )

    torch.testing.assert_close(ours, expected)


def test_draws_in_a_loss_follow_the_seed_through_a_resume(tmp_path):
    algo, before = PPO.replace(value_loss=noisy_likelihood), torch.get_rng_state()

    train(algo, dir=tmp_path / "whole", steps=32)
    assert torch.get_rng_state().equal(before)
    for steps in (16, 32):
        torch.rand(1)
        run = train(algo, dir=tmp_path / "resumed", steps=steps)

    assert same_tensors(*(everything_stored(tmp_path / name) for name in ("whole", "resumed")))
    assert run.dataframe()["noise"].is_unique


@pytest.mark.parametrize("compile", [False, *WAYS])
def test_a_negative_scale_stops_the_run(compile):
    def mistaken(value, returns):
        return -Normal(value, -value.exp()).log_prob(returns).mean()

    with pytest.raises(fnrl.FnrlError, match=r"test_ordinary_torch.py:\d+: Normal needs its scale"):
        train(PPO.replace(value_loss=mistaken), compile=compile)


class Drifting(fnrl.TensorEnv):
    observation_space = gym.spaces.Box(-math.inf, math.inf, (2,))
    action_space = gym.spaces.Discrete(2)
    max_steps = 5

    def reset(self, key):
        with fnrl.random.seeded(key):
            return Beta(2.0, 3.0).sample((2,))

    def observe(self, state):
        return state

    def step(self, state, action, key):
        drift = torch.zeros(2)
        drift[0] = state[1]
        with fnrl.random.seeded(key):
            state = Normal(state + drift + F.one_hot(action, 2), 0.1).sample()
        return state, -state.abs().sum(), False


def test_a_tensor_environment_may_draw_from_distributions():
    returns = [train(env=Drifting()).episodes()["return"] for _ in range(2)]

    assert len(returns[0]) == 4 and returns[0].is_unique and returns[0].equals(returns[1])


@pytest.mark.compiled
@pytest.mark.parametrize("name", ["C51", "ReparameterizedBeta", "NormalizedWeights"])
def test_a_sample_of_the_breadth_cases_is_fast_and_right(name):
    assert check(name, make_call(True)) == ("fast", "")


@pytest.mark.filterwarnings("error")
def test_an_uncompiled_run_refuses_as_a_compiled_one_does():
    class Stray(fnrl.PPO):
        def act(self, state, obs, *args):
            return super().act(state, obs + torch.randn(2), *args)

    def selecting(value, returns):
        return value[returns > 0].sum()

    with pytest.raises(fnrl.FnrlError, match=r"ordinary_torch.py:\d+: .*fnrl.random.seeded"):
        train(Stray(num_envs=2, rollout_steps=4, batch_size=8))
    with pytest.raises(fnrl.FnrlError, match=r"ordinary_torch.py:\d+: .*weigh by the mask"):
        train(PPO.replace(value_loss=selecting))


def test_a_policy_that_uses_a_distribution_is_exported(tmp_path):
    class Scoring(nn.Linear):
        def forward(self, x):
            return Normal(super().forward(x), 1.0).log_prob(x)

    policy, obs = train(PPO.replace(actor_network=Scoring)).members[0].policy(), torch.ones(3, 2)

    policy.export(tmp_path / "policy.pt2")

    torch.testing.assert_close(
        torch.export.load(tmp_path / "policy.pt2").module()(obs), policy(obs)
    )
    with pytest.raises(ValueError, match="scale"):
        Normal(0.0, -1.0)
