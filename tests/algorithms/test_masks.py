from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from hypothesis import given, strategies
from torch import nn

import fnrl
from fnrl import FnrlError, parts
from fnrl.envs.source import resolve
from fnrl.experiment.tools.check_env import check_env
from fnrl.kernels.exploration import legal_choice
from fnrl.nets.net import named_weights
from fnrl.testing import check_algorithm
from fnrl.testing.examples import NoiseEnv, example_inputs
from tests.masked import Corridor, Gates
from tests.recipes import recipes
from tests.support import run, tiny

NAMES = ["ppo", "trpo", "dqn"]
BOTH_WAYS = [False, pytest.param(True, marks=pytest.mark.compiled)]
train = partial(fnrl.train, steps=32, compile=False, progress=False)


def masked(name, **settings):
    return tiny(name)[0].replace(action_mask=True, **settings)


def vector(convention, count=2):
    return SyncVectorEnv([partial(Gates, convention)] * count)


ENVS = {
    **{name: partial(Gates, name) for name in ("info", "entry", "method")},
    **{f"vector {name}": partial(vector, name) for name in ("info", "method")},
    "batched": fnrl.Batched(lambda seeds: vector("entry", len(seeds))),
}


@pytest.mark.parametrize("env", ENVS)
@pytest.mark.parametrize("name", NAMES)
def test_no_illegal_action_is_sent(name, env):
    done = train(masked(name), ENVS[env])
    assert done.members[0].status == "finished"
    assert done.members[0].score > 0
    assert not np.isinf(done.dataframe().select_dtypes("number")).any().any()


@pytest.mark.parametrize("compile", BOTH_WAYS)
@pytest.mark.parametrize("broken", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("name", ["ppo-memory", "dqn-masked"])
def test_a_diverged_member_stays_legal(name, broken, compile):
    algo, env = tiny(name)
    trainer = run([algo.replace(schedule_steps=100)] * 2, [0, 1], env, compile, 16)
    for weight in named_weights(trainer.state).values():
        weight[1] = broken if weight.ndim == 2 else weight[1]
    while trainer.steps < 96:
        trainer.advance(96)
    returns = trainer.drain(final=True).episodes[None].total
    assert len(returns) > 20
    assert returns.min() >= 0


class Open(NoiseEnv):
    def action_masks(self, state):
        return state["state"] > -2


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("name", NAMES)
def test_a_mask_that_allows_everything_changes_nothing(name):
    plain, env = tiny(name)[0], Open(spaces.Discrete(3))
    ours, theirs = (run([algo], [0], env, False, 32).state for algo in (masked(name), plain))
    torch.testing.assert_close(named_weights(ours), named_weights(theirs), rtol=0, atol=1e-12)


@pytest.mark.usefixtures("float64")
def test_the_update_counts_legal_actions_only():
    algo = masked("ppo", batch_size=16, normalize_obs=False, entropy_coef=0.1)
    state, batch, noise = example_inputs(algo, resolve(NoiseEnv(spaces.Discrete(3))), 1)[0]
    weights, legal = state.actor.params.weights, batch.obs[..., -3:] > 0
    logits = parts.MLP((5, 8, 3)).apply(weights, batch.obs[..., :-3])
    entropies = [
        torch.distributions.Categorical(logits=row[own]).entropy()
        for row, own in zip(logits.flatten(0, 1), legal.flatten(0, 1), strict=True)
    ]
    moved, metrics = algo.update(state, batch, noise)
    assert not legal.all()
    torch.testing.assert_close(metrics["entropy"][0], torch.stack(entropies).mean())
    assert metrics["approx_kl"].abs() < 1e-12
    assert all(x.isfinite().all() for x in parts.leaves(moved))


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("double", [False, True])
def test_dqns_target_is_that_of_the_best_legal_action(double):
    def mean_target(q, target):
        return (q - target).square().mean(), {"goal": target.mean()}

    plain = {"normalize_obs": False, "normalize_reward": False, "batch_size": 32}
    algo = masked("dqn", **plain, double=double, critic_loss=mean_target)
    state, batch, noise = example_inputs(algo, resolve(NoiseEnv(spaces.Discrete(3))), 1)[0]
    values = parts.MLP((5, 8, 3), "relu").apply(state.target.weights, batch.next_obs[:, :-3])
    legal = batch.next_obs[:, -3:] > 0
    best = torch.stack([row[own].max() for row, own in zip(values, legal, strict=True)])
    expected = (batch.reward + 0.99 * ~batch.terminated * best).mean()
    torch.testing.assert_close(algo.update(state, batch, noise)[1]["goal"], expected)


@given(strategies.lists(strategies.booleans(), min_size=1, max_size=6).filter(any))
def test_exploration_is_uniform_over_the_legal_actions(flags):
    legal, draws = torch.tensor(flags), (torch.arange(60) + 0.5) / 60
    choice, uniform = torch.arange(len(flags)).repeat_interleave(60), draws.repeat(len(flags))
    taken = legal_choice(choice, legal.expand(len(choice), -1), uniform)
    assert (taken.bincount(minlength=len(flags)) * legal.sum() == len(taken) * legal).all()
    assert legal[legal_choice(choice, legal.expand(len(choice), -1), 1 + 0 * uniform)].all()


@pytest.mark.parametrize("convention", ["info", "entry"])
def test_a_mask_is_never_normalised(convention):
    trainer = run([masked("ppo")], [0], partial(Gates, convention), False, 16)
    obs = trainer.collectors[None]._envs.observe()[0]
    changed = parts.take(trainer.state, 0).experience.normalize_obs(obs) != obs
    assert changed.any(0).tolist() == (obs > 1).all(0).tolist()


class Picture(gym.ObservationWrapper):
    def __init__(self):
        super().__init__(Gates())
        self.observation_space = spaces.Box(0, 255, (1, 8, 8), np.uint8)

    def observation(self, obs):
        return np.full((1, 8, 8), 40 * obs[0], np.uint8)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_masks_combine_with_images(name):
    algo = masked(name, encoder="cnn", normalize_obs=False)
    assert train(algo, Picture).members[0].score > 0
    check_algorithm(algo, compile=False)


class Stuck(Gates):
    def _observe(self, legal=None):
        return super()._observe(0 if self.steps == 2 else legal)


class StuckCorridor(Corridor):
    def action_masks(self, state):
        return super().action_masks(state) & (state[1] != 2)


@pytest.mark.parametrize("env", [Stuck, StuckCorridor()])
def test_a_mask_with_no_legal_action_names_the_step(env):
    with pytest.raises(FnrlError, match="allows no action at step 2 "):
        train(masked("ppo"), env)


class Short(Gates):
    def _observe(self, legal=None):
        return super()._observe()[0], {"action_mask": [1, 0]}


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("CartPole-v1", "gives no mask"),
        (partial(Gates, "none"), "gives no mask"),
        ("Pendulum-v1", "needs discrete actions"),
        (Short, "needs 70 flags"),
        (fnrl.Batched(lambda seeds: vector("info", len(seeds))), "entry 'action_mask'"),
    ],
)
def test_a_missing_or_misshapen_mask_is_refused(env, message):
    with pytest.raises(FnrlError, match=message):
        train(masked("ppo"), env)


def test_a_q_network_of_another_width_is_refused():
    with pytest.raises(FnrlError, match="one output for each action"):
        train(recipes.qrdqn.replace(action_mask=True), Gates)


@pytest.mark.parametrize("name", NAMES)
def test_a_policy_takes_a_mask(name):
    train(masked(name), Gates, dir="run")
    policy, obs = fnrl.load("run").members[0].policy(), np.ones(2)
    assert [policy.act(obs, mask=row) for row in np.eye(70)[:3]] == [1, 2, 3]
    assert policy.act(np.ones((2, 2)), mask=np.eye(70)[5:7]).tolist() == [6, 7]
    for mask, message in ((None, "pass mask="), (np.zeros(70), "allows no action")):
        with pytest.raises(FnrlError, match=message):
            policy.act(obs, mask=mask)


@pytest.mark.parametrize("env", [Gates, partial(Gates, "entry"), Corridor()])
@pytest.mark.compiled
def test_check_env_keeps_to_a_mask(env):
    found = check_env(env)
    assert found.train.ok
    assert found.resume.ok
    assert "action_mask=True" in found.train.reason


class OnlyOne(gym.Env):
    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(2, np.float32), {}

    def step(self, action):
        assert action == 1
        return np.zeros(2, np.float32), 1.0, self.np_random.random() < 0.3, False, {}


class RulesOutZero(nn.Linear):
    def forward(self, x):
        return super().forward(x).masked_fill(torch.arange(2, device=x.device) == 0, -torch.inf)


@pytest.mark.parametrize(
    ("name", "network"),
    [("ppo", "actor_network"), ("trpo", "actor_network"), ("dqn", "critic_network")],
)
def test_minus_infinity_rules_an_action_out_without_the_setting(name, network):
    algo = tiny(name)[0].replace(**{network: RulesOutZero})
    done = train(algo.replace(hidden=(64, 64)) if name == "dqn" else algo, OnlyOne)
    assert done.members[0].status == "finished"
    assert done.evaluate(2, env=OnlyOne).min() >= 1
    assert not np.isinf(done.dataframe().select_dtypes("number")).any().any()
