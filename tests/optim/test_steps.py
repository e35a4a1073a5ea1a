import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from fnrl.core.tree import leaves, tree_map
from fnrl.optim import schedules
from fnrl.optim.clipping import clip_by_norm
from fnrl.optim.learner import Learner
from fnrl.optim.polyak import periodic, polyak
from fnrl.testing import parameter_trees

pairs = parameter_trees().flatmap(lambda tree: st.tuples(st.just(tree), parameter_trees(tree)))


def vector(tree):
    return torch.cat([leaf.flatten() for leaf in leaves(tree)])


@given(parameter_trees(), st.data(), st.floats(0.1, 30))
def test_clipped_adam_agrees_with_torch(params, data, max_norm):
    theirs = [leaf.clone().requires_grad_() for leaf in leaves(params)]
    ours, optimizer = Learner.of(params), torch.optim.Adam(theirs, lr=0.1)
    for _ in range(3):
        grads = data.draw(parameter_trees(params))
        for leaf, grad in zip(theirs, leaves(grads), strict=True):
            leaf.grad = grad.clone()
        ours, norm = ours.step(grads, 0.1, max_norm)
        assert_close(norm, torch.nn.utils.clip_grad_norm_(theirs, max_norm))
        optimizer.step()
    assert_close(leaves(ours.params), theirs)


def test_the_first_float32_step_has_the_size_of_the_rate():
    learner, _ = Learner.of(torch.zeros(1)).step(torch.tensor([3.0]), 1.0)
    assert learner.params.item() == pytest.approx(-1, abs=1e-6)


@given(parameter_trees(), st.floats(0.1, 30))
def test_clipping_bounds_the_norm_and_keeps_the_direction(grads, max_norm):
    clipped, norm = clip_by_norm(grads, max_norm)
    assert vector(clipped).norm() <= max_norm
    assert_close(vector(clipped) * norm, vector(grads) * vector(clipped).norm())


@given(pairs, st.floats(0, 1))
def test_polyak_contracts_towards_the_online_network(pair, tau):
    target, online = pair
    gap = vector(tree_map(torch.sub, polyak(target, online, tau), online))
    assert_close(gap, (1 - tau) * (vector(target) - vector(online)))


@given(pairs)
def test_polyak_is_exact_at_both_ends(pair):
    target, online = pair
    assert torch.equal(vector(polyak(target, online, 0.0)), vector(target))
    assert torch.equal(vector(polyak(target, online, 1.0)), vector(online))


def test_a_periodic_target_moves_on_the_first_update():
    assert periodic(torch.tensor(0.5), torch.arange(4), 3).tolist() == [0.5, 0, 0, 0.5]


@pytest.mark.parametrize(
    ("name", "expected"),
    [("constant", [1, 1, 1, 1]), ("linear", [1, 2 / 3, 0, 0]), ("cosine", [1, 0.75, 0, 0])],
)
def test_schedules_run_down_and_then_hold(name, expected):
    remaining = schedules.remaining(torch.tensor([0, 10, 30, 90]), torch.tensor(30.0))
    assert schedules.factor(name, remaining).tolist() == pytest.approx(expected, abs=1e-6)
