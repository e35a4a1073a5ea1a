"""A sweep of a setting that nothing reads is refused."""

import pytest

import fnrl
from fnrl.experiment.plan.sweep import make_sweep

pytestmark = pytest.mark.filterwarnings("ignore:.*has no effect")
BETAS = {"priority_beta": [0.3, 0.6]}


def test_a_grid_over_an_idle_setting_is_refused():
    with pytest.raises(fnrl.FnrlError, match="priority_beta has no effect unless prioritized"):
        make_sweep(fnrl.SAC(), "Pendulum-v1", BETAS, None, None)


@pytest.mark.parametrize(
    ("algo", "grid"),
    [
        (fnrl.SAC(), BETAS | {"prioritized": [True, False]}),
        ({"plain": fnrl.SAC(), "prioritized": fnrl.SAC(prioritized=True)}, BETAS),
    ],
)
def test_a_control_that_does_not_read_it_is_allowed(algo, grid):
    assert len(make_sweep(algo, "Pendulum-v1", grid, None, None).configurations) == 4


def test_a_search_over_an_idle_setting_is_refused():
    pytest.importorskip("optuna")
    with pytest.raises(fnrl.FnrlError, match="nothing to sweep"):
        fnrl.tune(
            fnrl.SAC(), "Pendulum-v1", space={"priority_beta": (0.1, 0.9)}, steps=1000, trials=4
        )
