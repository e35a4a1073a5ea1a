import pytest
import torch
from scipy import stats

from fnrl.core import random

KEY = random.key(7)


def test_bits_are_splitmix64():
    def splitmix(state, count):
        for _ in range(count):
            z = state = (state + 0x9E3779B97F4A7C15) % 2**64
            z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
            z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
            yield z ^ z >> 31

    words = random.bits(torch.tensor(-5), (6,)).tolist()
    assert [word % 2**64 for word in words] == list(splitmix(-5, 6))


@pytest.mark.parametrize(
    ("draw", "law"),
    [(random.uniform, stats.uniform), (random.normal, stats.norm), (random.gumbel, stats.gumbel_r)],
)
def test_draws_follow_their_distribution(draw, law):
    assert stats.kstest(draw(KEY, (50_000,)), law.cdf).pvalue > 0.001


def test_extreme_words_stay_strictly_inside_the_unit_interval():
    low, high = random._fraction(torch.tensor([0, -1]))
    assert 0 < low < high < 1


def test_randint_is_uniform_and_in_range():
    counts = random.randint(KEY, (70_000,), torch.tensor(7)).bincount()
    assert len(counts) == 7
    assert stats.chisquare(counts).pvalue > 0.001
    large = random.randint(KEY, (1000,), 10**8)
    assert large.min() >= 0
    assert 9.9e7 < large.max() < 10**8


def test_permutations_differ_and_hold_every_row():
    order = random.permutations(KEY, 3, 50)
    assert torch.equal(order.sort().values, torch.arange(50).expand(3, 50))
    assert not torch.equal(order[0], order[1])


def test_streams_of_neighbouring_seeds_and_counters_do_not_overlap():
    keys = [random.fold_in(random.key(s), label) for s in range(8) for label in (0, 1, "act", "a")]
    words = torch.stack([random.bits(key, (100,)) for key in keys])
    assert len(words.unique()) == words.numel()


def test_a_member_draws_the_same_in_any_company():
    keys = torch.stack([random.key(seed) for seed in (3, 7)])
    assert torch.equal(
        torch.vmap(lambda key: random.bits(key, (5,)))(keys)[1], random.bits(KEY, (5,))
    )
