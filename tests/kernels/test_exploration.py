import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fnrl import FnrlError, random
from fnrl.kernels.exploration import (
    epsilon_greedy,
    linear_epsilon,
    ornstein_uhlenbeck,
    perturb,
    sde_log_std,
    sde_noise,
    smooth_target,
)
from fnrl.testing.strategies import tensors

t = torch.tensor


@given(tensors((4, 2), -1, 1), tensors((4, 2)), tensors((), 0, 2), tensors((), 0, 2))
def test_a_smoothed_action_stays_in_bounds_and_near(action, normal, std, limit):
    smoothed = smooth_target(action, normal, std, limit)
    assert (smoothed.abs() <= 1).all()
    assert ((smoothed - action).abs() <= limit + 1e-12).all()


def test_smoothing_scales_the_noise_before_it_clips():
    smoothed = smooth_target(t([0.0, 0.0, 0.9]), t([1.0, -4.0, 2.0]), t(0.2), t(0.5))
    torch.testing.assert_close(smoothed, t([0.2, -0.5, 1.0]))


def test_noise_does_not_broadcast():
    with pytest.raises(FnrlError, match="one shape"):
        perturb(torch.zeros(4, 2), torch.zeros(4, 1))


def test_ornstein_uhlenbeck_has_the_variance_and_correlation_of_its_recurrence():
    std, theta, dt = t(0.3), t(2.0), t(0.1)
    x = before = torch.zeros(20_000)
    for normal in random.normal(random.key(0), (40, len(x))):
        before, x = x, ornstein_uhlenbeck(x, normal, std, theta, dt)
    decay = 1 - 2.0 * 0.1
    assert x.var() == pytest.approx(0.3**2 * 0.1 / (1 - decay**2), rel=0.03)
    assert torch.corrcoef(torch.stack([before, x]))[0, 1] == pytest.approx(decay, abs=0.01)


def test_epsilon_falls_linearly_and_then_holds():
    epsilon = linear_epsilon(t(0.9), t(0.1), t([0.0, 0.25, 1.0, 7.0]))
    torch.testing.assert_close(epsilon, t([0.9, 0.7, 0.1, 0.1]))


@given(st.integers(0, 100))
def test_epsilon_is_the_share_of_other_actions(percent):
    uniform, best = (torch.arange(100) + 0.5) / 100, torch.zeros(100, dtype=torch.int64)
    assert epsilon_greedy(best, best + 1, uniform, t(percent / 100)).sum() == percent


@pytest.mark.parametrize("columns", [1, 2])
@given(features=tensors((3,)), log_std=tensors((3, 2), -3, 1))
def test_the_sde_deviation_is_that_of_its_noise(columns, features, log_std):
    """The noise is linear in the draws, so its variance is the sum of squares over a basis."""
    basis, log_std = torch.eye(6, dtype=torch.float64).reshape(6, 3, 2), log_std[:, :columns]
    variance = sde_noise(features.expand(6, 3), log_std, basis).square().sum(0)
    torch.testing.assert_close(
        (2 * sde_log_std(features, log_std)).exp().expand(2), variance + 1e-6
    )
