"""Simulators that allow few instances, or whose instances are expensive."""

from functools import partial

import pandas as pd
import pytest

import fnrl
from fnrl.experiment.tools.check_env import check_env
from tests.experiment.runs import PPO, same_tensors, train
from tests.flawed import Licensed

ONE = PPO.replace(num_envs=1, rollout_steps=8)


@pytest.fixture(autouse=True)
def licences():
    Licensed.live = Licensed.peak = Licensed.made = 0
    yield
    assert Licensed.live == 0


@pytest.mark.parametrize(("limit", "seeds"), [(1, 1), (1, 2), (4, 3)])
def test_a_capped_run_stays_within_its_cap_and_has_the_same_scores(limit, seeds):
    capped = train(ONE, partial(Licensed, limit), seeds=seeds, max_envs=limit)
    returns = capped.evaluate(3)
    assert Licensed.peak == limit

    free = train(ONE, partial(Licensed, 100), seeds=seeds)
    pd.testing.assert_series_equal(capped.scores()["score"], free.scores()["score"])
    assert (returns == free.evaluate(3)).all()


def test_with_one_instance_independence_is_reported_as_unchecked(capsys):
    train(ONE, Licensed, seeds=1, max_envs=1, progress=True)
    check = check_env(Licensed, max_envs=1)

    assert "its independence is unchecked" in capsys.readouterr().err
    assert (check.train.ok, check.resume.ok, check.findings.independence.ok) == (True, True, None)


def test_with_no_cap_a_limit_of_one_names_the_remedy_and_a_limit_of_four_is_found():
    with pytest.raises(fnrl.FnrlError, match=r"no licence is free.*set max_envs"):
        train(ONE, Licensed, seeds=1)

    assert train(ONE, partial(Licensed, 4), seeds=1).members[0].status == "finished"


@pytest.mark.parametrize(
    ("algo", "options", "message"),
    [
        (ONE, {"eval_every": 8}, "needs 2 environments at once.*leave out eval_every"),
        (PPO, {}, "needs 2 environments at once.*lower num_envs"),
    ],
)
def test_what_cannot_fit_is_refused_at_the_start(algo, options, message):
    with pytest.raises(fnrl.FnrlError, match=message):
        train(algo, Licensed, seeds=1, max_envs=1, **options)
    assert Licensed.made == 1


def test_evaluations_reuse_their_environments_and_do_not_disturb_training():
    env, options = partial(Licensed, 2), {"seeds": 1, "steps": 32, "max_envs": 2}
    watched = train(ONE, env, eval_every=8, **options)

    assert Licensed.made == 5  # two for the check, and one each for evidence, training and scores
    assert same_tensors(watched.members[0].params, train(ONE, env, **options).members[0].params)


def test_few_are_made_of_an_environment_that_is_slow_to_make(monkeypatch):
    monkeypatch.setattr("fnrl.training.evaluation_envs.MAKING_SECONDS", 0.02)
    train(ONE, partial(Licensed, 100, seconds=0.02), seeds=1)
    assert Licensed.made == 5
