import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fnrl import FnrlError, random
from fnrl.core.flat import ravel, unravel
from fnrl.core.spaces import Actions
from fnrl.kernels.distributions import Categorical
from fnrl.kernels.trust_region import ConjugateGradient, fisher_product, step_size, surrogate
from fnrl.nets.heads import Stochastic
from fnrl.nets.mlp import MLP
from fnrl.nets.net import Net

pytestmark = pytest.mark.usefixtures("float64")

seeds = st.integers(0, 10_000)
heads = st.sampled_from(
    [
        Stochastic(MLP((2, 3, 3)), Actions(3, discrete=True)),
        Stochastic(MLP((2, 3, 2)), Actions(2, discrete=False), free_log_std=-0.4),
        Stochastic(MLP((2, 3, 4)), Actions(2, discrete=False), log_std_range=(-0.3, 0.3)),
    ]
)


def problem(head, seed):
    """A policy as a function of its flat parameters, those parameters, and two vectors."""
    key = random.key(seed)
    net, obs = Net.init(head, key), random.normal(key, (5, 2))
    u, v = random.normal(random.fold_in(key, "vectors"), (2, len(ravel(net))))
    return lambda params: unravel(params, net)(obs), ravel(net), u, v


@settings(max_examples=10)
@given(heads, seeds, st.floats(0, 1))
def test_the_product_is_that_of_the_dense_hessian_of_the_kl(head, seed, damping):
    policy_at, params, v, _ = problem(head, seed)
    old = policy_at(params)
    hessian = torch.autograd.functional.hessian(lambda p: old.kl(policy_at(p)).mean(), params)
    product = fisher_product(policy_at, params, v, damping)
    torch.testing.assert_close(product, hessian @ v + damping * v)


@given(heads, seeds, st.floats(-3, 3))
def test_the_product_is_symmetric_linear_and_positive(head, seed, scale):
    policy_at, params, u, v = problem(head, seed)
    fu, fv, mixed = (fisher_product(policy_at, params, x, 0.0) for x in (u, v, scale * u + v))
    torch.testing.assert_close(u @ fv, v @ fu)
    torch.testing.assert_close(mixed, scale * fu + fv)
    assert u @ fu > 0


def solve(matrix, target, steps, tolerance=0.0):
    solver = ConjugateGradient.start(target)
    for _ in range(steps):
        solver = solver.step(lambda v: matrix @ v, tolerance)
    return solver


@given(seeds, st.integers(1, 6), st.integers(0, 30))
def test_cg_solves_a_positive_definite_system_in_its_size_and_then_stays(seed, size, extra):
    root = random.normal(random.key(seed), (size + 1, size))
    matrix, target = root[1:] @ root[1:].T + torch.eye(size), root[0]
    solver = solve(matrix, target, size + extra)
    torch.testing.assert_close(solver.solution, torch.linalg.solve(matrix, target))
    halfway = solve(matrix, target, size // 2)
    x = halfway.solution
    torch.testing.assert_close(halfway.curvature(target), x @ matrix @ x)


def test_cg_stops_after_the_first_step_within_its_tolerance():
    matrix, target = torch.diag(torch.tensor([1.0, 3.0])), torch.ones(2)
    assert solve(matrix, target, 5, tolerance=0.6).solution.tolist() == [0.5, 0.5]
    assert solve(matrix, target, 5, tolerance=0.4).solution.tolist() == pytest.approx([1, 1 / 3])


@pytest.mark.parametrize(("curvature", "target"), [(0.0, 1.0), (-1.0, 1.0), (1.0, 0.0)])
def test_no_gradient_or_no_positive_curvature_gives_no_step(curvature, target):
    target = torch.full((3,), target)
    solver = solve(curvature * torch.eye(3), target, 3)
    assert not solver.solution.any()
    assert step_size(solver.curvature(target), 0.01) == 0


def test_the_step_size_by_hand():
    sizes = step_size(torch.tensor([0.5, -0.5, 1e-320, torch.nan]), 0.01)
    assert sizes.tolist() == pytest.approx([0.2, 0, 0, 0])


def test_the_surrogate_by_hand_and_its_shape_check():
    policy, sample = Categorical(torch.zeros(2, 2)), torch.tensor([0, 1])
    old_log_prob, advantage = torch.tensor([0.25, 1.0]).log(), torch.tensor([3.0, -4.0])
    assert surrogate(policy, sample, old_log_prob, advantage) == pytest.approx((6 - 2) / 2)
    with pytest.raises(FnrlError, match="one shape"):
        surrogate(policy, sample, old_log_prob, advantage[:, None])
