import warnings

import matplotlib
import pytest
from matplotlib.image import imread

from fnrl.experiment.analysis import figures
from fnrl.experiment.analysis.plots import Plots
from fnrl.experiment.analysis.sheets import Sheet
from fnrl.experiment.run import scoreboard
from tests.experiment.analysis.fake_run import FakeRun, group


@pytest.mark.parametrize("name", [r"$\broken^$", "実験", "\U00013000"])
def test_learning_curves_draw_whatever_the_names(tmp_path, name):
    run = FakeRun(group(name, [1], env="$^$"), episodes=[(0, 10, 1.0), (0, 900, 2.0)])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph")  # it would be drawn as a box
        warnings.filterwarnings("ignore", "no installed font")
        Plots(scoreboard(run)).curves().on(Sheet()).savefig(tmp_path / "curves.png")
    blue = matplotlib.colors.to_rgba(figures.COLORS[0])
    assert (abs(imread(tmp_path / "curves.png") - blue).max(axis=-1) < 0.01).any()


def test_a_leading_underscore_stays_in_the_legend():
    run = FakeRun(group("_hidden", [99]), *(group(str(i), [i]) for i in range(8)))
    (legend,) = Plots(scoreboard(run.with_rising_episodes())).curves().on(Sheet()).legends
    assert [text.get_text() for text in legend.get_texts()][::8] == ["_hidden", "1 more"]


def test_sensitivity_joins_the_points_that_lead_on_selection_episodes():
    cases = [(1e-4, "x", 1, 9), (1e-4, "y", 5, 0), (1e-2, "x", 7, 0), (1e-2, "y", 3, 9)]
    groups = (
        group("a", [final], selection=[selection], point={"lr": lr, "kind": kind})
        for lr, kind, final, selection in cases
    )
    board = scoreboard(FakeRun(*groups))
    lr, kind = Plots(board).sensitivity().on(Sheet()).axes
    assert lr.lines[0].get_xydata().tolist() == [[0, 1], [1, 3]]
    assert [label.get_text() for label in kind.get_xticklabels()] == ["x", "y"]


def test_many_values_over_decades_get_a_log_axis():
    board = scoreboard(FakeRun(*(group("a", [i], point={"lr": 10.0**-i}) for i in range(9))))
    (axes,) = Plots(board).sensitivity().on(Sheet()).axes
    assert axes.get_xscale() == "log"
    assert axes.lines[0].get_xydata()[0].tolist() == [1e-8, 8]
