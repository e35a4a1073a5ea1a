import numpy as np

from fnrl.experiment.analysis.curves import learning_curves
from fnrl.experiment.run import scoreboard
from tests.experiment.analysis.fake_run import FakeRun, group


def curves_of(run):
    return learning_curves(scoreboard(run), with_interval=[0])


def values_at(curve, *steps):
    by_step = dict(zip(curve.steps, curve.band.value, strict=True))
    return [by_step[step] for step in steps]


def test_members_weigh_the_same_however_many_episodes_they_finish():
    episodes = [(0, 81, 1), (0, 90, 2), (0, 100, 3), (1, 100, 10), (1, 1000, 20)]
    (curve,) = curves_of(FakeRun(group("a", [0, 0]), episodes=episodes))
    assert (curve.steps[0], curve.steps[-1]) == (100, 1000)
    assert values_at(curve, 100, 980, 1000) == [6, 6, 11]


def test_diverged_members_stay_in_the_curve():
    members = group("a", [0, 0, 0], status={1: "diverged", 2: "diverged"})
    episodes = [(0, 10, 3), (0, 1000, 30), (1, 10, 6)]
    (curve,) = curves_of(FakeRun(members, episodes=episodes))
    assert values_at(curve, 20, 1000) == [(3 + 6 + 3) / 3, (30 + 6 + 3) / 3]


def test_a_return_that_is_not_finite_counts_as_the_worst():
    episodes = [(0, 10, -5), (0, 500, 9), (0, 1000, np.nan)]
    (curve,) = curves_of(FakeRun(group("a", [0]), episodes=episodes))
    assert values_at(curve, 500, 1000) == [9, -5]


def test_a_curve_ends_where_its_members_did():
    groups = group("a", [0], steps=400), group("b", [0]), group("silent", [0])
    curves = curves_of(FakeRun(*groups, episodes=[(0, 10, 1), (1, 10, 2)]))
    assert [curve.steps[-1] for curve in curves] == [400, 1000]


def test_each_task_has_its_own_curve():
    run = FakeRun(group("a", [{"up": 100, "down": -100}] * 4)).with_rising_episodes()
    assert {c.stratum: np.sign(c.band.value[-1]) for c in curves_of(run)} == {"up": 1, "down": -1}


def test_a_logged_value_has_no_worst_to_stand_for_a_diverged_member():
    run = FakeRun(group("a", [0, 0, 0], status={2: "diverged"}), episodes=[(0, 10, 0), (1, 10, 0)])
    run.episode_table["cost"] = [1, 5]
    board = scoreboard(run)
    board.logged = ["cost"]
    assert values_at(learning_curves(board, [], "cost")[0], 1000) == [3]
