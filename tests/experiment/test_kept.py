"""`log_info`, `keep_every`, sampled evaluations, and members that a callback stops."""

from functools import partial
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import fnrl
from fnrl import random
from tests.experiment.runs import PPO, SAC, Point, assert_same_run, same_tensors, train


class Telling(Point):
    """Its info has the return so far, and so can be checked against any table."""

    def reset(self, **how):
        self.total = 0.0
        return super().reset(**how)[0], {"total": 99.0}

    def step(self, action):
        obs, reward, terminated, truncated, _ = super().step(action)
        self.total += reward
        info = {
            "total": self.total,
            "step": np.array([self.time]),
            "last": {"far": self.total < -5},
        }
        return obs, reward, terminated, truncated, info | {"name": "3"}


class TensorTelling(fnrl.TensorEnv):
    observation_space, action_space, max_steps = (
        gym.spaces.Box(-9, 9, (1,)),
        gym.spaces.Discrete(2),
        3,
    )

    def reset(self, key):
        return torch.zeros(2, device=key.device)

    def observe(self, state):
        return state[:1]

    def step(self, state, action, key):
        reward = -3 * random.uniform(key, ()) - action
        return state + torch.stack([reward, torch.ones_like(reward)]), reward, False

    def info(self, state):
        return {"total": state[0], "step": state[1], "last": {"far": state[0] < -5}}


class SameStep(gym.vector.VectorEnv):
    metadata: ClassVar = {"autoreset_mode": AutoresetMode.SAME_STEP}

    def __init__(self, seeds):
        inner = SyncVectorEnv([Telling] * len(seeds), autoreset_mode=AutoresetMode.SAME_STEP)
        self.num_envs, self.step = len(seeds), inner.step
        self.reset = lambda **_: inner.reset(seed=seeds)
        self.single_observation_space, self.single_action_space = (
            Point.observation_space,
            Point.action_space,
        )


TELLING = {
    "bridge": Telling,
    "vector": lambda: SyncVectorEnv([Telling] * 2),
    "batched": fnrl.Batched(lambda seeds: SyncVectorEnv([Telling] * len(seeds))),
    "same step": fnrl.Batched(SameStep),
    "tensor": TensorTelling(),
}


@pytest.mark.parametrize(
    ("kind", "compile"),
    [(kind, False) for kind in TELLING]
    + [pytest.param(kind, True, marks=pytest.mark.compiled) for kind in ("bridge", "tensor")],
)
def test_info_is_that_of_each_episodes_last_step(kind, compile):
    keys = ["total", "step", "last.far"]
    run = train(env=TELLING[kind], log_info=keys, eval_every=24, steps=48, compile=compile)
    episodes, scores, metrics = (
        run.episodes(),
        run.scores(),
        run.dataframe().dropna(subset="eval_return"),
    )
    assert len(episodes) == 32 and (episodes["step_info"] == 3).all()
    assert (episodes["last.far"] == (episodes["return"] < -5)).all()
    for logged, known in [
        (episodes["total"], episodes["return"]),
        (scores["total"], scores["score"]),
        (metrics["eval_total"], metrics["eval_return"]),
        (run.evaluate(3, metric="total"), run.evaluate(3)),
    ]:
        np.testing.assert_allclose(logged, known, rtol=1e-5)


def test_batched_mujoco_logs_the_info_that_gymnasium_gives():
    how = {"log_info": ["x_position", "reward_ctrl"], "seeds": 1}
    kwargs = {"max_episode_steps": 3}
    batched = train(env="Hopper-v5", env_kwargs=kwargs, **how).episodes()
    bridged = train(env=partial(gym.make, "Hopper-v5", **kwargs), **how).episodes()
    assert batched["x_position"].nunique() == 4
    pd.testing.assert_frame_equal(batched, bridged)


def test_logged_info_resumes_compares_and_need_not_be_named_again():
    variants, how = {"a": PPO, "b": PPO.replace(lr=0.1)}, {"env": Telling, "seeds": 10}
    train(variants, log_info="total", dir="parts", steps=8, **how)
    run = train(variants, dir="parts", **how)
    train(variants, log_info=["total"], dir="whole", **how)
    assert_same_run("parts", "whole")
    by_total, by_return = run.compare("a", "b", metric="total"), run.compare("a", "b")
    assert by_total.difference == pytest.approx(by_return.difference, rel=1e-4)
    assert "by total" in str(by_total)
    with pytest.raises(fnrl.FnrlError, match="did you mean 'total'"):
        run.compare("a", "b", metric="totl")


@pytest.mark.parametrize(
    ("env", "log_info", "message"),
    [
        (Telling, ["succes"], r"'succes', but an episode ended with \['total'"),
        (Telling, ["name"], r"one number, but info\['name'\] is"),
        (Telling, [3], "must list up to 100 keys"),
        (Telling, {"other": ["total"]}, "unknown environment in log_info"),
        (TensorTelling(), ["succes"], "'succes', but an episode ended"),
        ("CartPole-v1", ["total"], "has no info"),
    ],
)
def test_a_bad_key_is_refused_before_anything_is_stored(env, log_info, message, tmp_path):
    with pytest.raises(fnrl.FnrlError, match=message):
        train(env=env, log_info=log_info, dir="run")
    assert not (tmp_path / "run").exists()


def test_a_kept_policy_is_that_of_a_run_that_ended_there():
    train(keep_every=12, steps=16, dir="run")
    train(steps=40, dir="run")
    member = fnrl.load("run").members[1]
    for step, whole in ((12, 16), (24, 24), (36, 40)):
        then, ended = member.at(step), train(steps=step).members[1]
        assert then.steps == whole and same_tensors(then.params, ended.params)
        assert (then.policy().act([1, 2]) == ended.policy().act([1, 2])).all()
    with pytest.raises(fnrl.FnrlError, match=r"the nearest are at \[16, 24, 40\]"):
        member.at(30)
    assert train(init=member.at(12), steps=8).members[0].parent["steps"] == 16


class Coin(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def reset(self, **_):
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), float(action), True, False, {}


def one_in_five(inputs, outputs):
    layer = torch.nn.Linear(inputs, outputs)
    layer.weight.data[:], layer.bias.data[:] = 0, torch.tensor([0.8, 0.2]).log()
    return layer


@pytest.mark.parametrize(
    "algo",
    [
        PPO.replace(actor_network=one_in_five, lr=0.0),
        fnrl.DQN(
            critic_network=one_in_five, lr=0.0, epsilon_end=0.4, learning_starts=0, num_envs=3
        ),
    ],
)
def test_sampling_draws_from_the_policy_that_training_acts_with(algo):
    run = train(algo, Coin, seeds=1)
    assert not run.evaluate(20).any()
    assert run.evaluate(600, greedy=False).mean() == pytest.approx(0.2, abs=0.05)


@pytest.mark.parametrize("algo", [SAC, PPO.replace(memory="gru", memory_size=4)])
def test_sampling_follows_its_seed_and_differs_from_greedy_play(algo):
    from tests.support import tiny

    run = train(algo, tiny("td3-episodic")[1])
    sampled = run.evaluate(3, greedy=False)
    assert (sampled == run.evaluate(3, greedy=False)).all()
    assert (sampled != run.evaluate(3)).all()


@pytest.mark.parametrize(
    ("algo", "env", "compile"),
    [
        (PPO, Point, False),
        (SAC, Point, False),
        (PPO, TensorTelling(), False),
        pytest.param(PPO, TensorTelling(), True, marks=pytest.mark.compiled),
    ],
)
@pytest.mark.slow
def test_a_callback_stops_single_members_for_good(algo, env, compile):
    def stop_the_middle(progress):
        if progress.steps >= 16:
            progress.stop(np.arange(3) == 1)

    how = {"algo": algo, "env": env, "seeds": 3, "compile": compile}
    train(callback=stop_the_middle, steps=32, dir="run", **how)
    run, whole, short = (
        train(steps=48, dir="run", **how),
        train(steps=48, **how),
        train(steps=16, **how),
    )
    assert [(m.status, m.steps) for m in run.members] == [
        ("finished", 48),
        ("stopped", 16),
        ("finished", 48),
    ]
    for member, like in zip(run.members, (whole, short, whole), strict=True):
        assert same_tensors(member.params, like.members[member.index].params)
        assert member.score == like.members[member.index].score
    assert run.episodes().query("member == 1")["step"].max() <= 16


def test_stopped_members_take_no_more_steps_and_all_stopped_ends_the_run():
    steps = []

    class Counted(Point):
        def step(self, action):
            steps.append(1)
            return super().step(action)

    def counted(**how):
        steps.clear()
        train(env=Counted, **how)
        return len(steps)

    assert counted(steps=80) - counted(steps=80, callback=lambda p: p.stop([0])) == 72
    assert counted(steps=8) == counted(steps=160, callback=lambda p: p.stop([0, 1]))
    with pytest.raises(fnrl.FnrlError, match="indices of members below 2"):
        train(callback=lambda p: p.stop([2]))
