"""Trials are ranked only once they can have learned, and at equal steps."""

import json
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import fnrl
from fnrl.experiment.tools.tuning.journal import Journal, Trial
from fnrl.experiment.tools.tuning.rungs import rungs_of, survivors
from fnrl.experiment.tools.tuning.space import Space
from tests.experiment.analysis.test_contest import Aim, Door
from tests.experiment.runs import PPO
from tests.experiment.tools.test_tune import tuned

RATES = [1e-9, 2e-9, 3e-9, 4e-9, 5e-9, 6e-9, 7e-9, 8e-9, 0.03]


class Long(fnrl.TensorEnv):
    """Episodes of 30 steps, in which the best action is 0.8."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))
    max_steps = 30

    def reset(self, key):
        return fnrl.random.uniform(key, (1,))

    def observe(self, state):
        return state

    def step(self, state, action, key):
        return state, -(action[0] - 0.8).abs(), False


def rungs(algo, space, steps):
    return [rung["env"] for rung in rungs_of(Space.of(algo, space), {"env": steps})]


@pytest.mark.slow
def test_the_only_rate_that_can_learn_wins_although_learning_starts_late():
    algo = fnrl.SAC(hidden=(8,), batch_size=16, train_freq=25, learning_starts=200)
    study = tuned(algo=algo, space={"lr": RATES}, steps=900, seeds=1)
    assert study.best.lr == 0.03
    assert study.trials["steps"].min() == 278


@pytest.mark.slow
def test_no_trial_is_pruned_before_its_first_episode_has_ended():
    algo = fnrl.TD3(hidden=(8,), batch_size=8, learning_starts=0, train_freq_unit="episode")
    space = {"lr": [1e-9, 0.03], "hidden": [(4,), (8,)]}  # these differ before they learn
    study = tuned(algo=algo, env=Long(), space=space, steps=99, seeds=1, trials=4)
    assert [rung["Long"] for rung in study._journal.terms["rungs"]] == [11, 33, 99]
    assert study.trials["steps"].tolist() == [99, 99, 33, 33]


@pytest.mark.slow
def test_trials_whose_iterations_differ_are_ranked_and_confirmed_at_equal_steps():
    study = tuned(space={"rollout_steps": [4, 32], "lr": [0.01]}, steps=16)
    assert {m.steps for m in study.search.members + study.confirmation.members} == {64}
    assert study.comparison.obstacle is None


@pytest.mark.parametrize(
    ("algo", "space", "steps", "expected"),
    [
        (fnrl.SAC(learning_starts=0), {"lr": RATES}, 900, [100, 300, 900]),
        (fnrl.SAC(), {"learning_starts": [0, 450, 5000]}, 900, [500, 600, 900]),
        (fnrl.SAC(), {"learning_starts": (1, 810)}, 900, [820, 840, 900]),
        (fnrl.PPO(), {"lr": RATES}, 600, [200, 600]),
        (fnrl.PPO(), {"lr": RATES}, 100, [100]),
        (fnrl.PPO(), {"rollout_steps": [128, 2048]}, 100_000, [16_384, 40_960, 106_496]),
    ],
)
def test_rungs_follow_the_warm_up_and_whole_iterations(algo, space, steps, expected):
    assert rungs(algo, space, steps) == expected


def test_a_study_that_cannot_be_fair_is_refused():
    with pytest.raises(fnrl.FnrlError, match="no trial would learn in 90 steps"):
        rungs(fnrl.SAC(), {"lr": RATES}, 90)
    with pytest.raises(fnrl.FnrlError, match=r"iterations of 512 to 4,096 steps.*give steps="):
        rungs(fnrl.PPO(), {"rollout_steps": (128, 1024)}, 4096)


@pytest.mark.parametrize(
    ("scores", "spared", "expected"),
    [
        ([1, 6, 2, 5, 3, 4], [], [1, 3]),
        ([1, 6, 2, 5, 5, 4], [], [1, 3, 4]),
        ([5, 5, 5, 5, 5, 4], [], [0, 1, 2, 3, 4, 5]),
        ([9, 8, 0, 1, 2, 3], [0, 1, 2], [0, 1, 2, 5]),
        ([None, 1, None], [], [1]),
    ],
)
def test_the_order_of_drawing_prunes_nothing(scores, spared, expected):
    journal = Journal({}, None, [Trial(0, {}, [{"env": score}]) for score in scores])
    assert survivors(journal.grades(), spared) == expected


def test_a_tie_goes_to_the_trial_with_fewer_failures_and_then_to_the_quicker():
    rows = [(9, 1), (1, 0), (2, 0)]
    trials = [Trial(0, {}, [{"env": first}, {"env": 5}], failed) for first, failed in rows]
    assert Journal({}, None, trials).standings() == [2, 1, 0]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*members diverged")
def test_a_trial_without_a_score_is_named_and_has_no_number():
    study = tuned(space={"lr": [1e30, 1e-9]}, steps=144, dir="study")
    last = study.trials.iloc[-1]
    assert study.best.lr == 1e-9 and np.isnan(last["score"])
    assert f"no score: {last['trial']:.0f}" in str(study)
    assert study.report().is_file()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*no time limit")
def test_there_is_no_winner_when_no_trial_has_a_score():
    how = {"env": Door, "eval_env": partial(Door, exit=2), "eval_max_steps": 5}
    with pytest.raises(fnrl.FnrlError, match="no trial has a score"):
        tuned(algo=PPO, space={"lr": [0.1, 0.2]}, steps=8, dir="study", **how)


@pytest.mark.slow
def test_the_objective_comes_from_the_eval_env():
    how = {"env": Aim(0.8), "space": {"lr": [1e-9, 0.03]}}
    assert tuned(**how).best.lr == 0.03
    assert tuned(**how, eval_env=Aim(-0.8), eval_greedy=False, dir="study").best.lr == 1e-9
    assert json.loads(Path("study/search/run.json").read_text())["options"]["eval_greedy"] is False
