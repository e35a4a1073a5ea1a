import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from fnrl import FnrlError
from fnrl.kernels.losses import approximate_kl, clipped_surrogate, mse, pessimistic_value
from fnrl.kernels.targets import soft_value, td_target, twin_value
from fnrl.testing import tensors

rows = tensors((6,))


@given(tensors((6,), 0.01, 3), rows, st.floats(0.05, 0.5))
def test_the_ppo_gradient_is_zero_exactly_where_the_ratio_is_clipped(ratio, advantage, clip):
    gradient = torch.func.grad(clipped_surrogate)(ratio, advantage, clip)
    clipped = torch.where(advantage > 0, ratio > 1 + clip, ratio < 1 - clip)
    away_from_kinks = ((ratio - 1).abs() - clip).abs() > 1e-9
    expected = torch.where(clipped, 0.0, -advantage / 6)
    assert_close(gradient[away_from_kinks], expected[away_from_kinks])


@given(rows, rows, rows, st.floats(0, 3))
def test_value_clipping_takes_the_larger_squared_error(value, old, target, clip):
    clipped = value.clamp(old - clip, old + clip)
    expected = torch.maximum((value - target) ** 2, (clipped - target) ** 2).mean()
    assert_close(mse(pessimistic_value(value, old, target, clip), target), expected)


@given(rows, rows, rows, st.floats(0, 1))
def test_the_twin_target_is_at_most_either_and_has_no_gradient(reward, first, second, gamma):
    ends = reward > 5
    target = td_target(reward, twin_value(first.requires_grad_(), second), ends, gamma)
    for single in (first, second):
        assert (target <= td_target(reward, single, ends, gamma)).all()
    assert not target.requires_grad


def test_the_soft_value_rewards_entropy():
    assert soft_value(torch.tensor([1.0]), torch.tensor([-2.0]), 0.5) == 2


def test_approximate_kl_is_exact_over_a_whole_distribution():
    old, new = torch.full((2,), 0.5), torch.tensor([0.9, 0.1])
    assert_close(approximate_kl((new / old).log()), (old * (old / new).log()).sum())


@pytest.mark.parametrize("kernel", [mse, twin_value, lambda a, b: clipped_surrogate(a, b, 0.2)])
def test_a_column_against_a_row_is_refused(kernel):
    with pytest.raises(FnrlError, match="one shape"):
        kernel(torch.zeros(4, 1), torch.zeros(4))
