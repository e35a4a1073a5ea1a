import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from fnrl import FnrlError
from fnrl.kernels.returns import explained_variance, gae, lambda_returns, standardize
from fnrl.kernels.targets import td_target
from fnrl.testing import trajectories

unit = st.floats(0, 1)


def estimate(rollout, gamma, lam):
    """GAE, with an observation's first feature as its value."""
    value, next_value = rollout.obs[..., 0], rollout.next_obs[..., 0]
    return gae(rollout.reward, value, next_value, rollout.terminated, rollout.truncated, gamma, lam)


def td_errors(rollout, gamma):
    bootstrap = rollout.next_obs[..., 0] * ~rollout.terminated
    return rollout.reward + gamma * bootstrap - rollout.obs[..., 0]


@given(trajectories(), unit)
def test_lambda_zero_gives_the_td_error(rollout, gamma):
    assert_close(estimate(rollout, gamma, 0.0)[0], td_errors(rollout, gamma))


@given(trajectories(num_envs=1), unit)
def test_lambda_one_gives_the_discounted_return(rollout, gamma):
    reward, ended = rollout.reward[:, 0], (rollout.terminated | rollout.truncated)[:, 0]
    for start, actual in enumerate(estimate(rollout, gamma, 1.0)[1][:, 0]):
        last = next(t for t in range(start, len(reward)) if ended[t] or t == len(reward) - 1)
        tail = rollout.next_obs[last, 0, 0] * ~rollout.terminated[last, 0]
        terms = [*reward[start : last + 1], tail]
        assert_close(actual, sum(gamma**k * term for k, term in enumerate(terms)))


@given(trajectories(steps=st.integers(1, 40)), unit, unit)
def test_advantages_are_discounted_sums_of_td_errors(rollout, gamma, lam):
    expected, ended = td_errors(rollout, gamma), rollout.terminated | rollout.truncated
    for t in reversed(range(len(expected) - 1)):
        expected[t] += gamma * lam * expected[t + 1] * ~ended[t]
    assert_close(estimate(rollout, gamma, lam)[0], expected)


@pytest.mark.parametrize(
    ("terminated", "truncated", "target"),
    [(False, True, 5.5), (True, False, 1.0), (True, True, 1.0)],
)
@pytest.mark.parametrize("next_episode", [0.0, 1000.0])
def test_truncation_bootstraps_and_termination_does_not(
    terminated, truncated, target, next_episode
):
    reward, next_value = torch.tensor([1.0, next_episode]), torch.tensor([5.0, 100.0])
    flags = torch.tensor([terminated, False]), torch.tensor([truncated, False])
    assert lambda_returns(reward, next_value, *flags, 0.9, 0.95)[0] == target
    assert td_target(reward, next_value, flags[0], 0.9)[0] == target


def test_a_column_of_values_is_refused():
    row, flags = torch.zeros(4), torch.zeros(4, dtype=torch.bool)
    with pytest.raises(FnrlError, match=r"next_value \[4, 1\]"):
        lambda_returns(row, row[:, None], flags, flags, 0.9, 0.9)
    with pytest.raises(FnrlError, match=r"next_value \[4, 1\]"):
        td_target(row, row[:, None], flags, 0.9)


def test_standardize():
    assert_close(standardize(torch.tensor([1.0, 3.0])), torch.tensor([-1.0, 1.0]))
    assert standardize(torch.tensor([5.0])).tolist() == [0]
    assert standardize(torch.full((4,), 2.0)).tolist() == [0] * 4


def test_explained_variance():
    target = torch.tensor([0.0, 4.0])
    assert explained_variance(target + 1, target) == 1
    assert explained_variance(target / 2, target) == 0.75
    assert explained_variance(target, torch.ones(2)) == 0
