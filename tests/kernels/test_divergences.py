import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fnrl import FnrlError
from fnrl.kernels.divergences import DIVERGENCES, bellman_residual, kl_conjugate, kl_weights

PRIMAL = {
    "chi": lambda w: (0.5 * (w - 1) ** 2).mean(),
    "kl": lambda w: torch.xlogy(w, w).mean(),
}
each_divergence = pytest.mark.parametrize("name", DIVERGENCES)


def vectors(low, high):
    entries = st.lists(st.floats(low, high), min_size=6, max_size=6)
    return entries.map(lambda values: torch.tensor(values, dtype=torch.float64))


@each_divergence
@given(residual=vectors(-20, 20), mass=vectors(0.01, 10))
def test_fenchel_young_inequality(name, residual, mass):
    weights = mass / mass.mean()
    bound = PRIMAL[name](weights) + DIVERGENCES[name].conjugate(residual)
    assert (weights * residual).mean() <= bound + 1e-9


@each_divergence
@given(residual=vectors(-1, 20))
def test_the_weights_attain_the_fenchel_young_bound(name, residual):
    conjugate, weights = (function(residual) for function in DIVERGENCES[name])
    torch.testing.assert_close((weights * residual).mean(), PRIMAL[name](weights) + conjugate)


@each_divergence
@given(residual=vectors(-1000, 1000))
def test_weights_are_finite_and_not_negative(name, residual):
    weights = DIVERGENCES[name].weights(residual.float())
    assert weights.isfinite().all()
    assert (weights >= 0).all()


@given(residual=vectors(-20, 20), shift=st.floats(-1000, 1000))
def test_a_constant_shift_leaves_kl_weights_alone(residual, shift):
    torch.testing.assert_close(kl_weights(residual + shift), kl_weights(residual))
    torch.testing.assert_close(kl_conjugate(residual + shift), kl_conjugate(residual) + shift)


def test_kl_is_exact_for_residuals_of_a_thousand():
    residual = torch.tensor([1000.0, -1000.0, 1000.0, 0.0])
    slope, value = torch.func.grad_and_value(kl_conjugate)(residual)
    assert value == pytest.approx(1000 - 0.693147)
    torch.testing.assert_close(slope, torch.tensor([0.5, 0, 0.5, 0]), atol=1e-4, rtol=0)
    assert kl_weights(residual).tolist() == [2, 0, 2, 0]


def test_a_terminated_row_has_no_next_value():
    reward, q, next_q = torch.tensor([[1.0, 1.0], [3.0, 3.0], [4.0, torch.inf]])
    assert bellman_residual(reward, q, next_q, torch.tensor([False, True]), 0.5).tolist() == [0, -2]


def test_a_column_of_values_is_refused():
    row = torch.zeros(3)
    with pytest.raises(FnrlError, match="one shape"):
        bellman_residual(row, row[:, None], row, row.bool(), 0.9)
