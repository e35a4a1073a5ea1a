import numpy as np
import pytest

from fnrl import Run
from fnrl.core.errors import FnrlError
from fnrl.experiment.analysis.summary import summary
from fnrl.experiment.run import scoreboard
from tests.experiment.analysis.fake_run import FakeRun, group

compare = Run.compare


def summary_of(run):
    return summary(scoreboard(run))


def best(run, env=None):
    return Run.best(run, env).index


TEN = np.arange(10.0)


def grid_run():
    """At lr=0.1, `a` leads on the selection episodes and trails on the final ones."""
    return FakeRun(
        group("a", TEN + 10, selection=TEN + 90, point={"lr": 0.1, "hidden": [8, 8]}),
        group("a", TEN + 50, selection=TEN + 20, point={"lr": 0.2, "hidden": [4]}),
        group("b", TEN),
    )


def test_a_clear_gap_gets_a_verdict_from_either_side():
    run = FakeRun(group("new", TEN + 20), group("old", TEN))
    result = compare(run, "new", "old")
    assert (result.iqm_a.value, result.iqm_b.value, result.difference.value) == (24.5, 4.5, 20)
    assert result.probability_of_improvement == (1, 1, 1)
    assert result.notes == ()
    assert "new is better than old." in str(result)
    assert compare(run, "old", "new").verdict == "new is better than old."


@pytest.mark.parametrize("scores", [TEN, np.full(10, 500.0)])
def test_equal_variants_get_no_winner(scores):
    result = compare(FakeRun(group("a", scores), group("b", scores)), "a", "b")
    assert result.probability_of_improvement.value == 0.5
    assert result.winner is None
    assert result.verdict.startswith("No clear difference")


@pytest.mark.parametrize(("seeds", "winner"), [(1, None), (4, None), (5, "a"), (9, "a")])
def test_few_seeds_warn_and_very_few_give_no_verdict(seeds, winner):
    run = FakeRun(group("a", TEN[:seeds] + 100), group("b", TEN))
    with pytest.warns(UserWarning, match="Too few seeds"):
        result = compare(run, "a", "b")
    assert result.winner == winner
    assert "Too few seeds" in str(result)


def test_the_grid_point_is_chosen_on_selection_and_scored_on_final_episodes():
    result = compare(grid_run(), "a", "b")
    assert (result.a, result.iqm_a.value, result.seeds) == ("a lr=0.1 hidden=(8, 8)", 14.5, 10)
    assert "best of 2 grid points" in str(result)


@pytest.mark.parametrize("at", [{"lr": 0.2}, {"hidden": (4,)}])
def test_a_pin_applies_to_the_variants_that_have_it(at):
    result = compare(grid_run(), "a", "b", at=at)
    assert (result.iqm_a.value, result.notes) == (54.5, ())


def test_two_points_of_one_variant_compare():
    assert compare(grid_run(), "a", "a", at=({"lr": 0.2}, {"lr": 0.1})).difference.value == 40


@pytest.mark.parametrize(
    ("a", "options", "message"),
    [
        ("A", {}, "unknown variant 'A'; did you mean 'a'"),
        ("b", {}, "both sides"),
        ("a", {"at": {"lrr": 1}}, "did you mean 'lr'"),
        ("a", {"at": {"lr": 5}}, "try 0.1, 0.2"),
        ("a", {"at": "lr=0.1"}, "dict of grid values"),
        ("a", {"env": "env"}, "did you mean 'Env'"),
        ("a", {"normalize": True}, "'minmax' or"),
        ("a", {"normalize": {}}, "two numbers"),
        ("a", {"normalize": {"Env": 3}}, "two numbers"),
        ("a", {"normalize": {"Env": (3, 3)}}, "low < high"),
    ],
)
def test_bad_arguments_name_their_remedy(a, options, message):
    with pytest.raises(FnrlError, match=message):
        compare(grid_run(), a, "b", **options)


def test_normalising_puts_environments_on_one_scale():
    run = FakeRun(
        *(group(v, [s] * 10, env="Small") for v, s in [("a", 1), ("b", 0)]),
        *(group(v, [s] * 10, env="Large") for v, s in [("a", 500), ("b", 1000)]),
    )
    assert "set normalize" in str(compare(run, "a", "b"))
    assert compare(run, "a", "b", normalize="minmax").difference.value == 0
    bounds = {"Small": (0, 1), "Large": (0, 1000), "NotInThisRun": (0, 5)}
    assert compare(run, "a", "b", normalize=bounds).iqm_a.value == 0.75
    assert compare(run, "a", "b", env="Large").winner == "b"


def test_a_large_scale_does_not_choose_the_grid_point():
    def point(lr, scores):
        return group("a", [dict(zip("xyz", scores, strict=True))] * 10, point={"lr": lr})

    others = group("b", [{"x": 0, "y": 0, "z": 0}] * 10)
    run = FakeRun(point(1, [1, 1, 900]), point(2, [0, 0, 1000]), others)
    result = compare(run, "a", "b")
    assert (result.a, result.envs) == ("a lr=1", ("x", "y", "z"))
    assert compare(run, "a", "b", env="z").a == "a lr=2"


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_diverged_member_counts_as_it_is_or_as_the_worst(bad):
    status = dict.fromkeys(range(5), "diverged")
    run = FakeRun(group("a", [bad] * 4 + [40] + [100] * 5, status=status), group("b", TEN - 20))
    result = compare(run, "a", "b")
    assert result.iqm_a.value == pytest.approx((-20 * 2 + 40 + 100 * 3) / 6)
    assert "5 of 20 members diverged: #0 (a, seed 0)" in str(result)
    assert "10 seeds, 5 diverged" in summary_of(run)


def test_diverged_members_do_not_inherit_a_perfect_score():
    failed = group("bad", [np.nan] * 10, status=dict.fromkeys(range(10), "diverged"))
    run = FakeRun(group("good", [500] * 10), failed, episodes=[(0, 9, 9.0), (0, 900, 500.0)])
    result = compare(run, "bad", "good")
    assert (result.iqm_b.value, result.iqm_a.value, result.winner) == (500, 9, "good")


def test_a_variant_without_scores_cannot_be_compared():
    with pytest.raises(FnrlError, match="no environment in which both have scores"):
        compare(FakeRun(group("a", TEN), group("b", [None])), "a", "b")


def test_best_selects_on_one_set_of_episodes_and_reports_the_other():
    assert best(FakeRun(group("a", [9, 2, 5], selection=[1, 8, 3]))) == 1


def test_best_prefers_any_healthy_member():
    run = FakeRun(group("a", [99, np.nan, 1], status={0: "diverged"}))
    assert best(run) == 2
    assert best(FakeRun(group("a", [1, 2], status={0: "diverged", 1: "diverged"}))) == 1


def test_best_needs_an_environment_when_there_are_several():
    run = FakeRun(group("a", [1, 2], env="X"), group("a", [70, 50], env="Y"))
    with pytest.raises(FnrlError, match="pass env='X'"):
        best(run)
    assert [best(run, "X"), best(run, "Y")] == [1, 2]


def test_best_of_a_multi_task_run_averages_tasks_unless_one_is_named():
    run = FakeRun(group("a", [{"x": 9, "y": 1}, {"x": 6, "y": 8}]))
    assert [best(run), best(run, "x")] == [1, 0]


def test_best_needs_scores():
    with pytest.raises(FnrlError, match="resume"):
        best(FakeRun(group("a", [None])))


def test_summary_gives_each_configuration_in_each_environment():
    run = FakeRun(group("a", [5] * 10, env="X"), group("a", [-1234.5] * 10, env="Y"))
    assert summary_of(run).splitlines() == [
        "X: final greedy return, IQM [95% interval]",
        "  a  5 [5, 5]  10 seeds",
        "Y: final greedy return, IQM [95% interval]",
        "  a  -1234 [-1234, -1234]  10 seeds",
    ]


def test_summary_of_a_large_sweep_is_short_and_keeps_every_variant():
    sweep = (group("a", [i], point={"lr": i}) for i in range(1000))
    text = summary_of(FakeRun(*sweep, group("weak", [-1], status={0: "diverged"})))
    assert len(text.splitlines()) < 20
    for part in ["a lr=999 ", "  weak ", "12 of 1001", "#1000 (weak, seed 0)", "Too few seeds"]:
        assert part in text


def test_summary_names_every_member_whose_score_needs_a_caveat():
    text = summary_of(FakeRun(group("a", [1, None, np.nan], status={0: "stopped", 1: "stopped"})))
    for part in ["stopped early: #0 ", "without a score yet: #1 ", "without a finite score: #2 "]:
        assert part in text
