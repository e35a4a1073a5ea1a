import pytest
import torch
from hypothesis import given
from torch import distributions as reference
from torch.testing import assert_close

from fnrl.core import random
from fnrl.core.spaces import Actions
from fnrl.kernels.distributions import Categorical, Gaussian, sampling_noise
from fnrl.testing import tensors

values = tensors((4, 3), -2, 2)


def normal(mean, log_std):
    return reference.Independent(reference.Normal(mean, log_std.exp()), 1)


@given(values, values)
def test_categorical_agrees_with_torch(logits, other):
    ours, theirs = Categorical(logits), reference.Categorical(logits=logits)
    sample = torch.tensor([0, 2, 1, 2])
    assert_close(ours.log_prob(sample), theirs.log_prob(sample))
    assert_close(ours.entropy(), theirs.entropy())
    expected = reference.kl_divergence(theirs, reference.Categorical(logits=other))
    assert_close(ours.kl(Categorical(other)), expected)


@given(values, values)
def test_a_choice_that_is_ruled_out_changes_no_value_and_no_gradient(logits, other):
    def measures(logits, other):
        policy = Categorical(logits)
        return policy.entropy(), policy.kl(Categorical(other)), policy.log_prob(policy.mode())

    def masked(*both):
        return measures(*(torch.nn.functional.pad(x, (0, 1), value=-torch.inf) for x in both))

    assert_close(masked(logits, other), measures(logits, other))
    assert_close(*(torch.func.jacrev(f, (0, 1))(logits, other) for f in (masked, measures)))


@given(values, values, values, values)
def test_gaussian_agrees_with_torch(mean, log_std, x, y):
    ours, theirs = Gaussian(mean, log_std), normal(mean, log_std)
    assert_close(ours.log_prob(x), theirs.log_prob(x))
    assert_close(ours.entropy(), theirs.entropy())
    assert_close(ours.kl(Gaussian(x, y)), reference.kl_divergence(theirs, normal(x, y)))


@given(values, tensors((4, 3), -2, 0), values)
def test_tanh_gaussian_agrees_with_the_change_of_variables(mean, log_std, noise):
    action, log_prob = Gaussian(mean, log_std).tanh_sample(noise)
    expected = normal(mean, log_std).log_prob(action.atanh()) - (1 - action**2).log().sum(-1)
    assert_close(log_prob, expected)


@pytest.mark.parametrize("mean", [20.0, -20.0])
def test_a_saturated_tanh_keeps_its_log_probability(mean):
    def log_prob(mean):
        return Gaussian(mean, torch.zeros(1)).tanh_sample(torch.zeros(1))[1]

    gradient, value = torch.func.grad_and_value(log_prob)(torch.tensor([mean]))
    assert value == pytest.approx(37.695, abs=1e-3)
    assert gradient.item() == pytest.approx(mean / 10)


def test_categorical_samples_have_the_right_frequencies():
    p = torch.tensor([0.7, 0.2, 0.1])
    noise = sampling_noise(random.key(0), 20_000, Actions(3, discrete=True))
    counts = Categorical(p.log().expand_as(noise)).sample(noise).bincount()
    assert_close(counts / 20_000, p, atol=0.01, rtol=0)
