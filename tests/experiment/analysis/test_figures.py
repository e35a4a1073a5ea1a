import matplotlib
import pytest
from matplotlib.image import imread

from fnrl.experiment.analysis import figures
from fnrl.experiment.run import scoreboard
from tests.experiment.analysis.fake_run import FakeRun, group


@pytest.mark.parametrize("episodes", [[], [(0, 10, 1.0), (0, 900, 2.0)]])
def test_learning_curves_are_a_png_whatever_the_names(tmp_path, episodes):
    run = FakeRun(group(r"$\broken^$", [1], env="$^$"), episodes=episodes)
    figures.save_learning_curves(scoreboard(run), tmp_path / "curves.png")
    blue = matplotlib.colors.to_rgba(figures.COLORS[0])
    assert (abs(imread(tmp_path / "curves.png") - blue).max(axis=-1) < 0.01).any()


def test_a_leading_underscore_stays_in_the_legend():
    board = scoreboard(FakeRun(group("_hidden", [1]), group("b", [2])))
    (legend,) = figures.draw_curves(board, [], [0]).legends
    assert [text.get_text() for text in legend.get_texts()] == ["_hidden", "1 more"]


def test_sensitivity_joins_the_points_that_lead_on_selection_episodes():
    cases = [(1e-4, "x", 1, 9), (1e-4, "y", 5, 0), (1e-2, "x", 7, 0), (1e-2, "y", 3, 9)]
    groups = (
        group("a", [final], selection=[selection], point={"lr": lr, "kind": kind})
        for lr, kind, final, selection in cases
    )
    board = scoreboard(FakeRun(*groups))
    lr, kind = figures.draw_sensitivity(board, board.estimates(range(4)), ["lr", "kind"]).axes
    assert lr.lines[0].get_xydata().tolist() == [[0, 1], [1, 3]]
    assert [label.get_text() for label in kind.get_xticklabels()] == ["x", "y"]


def test_many_values_over_decades_get_a_log_axis():
    board = scoreboard(FakeRun(*(group("a", [i], point={"lr": 10.0**-i}) for i in range(9))))
    (axes,) = figures.draw_sensitivity(board, board.estimates(range(9)), ["lr"]).axes
    assert axes.get_xscale() == "log"
    assert axes.lines[0].get_xydata()[0].tolist() == [1e-8, 8]
