from collections import Counter

import pytest
import torch

import fnrl
from fnrl import FnrlError, random
from fnrl.algorithms.common.critic_ensemble import target_q
from fnrl.parts import Learner
from tests.algorithms.off_policy_support import constant, first_state, rows

VALUES = (3.0, 1.0, 8.0, 4.0)
KINDS = pytest.mark.parametrize("kind", [fnrl.DDPG, fnrl.TD3, fnrl.SAC])


def with_known_values(kind, **settings):
    """Each critic and its target give one of `VALUES`, and the temperature is nil."""
    cold = {"alpha": 1e-30} if kind is fnrl.SAC else {}
    algo = kind(critics=4, hidden=(4,), batch_size=2, gamma=1, critic_lr=0, **cold, **settings)
    state = first_state(algo)
    nets = tuple(constant(net, value) for net, value in zip(state.targets, VALUES, strict=True))
    critics = tuple(Learner(net, old.adam) for net, old in zip(nets, state.critics, strict=True))
    return algo, state._replace(critics=critics, targets=nets)


def seen(q, target):
    return q.sum(), {"target": target[0]}


def update(algo, state):
    batch = rows(2)._replace(reward=torch.zeros(2))
    return algo.update(state, batch, algo.update_noise(state, random.key(0)))


@KINDS
def test_the_target_is_the_lowest_of_all_or_the_users_combination(kind):
    def optimistic(values, key, *, bonus=0.5):
        return values.mean(0) + bonus

    for combine, target in ((None, 1), (optimistic, 4.5)):
        _, metrics = update(*with_known_values(kind, critic_loss=seen, combine_targets=combine))
        assert metrics["target"].tolist() == [target] * 4


@pytest.mark.parametrize(
    ("kind", "settings", "value"),
    [
        (fnrl.TD3, {}, 3),
        (fnrl.SAC, {}, 1),
        (fnrl.DDPG, {"critic_subset": 2}, 4),
        (fnrl.SAC, {"critic_subset": 2, "actor_q": "first"}, 3),
        (fnrl.TD3, {"actor_q": "min"}, 1),
    ],
)
def test_the_value_that_the_actor_climbs(kind, settings, value):
    assert update(*with_known_values(kind, **settings))[1]["actor_loss"] == -value


def test_every_pair_is_drawn_equally_often_and_no_critic_twice():
    algo, state = with_known_values(
        fnrl.SAC, critic_subset=2, combine_targets=lambda values, key: values.prod(0)
    )
    members = fnrl.stack([state] * 1200)
    members.critics[0].adam.stream.add_(torch.arange(1200))
    products = fnrl.ensemble(lambda own: target_q(algo, own, *rows(1)[:2]), compile=False)(members)
    counts = Counter(products.flatten().tolist())
    assert sorted(counts) == [3, 4, 8, 12, 24, 32]
    assert all(150 < count < 250 for count in counts.values())


def test_sacs_delay_holds_back_the_actor_and_the_temperature_but_not_the_targets():
    algo = fnrl.SAC(policy_delay=3, batch_size=2, hidden=(4,))
    state, moves = first_state(algo), []
    for _ in range(4):
        before, (state, _) = state, update(algo, state)
        assert not torch.equal(*(each.targets[0].weights["1.bias"] for each in (before, state)))
        moves.append((int(state.actor.adam.steps), int(state.temperature.adam.steps)))
    assert moves == [(1, 1), (1, 1), (1, 1), (2, 2)]


@KINDS
def test_bad_ensembles_are_refused(kind):
    with pytest.raises(FnrlError, match=r"critic_subset is 3, but critics is [12]; raise critics"):
        kind(critic_subset=3)
    with pytest.raises(FnrlError, match=r"values \[critics, B\] to \[B\]; it gave shape \[\]"):
        update(*with_known_values(kind, combine_targets=lambda values, key: values.min()))
