from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import fnrl
from fnrl.algorithms.table import ALGORITHMS
from fnrl.parts import tree_map
from tests.experiment.runs import PPO, SAC, Point, run_python, same_tensors, train
from tests.support import tiny

FAR = np.float32([[1000.5, 999.0], [998.0, 1001.0], [1000.0, 1000.0]])


def plain_loss(ratio, advantage, *, scale=1.0):
    return -scale * (ratio * advantage).mean()


def network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 3), nn.LayerNorm(3), nn.Linear(3, outputs))


@pytest.fixture(scope="module")
def far(tmp_path_factory):
    """Trained on observations near 1000, with a loss of its own."""
    algo = PPO.replace(normalize_obs=True, policy_loss=plain_loss, lr=0.05)
    return train(algo, lambda: Point(1000.0), dir=tmp_path_factory.mktemp("far"))


def test_a_policy_normalises_applies_the_network_and_scales(far):
    member = far.members[1]
    policy, params = member.policy(), member.params
    mean, variance = policy.experience_moments_obs_mean, policy.experience_moments_obs_variance
    layers = [(params[f"actor.{i}.weight"].T, params[f"actor.{i}.bias"]) for i in (0, 1)]

    x = (torch.tensor(FAR) - mean) / variance.sqrt()
    x = torch.tanh(x @ layers[0][0] + layers[0][1]) @ layers[1][0] + layers[1][1]
    expected = x.clamp(-1, 1) * torch.tensor([5, 1]) + torch.tensor([5, -2])

    assert (mean - 1000).abs().max() < 3
    np.testing.assert_allclose(policy.act(FAR), expected, rtol=1e-5)
    np.testing.assert_allclose(policy(torch.tensor(FAR)), expected, rtol=1e-5)
    assert Point.action_space.contains(policy.act(FAR[0]))
    assert not any("critic" in name for name in policy.state_dict())


@pytest.mark.slow
def test_a_policy_is_the_same_in_a_new_process_without_its_loss(far):
    np.savez("expected", obs=FAR, action=far.members[1].policy().act(FAR))

    run_python(
        "import sys, fnrl, numpy as np; data = np.load('expected.npz')\n"
        "policy = fnrl.load(sys.argv[1]).members[1].policy()\n"
        "assert np.array_equal(policy.act(data['obs']), data['action'])\n"
        "assert not {'pandas', 'scipy', 'matplotlib'} & sys.modules.keys()",
        far.dir,
    )


@pytest.mark.slow
def test_exported_policies_run_where_fnrl_cannot_be_imported(far):
    cards = train(env="Blackjack-v1", steps=8).members[0].policy()
    hands = tuple(torch.tensor(part) for part in ([12, 20, 15], [3, 10, 1], [0, 1, 0]))
    cases = {"far": (far.members[1].policy(), torch.tensor(FAR)), "cards": (cards, hands)}
    for name, (policy, obs) in cases.items():
        policy.export(f"{name}.pt2")
        torch.save((obs, policy(obs)), f"{name}.pt")

    run_python(
        "import sys, torch; sys.modules['fnrl'] = sys.modules['gymnasium'] = None\n"
        "for name in ('far', 'cards'):\n"
        "    obs, action = torch.load(f'{name}.pt')\n"
        "    program = torch.export.load(f'{name}.pt2').module()\n"
        "    assert torch.equal(program(obs), action)\n"
        "first = tuple(part[:1] for part in obs)\n"
        "assert torch.equal(program(first), action[:1])"
    )


@pytest.mark.slow
def test_every_algorithm_gives_its_policy_after_load_and_exports_it():
    for name in ALGORITHMS:
        algo, env = tiny(name)
        trained = train(algo, env, steps=1, seeds=1, dir=name).members[0]
        task = "pole" if algo.multi_task else None
        policy = fnrl.load(name).members[0].policy(task)
        policy.observation_space.seed(0)
        obs = policy.observation_space.sample()

        assert policy.action_space.contains(policy.act(obs)), name
        np.testing.assert_equal(policy.act(obs), trained.policy(task).act(obs))
        policy.export(f"{name}.pt2")
        batch = tree_map(lambda x: torch.tensor(np.array([x] * 3)), obs)
        torch.testing.assert_close(torch.export.load(f"{name}.pt2").module()(batch), policy(batch))


def test_a_policy_says_what_it_takes(far):
    with pytest.raises(fnrl.FnrlError, match=r"act takes an observation of Box.* env.reset"):
        far.members[0].policy().act(Point().reset())


def test_a_discrete_action_goes_straight_into_the_environment():
    policy = train(env="FrozenLake-v1", steps=8, seeds=1).members[0].policy()
    env = gym.make("FrozenLake-v1")

    action = policy.act(env.reset(seed=0)[0])

    assert env.observation_space.contains(env.step(action)[0])


def test_a_loaded_run_asks_for_the_code_that_it_needs():
    algo = PPO.replace(actor_network=network)
    trained = train(algo, grid={"lr": [0.1]}, dir="run")
    run = fnrl.load("run")
    member = run.members[1]

    assert same_tensors(member.params, trained.members[1].params)
    with pytest.raises(fnrl.FnrlError, match=r"needs actor_network=network.*pass it as algo="):
        member.policy()
    with pytest.raises(fnrl.FnrlError, match=r"needs the environment Point.*pass it as env="):
        run.evaluate(algo=algo)
    with pytest.raises(fnrl.FnrlError, match="another observation_space"):
        run.evaluate(algo=algo, env="Pendulum-v1")
    with pytest.raises(fnrl.FnrlError, match=r"has no actor.*pass the algo that was trained"):
        fnrl.load("run", accept_edits=True).members[1].policy(algo=PPO)
    assert np.array_equal(run.evaluate(2, algo=algo, env=Point), trained.evaluate(2))
    assert same_tensors(member.replay(algo=algo, env=Point).params, member.params)


def test_the_runs_own_environment_gets_its_env_kwargs_again():
    trained = train(env_kwargs={"centre": 5.0}, steps=8, dir="run")
    run, expected = fnrl.load("run"), trained.evaluate(2)

    assert np.array_equal(run.evaluate(2, env=Point), expected)
    assert same_tensors(run.members[0].replay(env=Point).params, run.members[0].params)
    assert not np.array_equal(run.evaluate(2, env=partial(Point, centre=0.0)), expected)


def test_env_kwargs_that_json_may_have_changed_are_asked_for(monkeypatch):
    monkeypatch.setitem(gym.registry, "Mine-v0", gym.envs.registration.EnvSpec("Mine-v0", Point))
    train({"a": PPO}, {"x": Point, "y": "Mine-v0"}, env_kwargs={"centre": (1, 2)}, dir="run")
    run = fnrl.load("run")

    with pytest.raises(fnrl.FnrlError, match="pass a factory"):
        run.members[0].replay(env=Point)
    with pytest.raises(fnrl.FnrlError, match="pass it as env="):
        run.members[-1].replay()


def test_code_that_is_not_the_runs_is_refused():
    def edited(inputs, outputs):
        return nn.Sequential(*network(inputs, outputs), nn.Tanh())

    run = train(PPO.replace(actor_network=network), steps=8, dir="run")
    other = PPO.replace(actor_network=edited)

    with pytest.raises(fnrl.FnrlError, match=r"actor_network: 'network' -> 'edited'.*accept_edits"):
        run.members[0].policy(algo=other)
    accepted = fnrl.load("run", accept_edits=True).members[0].policy(algo=other)
    assert accepted.act(np.float32([9, 9])) != pytest.approx(run.members[0].policy().act([9, 9]))
    with pytest.raises(fnrl.FnrlError, match="env is not the one that was trained"):
        run.members[0].replay(env=lambda: Point(1.0))
    with pytest.raises(fnrl.FnrlError, match="unknown environment 'point2'"):
        run.evaluate(env={"point2": lambda: Point(1.0)})
    with pytest.raises(fnrl.FnrlError, match="unknown variant 'pop'"):
        run.evaluate(algo={"pop": PPO})


def test_replay_gives_the_same_bits_in_any_slot():
    run = train(SAC, grid={"tau": [0.1, 0.5]}, steps=12)

    for member in run.members[::3]:
        assert same_tensors(member.replay().params, member.params)
    assert not same_tensors(run.members[0].params, run.members[2].params)


def test_eager_replay_starts_from_the_checkpoint_before_the_end():
    def watched(ratio, advantage):
        calls.append(None)
        return plain_loss(ratio, advantage)

    calls = []
    for steps in (16, 24):
        member = train(PPO.replace(policy_loss=watched), steps=steps, dir="run").members[1]
    calls.clear()

    again = member.replay(compile=False)

    assert len(calls) == 1
    assert same_tensors(again.params, member.params)


@pytest.mark.slow
@pytest.mark.compiled
def test_compiled_replay_gives_the_same_bits_after_load():
    train(*tiny("ppo"), steps=64, seeds=3, compile=True, dir="run")
    member = fnrl.load("run").members[2]

    assert same_tensors(member.replay().params, member.params)
    torch.testing.assert_close(
        member.replay(compile=False).params, member.params, atol=1e-4, rtol=0
    )


def test_a_float64_run_keeps_its_precision(float64):
    train(steps=8, dir="run")
    torch.set_default_dtype(torch.float32)
    run = fnrl.load("run")

    assert run.members[0].params["actor.0.bias"].dtype == torch.float64
    assert Point.action_space.contains(run.members[0].policy().act(FAR[0]))
    assert np.isfinite(run.evaluate(1, env=Point)).all()
