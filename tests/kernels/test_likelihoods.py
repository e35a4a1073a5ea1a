import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import binary_cross_entropy_with_logits

from fnrl.kernels.likelihoods import (
    bounded_log_variance,
    gaussian_loss,
    gradient_penalty,
    logistic_loss,
)

triples = st.lists(st.floats(-5, 5), min_size=3, max_size=3).map(
    lambda values: torch.tensor(values, dtype=torch.float64)
)


def test_log_variance_is_bounded_and_nearly_untouched_in_between():
    bounded = bounded_log_variance(torch.tensor([-1e4, -4.75, 1e4]))
    torch.testing.assert_close(bounded, torch.tensor([-10, -4.75, 0.5]), atol=1e-3, rtol=0)


@given(triples, triples, triples)
def test_gaussian_loss_is_twice_the_negative_log_density(mean, log_variance, target):
    density = torch.distributions.Normal(mean, (0.5 * log_variance).exp()).log_prob(target)
    expected = -2 * density - math.log(2 * math.pi)
    torch.testing.assert_close(gaussian_loss(mean, log_variance, target), expected)


@given(triples, triples, triples)
def test_a_beta_of_one_gives_the_mean_the_gradient_of_the_squared_error(mean, log_variance, target):
    slopes = torch.func.grad(lambda *both: gaussian_loss(*both, target, 1.0).sum(), (0, 1))
    expected = 2 * (mean - target), log_variance.exp() - (mean - target) ** 2
    torch.testing.assert_close(slopes(mean, log_variance), expected)


@given(triples, st.floats(0, 1))
def test_logistic_loss_is_the_cross_entropy_even_when_saturated(logit, label):
    logit, labels = 200 * logit, torch.full_like(logit, label)
    expected = binary_cross_entropy_with_logits(logit, labels, reduction="none")
    torch.testing.assert_close(logistic_loss(logit, label), expected)


def penalty_of_linear(slope):
    return gradient_penalty(lambda x: x @ slope, torch.ones(5, 2))


def test_the_penalty_of_a_linear_function_is_that_of_its_slope():
    assert penalty_of_linear(torch.tensor([3.0, 4.0])) == pytest.approx(16)


def test_a_flat_function_has_a_finite_penalty_gradient():
    assert torch.func.grad(penalty_of_linear)(torch.zeros(2)).tolist() == [0, 0]
