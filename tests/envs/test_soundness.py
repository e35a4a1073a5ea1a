"""The check that `train` and `check-env` share."""

import random
import time
import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import fnrl
from fnrl.envs.source import resolve
from fnrl.experiment.tools.check_env import check_env
from tests import flawed
from tests.envs.toys import TensorCounter
from tests.experiment.runs import PPO, same_tensors, train


def heard(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = call()
    return result, [str(each.message) for each in caught]


class TensorPastTheEnd(TensorCounter):
    observation_space = spaces.Discrete(2)

    def observe(self, state):
        return state["count"][0].long()


FLAWS = [
    (flawed.OwnGenerator, "seed", "every new instance plays the same episodes"),
    (flawed.Entropic, "seed", "ignores the seed of reset, so no result can be repeated"),
    (flawed.WearsOut, "seed", "carries state from one episode to the next"),
    (flawed.ClassAttribute, "independence", "the class attribute ClassAttribute.board"),
    (flawed.ModuleGlobal, "independence", "the module global WIND"),
    (flawed.PastTheEnd, "spaces", "becomes all zeros"),
    (TensorPastTheEnd, "spaces", "becomes all zeros"),
    (flawed.OutOfBounds, "spaces", "mend the bounds or the values"),
]


@pytest.mark.parametrize(("env", "kind", "cause"), FLAWS)
def test_train_warns_once_of_a_flaw_and_the_check_names_it_alone(env, kind, cause, monkeypatch):
    monkeypatch.setattr("fnrl.envs.soundness.bridged.PLAY_SECONDS", 60)  # however busy the machine
    _, messages = heard(lambda: train(env=env, steps=8))
    findings = resolve(env).findings

    assert [cause in message for message in messages] == [True]
    assert [name for name in findings._fields[:4] if getattr(findings, name).ok is False] == [kind]


def test_check_env_tells_the_seed_from_the_neighbours():
    answers = {
        env: {line[2:17].strip(): line[18:22].strip() for line in str(check_env(env)).split("\n")}
        for env in (flawed.Lottery, flawed.Entropic, flawed.ClassAttribute)
    }
    found = [(own["follow its seed"], own.get("independent")) for own in answers.values()]
    assert found == [("yes", "yes"), ("no", None), ("yes", "no")]


def test_an_environment_with_no_end_is_told_of_time_limits(monkeypatch):
    monkeypatch.setattr("fnrl.envs.soundness.bridged.MAX_EPISODE_STEPS", 1200)
    monkeypatch.setattr("fnrl.envs.soundness.bridged.ENDING_SECONDS", 60)
    ending = resolve(flawed.Endless).findings.ending
    assert (ending.ok, "TimeLimit" in ending.reason) == (False, True)


@pytest.mark.filterwarnings("ignore:.*ignores the seed")
@pytest.mark.parametrize("env", [flawed.OwnGenerator, flawed.Entropic])
def test_an_environment_that_ignores_its_seed_is_scored_on_distinct_episodes(env):
    returns = train(env=env, seeds=1).evaluate(100, env=env)[0]

    assert len(set(returns)) == 100
    assert returns.mean() == pytest.approx(5, abs=1.5)  # five standard errors


def test_a_stray_choice_that_only_training_meets_is_reported_once():
    env = partial(flawed.PastTheEnd, after=40)
    assert resolve(env).findings.spaces.ok

    _, messages = heard(lambda: train(PPO.replace(rollout_steps=32), env, seeds=1, steps=384))

    assert ["becomes all zeros" in message for message in messages] == [True]


@pytest.mark.parametrize("mode", ["sync", "async", "vector_entry_point"])
def test_the_time_limit_of_a_vector_is_the_one_that_it_was_made_with(mode):
    make = partial(gym.make_vec, "CartPole-v1", vectorization_mode=mode, max_episode_steps=2000)
    is_native = mode == "vector_entry_point"
    env = fnrl.Batched(lambda seeds: make(len(seeds))) if is_native else partial(make, 2)

    assert heard(lambda: resolve(env))[0].max_steps == 2000


def test_scores_are_not_cut_at_the_registered_time_limit():
    make = partial(gym.make_vec, "MountainCar-v0", 2, "sync", max_episode_steps=210)
    assert train(env=make, seeds=1).members[0].score == -210


def test_a_sound_environment_gets_no_warning_and_the_check_changes_no_result(monkeypatch):
    checked, messages = heard(lambda: train(env=flawed.Lottery))
    monkeypatch.setattr("fnrl.envs.soundness.bridged.MOST_STEPS", 2)

    assert messages == []
    assert same_tensors(checked.members[1].params, train(env=flawed.Lottery).members[1].params)


@pytest.mark.parametrize("env", [flawed.Global, flawed.PythonGlobal, flawed.TorchGlobal])
def test_the_check_leaves_the_global_generators_as_they_were(env):
    def draws(between):
        np.random.seed(0), random.seed(0), torch.manual_seed(0)
        between()
        return np.random.random(), random.random(), torch.rand(()).item()

    assert draws(lambda: resolve(env)) == draws(lambda: None)


def test_an_expensive_environment_is_made_twice_and_stepped_eight_times():
    calls = []

    class Slow(flawed.Lottery):
        def __init__(self):
            calls.append("made")

        def step(self, action):
            calls.append("step")
            time.sleep(0.06)
            return super().step(action)

    assert resolve(lambda: gym.wrappers.TimeLimit(Slow(), 3)).findings.independence.ok
    assert (calls.count("made"), calls.count("step")) == (2, 8)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["Blackjack-v1", "FrozenLake-v1", "LunarLander-v3", "minigrid:MiniGrid-MemoryS7-v0"]
)
def test_real_environments_raise_no_false_alarm(name):
    def make():
        env = gym.make(name)
        return gym.wrappers.FilterObservation(env, ["image"]) if "MiniGrid" in name else env

    findings = resolve(make).findings
    assert [findings.seed.ok, findings.independence.ok, findings.spaces.ok] == [True] * 3
    assert findings.ending.ok is not False
