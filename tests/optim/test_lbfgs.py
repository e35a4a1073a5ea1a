import numpy as np
import pytest
import torch
from scipy.optimize import minimize

from fnrl import random
from fnrl.optim.lbfgs import lbfgs_init, lbfgs_update

pytestmark = pytest.mark.usefixtures("float64")


def normal(*shape):
    return random.normal(random.key(sum(shape)), shape)


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def ill_conditioned(x):
    return (torch.logspace(0, 2, len(x)) * (x - 1) ** 2).sum()


def logistic(x):
    return torch.nn.functional.softplus(normal(30, len(x)) @ x).mean() + 0.01 * (x * x).sum()


def far_and_flat(x):
    return 1e-4 * ((x - 300) ** 2).sum()


def run(loss, start, evaluations):
    state, values = lbfgs_init(start), []
    for _ in range(evaluations):
        state = lbfgs_update(loss, state)
        values.append(state.value)
    return state.point, torch.stack(values)


@pytest.mark.parametrize(
    ("loss", "size"),
    [(rosenbrock, 2), (rosenbrock, 5), (ill_conditioned, 15), (logistic, 6), (far_and_flat, 3)],
)
def test_it_finds_scipys_minimum_with_a_like_number_of_evaluations(loss, size):
    def for_scipy(x):
        gradient, value = torch.func.grad_and_value(loss)(torch.tensor(x))
        return float(value), gradient.numpy()

    start = np.resize([-1.2, 1.0], size)
    options = {"ftol": 0, "gtol": 1e-7}
    theirs = minimize(for_scipy, start, jac=True, method="L-BFGS-B", options=options)

    point, values = run(loss, torch.tensor(start), int(1.25 * theirs.nfev) + 5)

    np.testing.assert_allclose(point, theirs.x, atol=1e-5)
    assert values[-1] == pytest.approx(theirs.fun, abs=1e-10)
    assert (values.diff() <= 0).all()


def test_batched_members_match_their_solo_runs():
    starts = torch.tensor([[-1.2, 1.0], [3.0, -2.0], [1.0, 1.0]])
    points, _ = torch.func.vmap(lambda start: run(rosenbrock, start, 12))(starts)
    for start, point in zip(starts, points, strict=True):
        torch.testing.assert_close(point, run(rosenbrock, start, 12)[0])
    assert points[2].tolist() == [1, 1]


def test_it_backs_away_from_where_the_loss_is_not_finite():
    point, values = run(lambda x: (100 * x - x.log()).sum(), torch.tensor([0.5]), 30)
    assert values.isfinite().all()
    assert point == pytest.approx(0.01)


def test_it_stays_at_the_minimum_in_float32():
    point, values = run(lambda x: (x * x).sum() + x[0] ** 4, torch.ones(3, dtype=torch.float32), 60)
    assert point.abs().max() < 1e-6
    assert (values.diff() <= 0).all()
