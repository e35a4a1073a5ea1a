"""Torch's own random functions, when they draw from a key."""

import pytest
import torch
from scipy import stats
from torch import distributions as D
from torch.func import vmap
from torch.nn import functional as F

from fnrl import FnrlError, parts, random
from fnrl.engine.eager import Eager

N = 4000
KEYS = torch.stack([random.key(0), random.key(1)])
WEIGHTS = torch.tensor([2.0, 0.0, 5.0, 3.0])


def for_each_key(draw):
    def member(key):
        with random.seeded(key):
            return draw()

    return Eager()(member, KEYS)


CONTINUOUS = {
    "rand": (lambda: torch.rand(N), stats.uniform()),
    "randn": (lambda: torch.randn(size=(N,), dtype=torch.float64), stats.norm()),
    "normal": (lambda: torch.normal(1.0, 2.0, (N,)), stats.norm(1, 2)),
    "uniform_": (lambda: torch.empty(N).uniform_(-2, 1), stats.uniform(-2, 3)),
    "normal_": (lambda: torch.empty(N).normal_(std=3), stats.norm(0, 3)),
    "sample": (lambda: D.Normal(1.0, 2.0).sample((N,)), stats.norm(1, 2)),
    "rsample": (lambda: D.LogNormal(0.0, 0.5).rsample((N,)), stats.lognorm(0.5)),
    "exponential": (lambda: D.Exponential(4.0).rsample((N,)), stats.expon(0, 0.25)),
    "laplace": (lambda: D.Laplace(1.0, 2.0).rsample((N,)), stats.laplace(1, 2)),
    "cauchy": (lambda: D.Cauchy(1.0, 2.0).rsample((N,)), stats.cauchy(1, 2)),
    "gumbel": (lambda: D.Gumbel(1.0, 2.0).rsample((N,)), stats.gumbel_r(1, 2)),
    "gamma": (lambda: D.Gamma(2.5, 2.0).rsample((N,)), stats.gamma(2.5, 0, 0.5)),
    "gamma below 1": (lambda: D.Gamma(0.2, 1.0).sample((N,)), stats.gamma(0.2)),
    "beta": (lambda: D.Beta(0.5, 3.0).sample((N,)), stats.beta(0.5, 3)),
    "student": (lambda: D.StudentT(3.0).rsample((N,)), stats.t(3)),
    "in a vmap": (
        lambda: vmap(torch.rand_like, randomness="different")(torch.zeros(N)),
        stats.uniform(),
    ),
}
DISCRETE = {
    "randint": (lambda: torch.randint(1, 4, (N,)), [0, 1, 1, 1]),
    "randint_like": (lambda: torch.randint_like(torch.zeros(N), high=3), [1, 1, 1]),
    "bernoulli": (lambda: D.Bernoulli(0.25).sample((N,)), [3, 1]),
    "bernoulli_": (lambda: torch.empty(N).bernoulli_(0.75), [1, 3]),
    "categorical": (lambda: D.Categorical(WEIGHTS).sample((N,)), WEIGHTS),
    # The chance that i is second is the sum over j of p[j] p[i] / (1 - p[j]).
    "the second of two": (
        lambda: torch.multinomial(WEIGHTS.expand(N, 4), 2)[:, 1],
        [0.2 * (1 + 3 / 7), 0, 0.5 * (1 / 4 + 3 / 7), 0.3 * (1 / 4 + 1)],
    ),
    "gumbel_softmax": (
        lambda: F.gumbel_softmax(WEIGHTS.log().expand(N, 4), hard=True).argmax(1),
        WEIGHTS,
    ),
    "randperm": (lambda: torch.randperm(N)[: N // 2] * 2 // N, [1, 1]),
}


@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous_draws_follow_their_law(name):
    draw, law = CONTINUOUS[name]
    before = torch.get_rng_state()

    drawn = for_each_key(draw)

    assert torch.get_rng_state().equal(before)
    assert drawn.equal(for_each_key(draw)) and not drawn[0].equal(drawn[1])
    assert drawn.dtype == draw().dtype
    assert stats.kstest(drawn.flatten(), law.cdf).pvalue > 1e-3


@pytest.mark.parametrize("name", DISCRETE)
def test_discrete_draws_follow_their_law(name):
    draw, weights = DISCRETE[name]
    chances = torch.as_tensor(weights) / sum(weights)

    drawn = for_each_key(draw)

    assert drawn.dtype == draw().dtype and not drawn[0].equal(drawn[1])
    shares = drawn.flatten().long().bincount(minlength=len(chances)) / drawn.numel()
    torch.testing.assert_close(shares, chances, atol=0.02, rtol=0)
    assert not shares[chances == 0].any()


def test_each_draw_of_a_loss_is_new_and_rsample_carries_a_gradient():
    def loss(scale):
        first, second = D.Normal(0.0, scale).rsample(), D.Normal(0.0, scale).sample()
        return first + second, (first, second)

    grad, _, (first, second) = Eager()(
        lambda scale, key: parts.gradient(loss, scale, key), torch.full((2,), 2.0), KEYS
    )

    assert len({*first.tolist(), *second.tolist()}) == 4
    torch.testing.assert_close(grad, first / 2)


def test_gamma_and_beta_draws_carry_the_gradients_of_their_means():
    def loss(a):
        return D.Gamma(a[0], 2.0).rsample((N,)).mean() + D.Beta(a[1], 1.0).rsample((N,)).mean(), ()

    a = torch.tensor([[0.5, 1.0], [3.0, 2.0]])

    grad, _, _ = Eager()(lambda a, key: parts.gradient(loss, a, key), a, KEYS)

    torch.testing.assert_close(grad, torch.tensor([[0.5, 1 / 4], [0.5, 1 / 9]]), atol=0, rtol=0.06)


def test_a_step_of_a_scan_draws_only_from_a_key_of_its_own():
    def keyed(total, key):
        with random.seeded(key):
            return total * (noise := torch.rand(())), noise

    def product(step, key):
        def loss(start):
            return parts.scan(step, start, random.bits(key, (3,)))

        return parts.gradient(loss, 0.0 * key + 1, key)

    grad, _, noises = vmap(lambda key: product(keyed, key))(KEYS)

    assert noises.unique().numel() == 6
    torch.testing.assert_close(grad, noises.prod(1))
    with pytest.raises((RuntimeError, FnrlError), match="random"):
        vmap(lambda key: product(lambda total, _: (total * torch.rand(()), ()), key))(KEYS)
