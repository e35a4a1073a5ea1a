import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binom, trim_mean

from fnrl.core.errors import FnrlError
from fnrl.experiment.analysis import statistics as stats

scores = st.lists(st.integers(-5, 5), min_size=1, max_size=8)


@pytest.mark.parametrize(
    ("strata", "expected"),
    [
        ([[7]], 7),
        ([[1, 2, 9]], 4),
        ([[1000, 2, 4, -1000]], 3),
        ([[0, 1, 2, 3, 4, 5, 6, 7, 8, 1e9]], 4.5),
        ([[1, 2, 3], [10, 20, 30, 40, 50]], (3 + 10 + 20 + 30) / 4),
    ],
)
def test_iqm_of_worked_cases(strata, expected):
    assert stats.iqm_estimate(strata).value == pytest.approx(expected)


def test_iqm_of_an_exponential_distribution_has_its_closed_form():
    quantiles = -np.log1p(-(np.arange(4000) + 0.5) / 4000)
    # Twice the integral of -log(1 - p) from 1/4 to 3/4.
    expected = 1 - 1.5 * np.log(0.75) + 0.5 * np.log(0.25)
    assert stats.iqm(quantiles) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("count", range(1, 10))
def test_iqm_is_scipys_trimmed_mean(count):
    sample = np.random.default_rng(count).normal(size=(3, count))
    assert stats.iqm(sample) == pytest.approx(trim_mean(sample, 0.25, axis=-1))


def test_one_seed_has_no_interval():
    estimate = stats.iqm_estimate([[3.0], [4.0, 5.0]])
    assert np.isnan([estimate.low, estimate.high]).all()
    assert str(estimate) == "4"


@pytest.mark.parametrize(
    ("strata", "seeds", "is_given"), [(1, 4, False), (1, 5, True), (4, 3, True), (20, 2, False)]
)
def test_an_interval_needs_enough_seeds_to_hold(strata, seeds, is_given):
    assert np.isfinite(stats.iqm_estimate([np.arange(seeds)] * strata).low) == is_given


def test_seeds_are_redrawn_within_their_own_stratum():
    assert stats.iqm_estimate([[0] * 6, [100] * 6]) == (50, 50, 50)


def test_the_sides_of_a_difference_are_redrawn_independently():
    side = [np.arange(10)]
    value, low, high = stats.iqm_difference([side[0] + 1], side)
    assert value == 1
    assert low < -1 and high > 3


def test_intervals_repeat_and_leave_the_global_generator_alone():
    sample = [np.random.default_rng(1).normal(size=12)]
    before = np.random.get_state()
    assert stats.iqm_estimate(sample) == stats.iqm_estimate(sample)
    np.testing.assert_equal(np.random.get_state(), before)


def test_a_band_agrees_with_its_points_taken_alone():
    curves = np.random.default_rng(2).normal(size=(300, 9))
    band = np.transpose(stats.iqm_band(curves))
    assert band[17] == pytest.approx(stats.iqm_estimate([curves[17]]))


@settings(deadline=None, max_examples=20, derandomize=True)
@given(st.lists(st.tuples(scores, scores), min_size=1, max_size=3))
def test_probability_of_improvement_counts_pairs(strata):
    shares = [np.mean([(x > y) + (x == y) / 2 for x in a for y in b]) for a, b in strata]
    estimate = stats.probability_of_improvement(*zip(*strata, strict=True))
    assert estimate.value == pytest.approx(np.mean(shares))


def test_a_profile_weighs_environments_equally():
    profile = stats.performance_profile([[1, 2, 3, 4], [0, 10]], [-1, 2, 4, 10])
    assert profile.value.tolist() == [1, 0.5, 0.25, 0]


def test_a_profiles_interval_is_the_binomial_one():
    profile = stats.performance_profile([np.arange(50)], [29.5])
    expected = binom.ppf([0.025, 0.975], 50, 0.4) / 50
    assert [profile.low[0], profile.high[0]] == pytest.approx(expected, abs=0.021)


@pytest.mark.parametrize(("seeds", "least"), [(5, 0.91), (7, 0.93), (10, 0.89), (30, 0.92)])
def test_iqm_intervals_cover_the_true_value(seeds, least):
    band = stats.iqm_band(np.random.default_rng(3).normal(size=(600, seeds)), resamples=500)
    assert least <= np.mean((band.low <= 0) & (band.high >= 0)) <= 0.98


@pytest.mark.slow
def test_stratified_intervals_cover_the_true_values():
    rng, trials = np.random.default_rng(4), 200
    means = np.array([[-1.0], [0.0], [1.0]])
    truths = [0, 1, 0.76025]  # the last is Phi(1 / sqrt(2))
    covered = np.zeros(3)
    for _ in range(trials):
        a, b = (list(rng.normal(means + shift, size=(3, 10))) for shift in (1, 0))
        estimates = [
            stats.iqm_estimate(b),
            stats.iqm_difference(a, b),
            stats.probability_of_improvement(a, b),
        ]
        covered += [e.low <= truth <= e.high for e, truth in zip(estimates, truths, strict=True)]
    assert (covered / trials >= 0.89).all() and (covered / trials <= 0.985).all()


def test_normalising_maps_the_bounds_to_zero_and_one_and_does_not_clip():
    assert stats.normalized([-200, -100, 100], "e", {"e": (-200, 0)}).tolist() == [0, 0.5, 1.5]


@pytest.mark.parametrize(
    "call",
    [
        lambda: stats.iqm_estimate([]),
        lambda: stats.iqm_estimate([[]]),
        lambda: stats.iqm_estimate([1.0, 2.0]),
        lambda: stats.iqm_estimate([[1, np.nan]]),
        lambda: stats.probability_of_improvement([[1], [2]], [[1]]),
        lambda: stats.normalized([1], "e", {"e": (2, 2)}),
    ],
)
def test_bad_input_is_refused(call):
    with pytest.raises(FnrlError):
        call()
