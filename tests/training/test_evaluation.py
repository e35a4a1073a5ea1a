"""Whole episodes, the cap on their length, and where and how members are scored."""

import gymnasium as gym
import numpy as np
import pytest

import fnrl
from fnrl.envs.tensor.builtin import TWINS
from fnrl.experiment.analysis.summary import summary
from fnrl.experiment.run import scoreboard
from tests.envs.task.shaped import AddsOne, Names, Pays, stacked
from tests.experiment.runs import Point, train


class Long(Pays):
    """It truncates itself, as an Atari game does."""

    def step(self, action):
        self.time += 1
        return np.float32([0]), 1.0, False, self.time == 27_000, {}


class PaysMore(Pays):
    pay = 7.0


class Corridor(gym.Env):
    """Sutton and Barto's example 13.1: all states look alike, and the second swaps the actions."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return 0, {}

    def step(self, action):
        self.place = max(0, self.place + (1 if bool(action) != (self.place == 1) else -1))
        return 0, -1.0, self.place == 3, False, {}


class GetsRicher(Pays):
    pay = 0.0

    def reset(self, **how):
        self.pay += 1
        return super().reset(**how)


class Strays(Pays):
    """Too late for its check to see."""

    observation_space, length = gym.spaces.Discrete(2), 3000

    def reset(self, **how):
        return 0, super().reset(**how)[1]

    def step(self, action):
        return 5 * (self.time > 2000), *super().step(action)[1:]


def corridor():
    return gym.wrappers.TimeLimit(Corridor(), 200)


def told(run):
    return summary(scoreboard(run))


def test_the_summary_names_what_scores_leave_out_and_nothing_else():
    shaped = train(env=stacked(Pays, gym.wrappers.RecordEpisodeStatistics, AddsOne), steps=400)
    assert "rewards and endings: AddsOne (outside the episode statistics)." in told(shaped)
    plain = told(train(env=stacked(Pays, AddsOne), steps=400))
    assert "leave out" not in plain and "eval_greedy" not in plain and "no score" not in plain


@pytest.mark.slow
def test_an_episode_is_scored_whole():
    run = train(env=Pays, seeds=1)
    assert run.evaluate(1, env=Long).tolist() == [[27_000]]


@pytest.mark.parametrize(("env", "length"), [(Pays, 10), (TWINS["Pendulum-v1"], 200)])
def test_a_member_has_a_score_only_if_its_episodes_end_within_the_cap(env, length):
    whole, cut = (train(env=env, eval_max_steps=cap, eval_every=16) for cap in (length, length - 1))

    assert whole.scores()["score"].tolist() == train(env=env).scores()["score"].tolist()
    assert cut.scores()["score"].isna().all() and np.isnan(cut.evaluate(2)).all()
    assert cut.dataframe()["eval_return"].isna().all()
    assert {member.status for member in cut.members} == {"finished"}


def test_a_looping_policy_has_no_score():
    run = train(env="CliffWalking-v1", eval_max_steps=300)
    assert run.scores()["score"].isna().all()
    assert (
        "has not ended after 300 steps" in told(run)
        and "eval_greedy=False" in told(run)
        and "#1 (ppo, seed 1)" in told(run)
    )


def test_the_sampling_policy_is_scored_on_request():
    greedy, sampling = (train(env=corridor, eval_greedy=how, steps=400) for how in (True, False))
    assert "eval_greedy=False" in told(greedy) and "eval_greedy=False" not in told(sampling)
    assert greedy.scores()["score"].tolist() == [-200] * 2
    assert sampling.scores()["score"].between(-30, -4).all()
    assert (sampling.evaluate(4) > -200).all() and (sampling.evaluate(4, greedy=True) == -200).all()


@pytest.mark.filterwarnings("ignore:.*carries state")
def test_a_curriculum_is_scored_at_its_start_however_often_it_is_evaluated():
    run = train(env=GetsRicher, eval_every=8)
    assert {*run.scores()["score"], *run.dataframe()["eval_return"].dropna()} == {10}
    assert set(run.evaluate(30).flat) == {10}


def test_a_stray_observation_is_not_scored():
    with pytest.raises(fnrl.FnrlError, match="becomes all zeros"):
        train(env=Strays, seeds=1)


def test_every_score_comes_from_the_eval_env():
    run = train(env=Pays, eval_env=PaysMore, steps=24, eval_every=24)
    assert set(run.episodes()["return"]) == {50}
    assert set(run.dataframe()["eval_return"].dropna()) == {70}
    assert {*run.scores()["score"], *run.scores("selection")["score"], *run.evaluate(2).flat} == {
        70
    }


def test_eval_env_goes_by_name_and_its_own_shaping_is_left_out():
    other = stacked(PaysMore, lambda env: gym.wrappers.ClipReward(env, 0, 1))
    run = train(env={"a": Pays, "b": Pays}, eval_env={"b": other}, seeds=1)
    assert run.scores()["score"].tolist() == [50, 70]


def test_a_tensor_environment_can_be_scored_in_gymnasiums_own():
    real = train(env="CartPole-v1", eval_env=lambda: gym.make("CartPole-v1", max_episode_steps=5))
    assert real.scores()["score"].tolist() == [5, 5]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eval_env": Names}, "eval_env Names has the observation_space"),
        ({"eval_env": {"Pay": Pays}}, "unknown environment in eval_env"),
        ({"eval_env": fnrl.Tasks({"a": Point})}, "must be one environment"),
        ({"eval_greedy": "no"}, "True or False"),
        ({"eval_max_steps": 0}, "eval_max_steps"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(fnrl.FnrlError, match=message):
        train(env=Pays, **options)
