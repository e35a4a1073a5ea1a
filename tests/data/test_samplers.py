"""The maths of n-step returns and priorities, on one member's replay."""

import pytest
import torch
from gymnasium.spaces import Box, Discrete
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import fnrl
from fnrl import Transition, random
from fnrl.core.tree import take, tree_map
from fnrl.data.replay import empty_rings
from fnrl.data.samplers import sum_tree
from fnrl.data.samplers.n_step import NStep
from fnrl.data.samplers.priorities import FLOOR, Prioritized
from fnrl.parts import Replay
from fnrl.testing import trajectories
from fnrl.training.loops.replay import as_rows
from tests.algorithms import off_policy_support as support

KEY, PUT = random.key(0), torch.Tensor.index_put


def replay_of(rows, capacity, num_envs=1, remaining=1.0, **settings):
    ring = take(empty_rings(take(rows, 0), 1, capacity, torch.device("cpu")), 0)
    settings = {name: torch.tensor(x, dtype=rows.reward.dtype) for name, x in settings.items()}
    return Replay(num_envs, settings, torch.tensor(remaining), ring.including(rows, PUT))


def held(replay):
    return torch.arange(replay.oldest, replay.newest + 1)


@pytest.mark.parametrize("kind", [fnrl.DQN, fnrl.DDPG, fnrl.TD3, fnrl.SAC])
def test_an_update_bootstraps_with_the_discount_of_its_rows(kind):
    def loss(**settings):
        algo = kind(hidden=(4,), batch_size=6, **settings)
        state = algo.init(KEY, Box(-1, 1, (3,)), actions)
        return algo.update(state, batch, algo.update_noise(state, KEY))[1]["critic_loss"]

    actions = Discrete(2) if kind is fnrl.DQN else Box(-1, 1, (1,))
    action = torch.zeros(6).long() if kind is fnrl.DQN else torch.zeros(6, 1)
    obs, no = random.normal(KEY, (6, 3)), torch.zeros(6).bool()
    extras = {"discount": torch.full((6,), 0.5**3)}
    batch = Transition(obs, action, obs[:, 0], -obs, no, no, extras)
    assert_close(loss(gamma=0.5, n_step=3), loss(gamma=0.5**3))


def test_rows_are_read_by_number_and_one_that_is_not_held_gives_the_nearest():
    rows = support.rows(12)
    found = replay_of(rows, 5).read(torch.tensor([0, 7, 9, 10, 11, 30]))
    assert found.extras["number"].tolist() == [7, 7, 9, 10, 11, 11]
    assert torch.equal(found.obs, rows.obs[[7, 7, 9, 10, 11, 11]])


@given(
    trajectories(steps=st.integers(4, 12)), st.integers(1, 5), st.integers(3, 20), st.floats(0, 1)
)
def test_n_step_rows_are_those_of_a_plain_loop(rollout, steps, capacity, gamma):
    length, envs = rollout.reward.shape
    rare = torch.arange(length)[:, None] % 3 == 1  # so that long windows are common
    rollout = rollout._replace(
        terminated=rollout.terminated & rare, truncated=rollout.truncated & rare.roll(1)
    )
    replay = replay_of(as_rows(rollout), capacity, envs, gamma=gamma)

    batch = NStep(steps).sample((), replay, KEY, replay.read(held(replay)))

    for index, number in enumerate(held(replay).tolist()):
        (start, env), total, power = divmod(number, envs), 0.0, 1.0
        for time in range(start, min(start + steps, length)):
            last = take(take(rollout, time), env)
            total, power = total + power * last.reward, power * gamma
            if last.terminated or last.truncated:
                break
        extras = {"number": torch.tensor(number), "discount": total.new_tensor(power)}
        first = rollout.obs[start, env], rollout.action[start, env]
        assert_close(take(batch, index), Transition(*first, total, *last[3:6], extras))


def prioritized(errors, capacity, added=None, alpha=1.0, beta=1.0, remaining=1.0):
    """A sampler, its state, and a replay whose rows have had `errors`, the oldest first."""
    rows = support.rows(added or len(errors), discrete=True)
    replay = replay_of(rows, capacity, 1, remaining, priority_alpha=alpha, priority_beta=beta)
    sampler = Prioritized(capacity)
    state = sampler.add(sampler.init(capacity), replay, held(replay))
    return sampler, sampler.feedback(state, replay, held(replay), errors), replay


def drawn(sampler, state, replay, count):
    return sampler.sample(state, replay, KEY, replay.read(torch.zeros(count, dtype=torch.int64)))


@pytest.mark.parametrize(("capacity", "added"), [(300, 740), (5000, 300)])
def test_frequencies_follow_the_priorities(capacity, added):
    errors, count = 4 * random.uniform(KEY, (300,)).square() + 0.1, 100_000
    sampler, state, replay = prioritized(errors, capacity, added, alpha=0.7)

    number = drawn(sampler, state, replay, count).extras["number"]

    expected = count * errors**0.7 / (errors**0.7).sum()
    seen = (number - replay.oldest).bincount(minlength=300)
    assert ((seen - expected).square() / expected).sum() < 400  # chi-squared: p = 1e-4


@pytest.mark.parametrize(("beta", "remaining", "now"), [(0.4, 1, 0.4), (0.4, 0.5, 0.7), (0, 0, 1)])
def test_weights_have_their_closed_form(beta, remaining, now):
    errors = torch.tensor([1.0, 2.0, 5.0])
    signed = errors * torch.tensor([1, -1, 1])
    extras = drawn(*prioritized(signed, 40, beta=beta, remaining=remaining), 30).extras
    assert_close(extras["weight"], (3 * errors / 8)[extras["number"]] ** -now)


@pytest.mark.usefixtures("float64")
def test_the_weighted_gradient_is_unbiased_at_beta_one():
    """Rows that are repeated in proportion to their priorities make the expectation exact."""
    errors = torch.tensor([1.0, 2.0, 5.0, 3.0])
    sampler, state, replay = prioritized(errors - FLOOR, 4)
    batch = drawn(sampler, state, replay, 200)
    one_of_each = [int((batch.extras["number"] == row).nonzero()[0]) for row in range(4)]
    expectation = take(batch, torch.tensor(one_of_each).repeat_interleave(errors.long()))

    def moved(rows, **settings):
        algo = fnrl.DQN(hidden=(4,), critic_loss=lambda q, y: (q - y).cosh().mean(), **settings)
        first = support.first_state(algo, Discrete(2))
        return algo.update(first, rows, KEY)[0].critic.adam.inner

    assert_close(moved(expectation, prioritized=True), moved(replay.read(held(replay))))


def test_a_new_row_gets_the_highest_priority_so_far():
    sampler, state, replay = prioritized(torch.tensor([3.0, 7.0, 1.0]), 3)
    state = sampler.feedback(state, replay, torch.tensor([1]), torch.tensor([2.0]))
    state = sampler.add(state, replay, torch.tensor([0]))
    assert_close(state.tree[-1][0, :3], torch.tensor([7.0, 2.0, 1.0]))


def test_an_error_that_is_not_finite_changes_nothing():
    sampler, state, replay = prioritized(torch.tensor([3.0, 7.0]), 40)
    after = sampler.feedback(state, replay, held(replay), torch.tensor([torch.nan, torch.inf]))
    support.assert_same(after, state)


def test_a_row_that_is_drawn_twice_is_written_with_one_value():
    def checked_put(table, index, values):
        written = table.index_put(index, values)
        assert torch.equal(written[index], values)
        return written

    sampler, state, replay = prioritized(torch.ones(20), 20)
    replay = Replay(1, replay.settings, replay.remaining, replay._ring, (), checked_put)
    state = sampler.feedback(state, replay, torch.tensor([4, 17, 4, 5]), torch.arange(1.0, 5.0))
    assert_close(sum_tree.total(state.tree), torch.tensor(17.0 + 2 + 3 + 4))


def test_sums_do_not_drift():
    sampler, state, replay = prioritized(torch.full((300,), 1e9), 300)
    for number in held(replay).split(30):
        state = sampler.feedback(state, replay, number, torch.full((30,), 1e-3))
    assert_close(sum_tree.total(state.tree), torch.tensor(300 * (1e-3 + FLOOR)))


def test_no_empty_leaf_is_drawn_even_from_wrong_sums():
    tree = tree_map(torch.ones_like, sum_tree.empty_tree(300, 300))
    assert sum_tree.draw(tree, KEY, 1000, torch.tensor(21))[0].unique().tolist() == [*range(21)]
