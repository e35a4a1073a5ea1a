"""Scores and logged episodes are the task's, whatever shapes training."""

from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, TimeLimit
from gymnasium.wrappers import RecordEpisodeStatistics as Mark

import fnrl
from fnrl.envs.source import resolve
from tests.envs.task.shaped import (
    AddsOne,
    Doubles,
    EndsAtEachLife,
    EpisodicLifeEnv,
    Game,
    GoesOnAfterALife,
    Names,
    Pays,
    played,
    stacked,
)
from tests.experiment.runs import PPO, SAC, Point, assert_same_run, stop_at, train
from tests.support import thorough_for

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
clip = partial(wrappers.ClipReward, min_reward=-1, max_reward=1)
clip_vector = partial(wrappers.vector.ClipReward, min_reward=-1, max_reward=1)
clip_at_2 = partial(wrappers.TransformReward, func=lambda reward: np.clip(reward, -2, 2))
doubles_vector = partial(wrappers.vector.TransformReward, func=lambda rewards: 2 * rewards)
limit_7 = partial(TimeLimit, max_episode_steps=7)


def clip_obs(env, bound=10):
    clipped = partial(np.clip, a_min=-bound, a_max=bound)
    return wrappers.TransformObservation(env, clipped, env.observation_space)


class Centres(gym.Wrapper):
    """A normaliser that is no `ObservationWrapper`, as in gym's time."""

    def reset(self, **how):
        return self.env.reset(**how)[0] - 100, {}

    def step(self, action):
        obs, *others = self.env.step(action)
        return obs - 100, *others


class AddsNothing(gym.Wrapper):
    def step(self, action):
        obs, *others = self.env.step(action)
        return obs + 0, *others


def pair(make, kind=SyncVectorEnv):
    return lambda: kind([make] * 2)


def batched(make, *outside):
    return fnrl.Batched(
        lambda seeds: stacked(lambda: SyncVectorEnv([make] * len(seeds)), *outside)()
    )


# The environment, its score, and the return and length of its logged episodes if it has any.
CASES = {
    "clipped outside the mark": (stacked(Pays, Mark, clip), 50, (50, 10)),
    "clipped inside the mark": (stacked(Pays, clip, Mark), 50, (50, 10)),
    "clipped with no mark": (stacked(Pays, clip), 50, (50, 10)),
    "normalised": (stacked(Pays, Mark, NormalizeReward), 50, (50, 10)),
    "normalised and then clipped": (stacked(Pays, NormalizeReward, clip_at_2), 50, (50, 10)),
    "own, with no mark": (stacked(Pays, Doubles), 100, (100, 10)),
    "a transform that clips": (stacked(Pays, clip_at_2), 50, (50, 10)),
    "a transform that clips, inside the mark": (stacked(Pays, clip_at_2, Mark), 20, (20, 10)),
    "the sign": (stacked(Pays, partial(wrappers.TransformReward, func=np.sign)), 50, (50, 10)),
    "a transform that scales": (
        stacked(Pays, partial(wrappers.TransformReward, func=np.negative)),
        -50,
        (-50, 10),
    ),
    "with its info as a list": (
        stacked(pair(stacked(Pays, clip)), wrappers.vector.DictInfoToList),
        50,
        (50, 10),
    ),
    "own, inside the mark": (stacked(Pays, AddsOne, Mark, clip), 60, (60, 10)),
    "own, outside the mark": (stacked(Pays, Mark, AddsOne), 50, (50, 10)),
    "own, outside a clip": (stacked(Pays, clip, Doubles), 100, (100, 10)),
    "own and opaque, outside a clip": (stacked(Pays, clip, AddsOne), 60, None),
    "a limit outside the mark": (stacked(Pays, Mark, clip, limit_7), 35, (35, 7)),
    "frames skipped outside a clip": (
        stacked(Pays, clip, partial(wrappers.MaxAndSkipObservation, skip=2)),
        50,
        (50, 5),
    ),
    "lives": (stacked(Game, EpisodicLifeEnv, clip), 60, (60, 10)),
    "own lives, outside the mark": (stacked(Game, Mark, GoesOnAfterALife), 60, (60, 10)),
    "own lives that restart the game": (stacked(Game, Mark, EndsAtEachLife), 60, None),
    "own lives, with no mark": (stacked(Game, EndsAtEachLife), 10, (10, 4)),
    "a limit outside lives": (stacked(Game, EpisodicLifeEnv, limit_7), 30, (30, 7)),
    "in a vector": (pair(stacked(Game, Mark, GoesOnAfterALife, clip)), 60, (60, 10)),
    "in processes": (pair(stacked(Game, EpisodicLifeEnv, clip), AsyncVectorEnv), 60, (60, 10)),
    "around a vector": (stacked(pair(Pays), clip_vector), 50, (50, 10)),
    "own, around a marked vector": (
        stacked(pair(stacked(Pays, Mark)), doubles_vector),
        50,
        (50, 10),
    ),
    "own, around a clipped vector": (
        stacked(pair(Pays), clip_vector, doubles_vector),
        100,
        (100, 10),
    ),
    "in a batch": (batched(stacked(Game, EpisodicLifeEnv, clip)), 60, (60, 10)),
    "around a batch": (batched(Pays, wrappers.vector.NormalizeReward), 50, (50, 10)),
}


@pytest.mark.parametrize("name", thorough_for("in processes", CASES))
def test_scores_and_episodes_have_the_tasks_return(name):
    env, score, episode = CASES[name]
    run = train(env=env, steps=64, eval_every=64)

    assert run.scores()["score"].tolist() == [score] * 2
    assert run.scores("selection")["score"].tolist() == [score] * 2
    assert run.dataframe()["eval_return"].dropna().tolist() == [score] * 2
    assert run.evaluate(2).tolist() == [[score] * 2] * 2
    logged = set(run.episodes()[["return", "length"]].itertuples(index=False))
    assert logged == ({episode} if episode else set())


def test_training_still_gets_clipped_rewards_and_an_end_at_each_life():
    source = resolve(stacked(Game, Mark, GoesOnAfterALife, clip))
    with closing(source.open(torch.arange(1), 1)) as envs:
        action = torch.zeros(1, 1, dtype=torch.int64)
        steps = [[x.item() for x in envs.step(action, None)[1:3]] for _ in range(10)]
    rewards, ends = zip(*steps, strict=True)
    assert rewards == (0, 1, 0, 0, 1, 0, 0, 1, 0, 0)
    assert np.flatnonzero(ends).tolist() == [3, 6, 9]


@pytest.mark.parametrize("outer", [lambda make: make, pair, batched])
def test_logged_info_is_read_when_the_game_ends(outer):
    env = outer(stacked(Game, Mark, GoesOnAfterALife, clip))
    run = train(env=env, steps=64, log_info=["episode.r", "lives"])
    for table in (run.episodes(), run.scores()):
        assert (set(table["episode.r"]), set(table["lives"])) == ({60}, {0})


def test_a_video_shows_the_whole_game():
    iio = pytest.importorskip("imageio.v3")

    class Drawn(Game):
        def render(self):
            return np.full((16, 16, 3), 20 * self.time, np.uint8)

    run = train(env=stacked(Drawn, EpisodicLifeEnv, clip), seeds=1)
    frames = iio.imread(run.members[0].video("game.gif"))
    assert frames[[0, -1], 0, 0, 0].tolist() == [0, 20 * 12]


def test_a_seeded_reset_in_mid_game_starts_a_new_game():
    source = resolve(stacked(Game, EpisodicLifeEnv))
    env = source.wrapping.factory(source.make, "scored")()
    env.reset(seed=0)
    env.step(0)
    assert env.reset(seed=1)[0].tolist() == [0]


@pytest.mark.parametrize("algo", [PPO, fnrl.DQN(hidden=(4,), learning_starts=8, schedule_steps=99)])
@pytest.mark.parametrize("outer", [lambda make: make, pair])
def test_a_shaped_run_resumes_exactly_in_mid_game(algo, outer):
    env = outer(stacked(Game, Mark, GoesOnAfterALife, NormalizeReward, clip_at_2))
    how = {"algo": algo.replace(num_envs=2), "env": env, "steps": 96}
    train(**how, dir="unbroken")
    train(**how, dir="broken", callback=stop_at(32))
    train(**how, dir="broken")
    assert_same_run("broken", "unbroken")


@pytest.mark.parametrize(
    "env",
    [
        stacked(Names, NormalizeObservation),
        stacked(Names, type("NormalizeObservation", (Centres,), {}), AddsNothing),
        stacked(Names, NormalizeObservation, clip_obs, wrappers.FlattenObservation),
        stacked(pair(Names), wrappers.vector.NormalizeObservation),
        pair(stacked(Names, NormalizeObservation, clip_obs)),
    ],
)
def test_a_policy_trained_under_a_normaliser_acts_on_raw_observations(env):
    algo = fnrl.PPO(hidden=(8,), num_envs=2, rollout_steps=32, batch_size=64, epochs=4, lr=0.02)
    train(algo, env, steps=512, dir="run")
    for member in fnrl.load("run").members:
        assert member.score == 1
        assert member.policy().act(np.float32([[95], [105]])).tolist() == [0, 1]


def test_the_bare_task_can_score_what_was_normalised_and_flattened():
    env = stacked(Names, NormalizeObservation, wrappers.FlattenObservation)
    run = train(env=env, eval_env=Names, dir="run")
    assert fnrl.load("run").evaluate(4, env=Names).tolist() == run.evaluate(4).tolist()


def test_clip_action_gives_back_its_bounds():
    plain, clipped = (train(SAC, env) for env in (Point, stacked(Point, wrappers.ClipAction)))
    assert clipped.members[0].policy().action_space == Point.action_space
    assert clipped.scores()["score"].tolist() == plain.scores()["score"].tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"env": stacked(Names, NormalizeObservation, partial(clip_obs, bound=5))},
            "move it inside",
        ),
        ({"env": stacked(Names, NormalizeObservation, Centres)}, "move it inside"),
        ({"env": stacked(pair(stacked(Pays, clip)), doubles_vector)}, "mark the task there"),
        ({"env": Names, "eval_env": stacked(Names, NormalizeObservation)}, "drop that wrapper"),
        (
            {"env": stacked(Names, NormalizeObservation), "grid": {"normalize_obs": [True, False]}},
            "cannot be swept",
        ),
    ],
)
def test_a_stack_whose_task_cannot_be_told_is_refused(options, message):
    with pytest.raises(fnrl.FnrlError, match=message):
        train(**options)


def cleanrl_mujoco():
    env = wrappers.FlattenObservation(gym.make("HalfCheetah-v5", max_episode_steps=40))
    env = clip_obs(NormalizeObservation(wrappers.ClipAction(Mark(env))))
    return wrappers.TransformReward(NormalizeReward(env), lambda reward: np.clip(reward, -10, 10))


def test_cleanrls_mujoco_stack_scores_as_the_saved_policy_plays_the_bare_task():
    pytest.importorskip("mujoco")
    train(env=cleanrl_mujoco, steps=160, seeds=1, dir="run", log_info=["episode.r"])
    run = fnrl.load("run")
    policy, bare = run.members[0].policy(), gym.make("HalfCheetah-v5", max_episode_steps=40)

    assert run.members[0].score == pytest.approx(played(policy, bare, run.members[0]), abs=1e-2)
    assert run.episodes()["return"].tolist() == pytest.approx(run.episodes()["episode.r"].tolist())
    assert len(run.episodes()) == 4
