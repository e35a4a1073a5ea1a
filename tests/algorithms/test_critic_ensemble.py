from collections import Counter
from dataclasses import dataclass

import pytest
import torch
from gymnasium.spaces import Discrete

import fnrl
from fnrl import FnrlError, random
from fnrl.parts import CriticHead, Learner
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

    def product(key):
        return algo.target_qs(state, state.targets, *rows(1)[:2], algo.update_noise(state, key).key)

    [products] = fnrl.ensemble(product, compile=False)(random.bits(random.key(0), (1200,)))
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


@dataclass(frozen=True)
class TwoAtoms(CriticHead):
    """Each of two outputs learns the mean of the target critics' own."""

    @property
    def shape(self):
        return (2,)

    def value(self, output):
        return output.mean(-1)

    def target(self, next_outputs, backup):
        return torch.stack([backup(x) for x in torch.stack(next_outputs).mean(0).unbind(-1)], -1)

    def loss(self, output, target, critic_loss):
        return (output - target).abs().mean(), {"target": target[0]}


@KINDS
def test_a_head_gives_the_critics_their_shape_target_loss_and_value(kind):
    cold = {"alpha": 1e-30} if kind is fnrl.SAC else {}
    algo = kind(critic_head=TwoAtoms(), critics=2, actor_q="min", **cold)
    algo = algo.replace(hidden=(4,), batch_size=2, gamma=0.5, critic_lr=0)
    state = first_state(algo)
    nets = constant(state.targets[0], 2.0, 8.0), constant(state.targets[1], 6.0, 0.0)
    _, metrics = update(algo, state._replace(critics=tuple(map(Learner.of, nets)), targets=nets))
    assert metrics["target"].tolist() == [[2, 2]] * 2
    assert metrics["critic_loss"].tolist() == [3, 3]
    assert metrics["mean_q"].tolist() == [5, 3]
    assert metrics["actor_loss"] == -3


@pytest.mark.parametrize(("double", "target"), [(False, [2, 3]), (True, [4, 0])])
def test_with_a_head_dqn_bootstraps_from_the_outputs_of_the_action_of_most_value(double, target):
    algo = fnrl.DQN(critic_head=TwoAtoms(), hidden=(4,), gamma=0.5, double=double)
    state = first_state(algo, Discrete(2))
    online = Learner.of(constant(state.target, 1.0, 1.0, 3.0, -3.0))
    state = state._replace(critic=online, target=constant(state.target, 8.0, 0.0, 4.0, 6.0))
    batch = rows(1)._replace(action=torch.tensor([1]), reward=torch.zeros(1))
    _, metrics = algo.update(state, batch, random.key(0))
    assert metrics["target"].tolist() == target
    assert metrics["critic_loss"] == (abs(3 - target[0]) + abs(-3 - target[1])) / 2
    assert algo.greedy(state, batch.obs) == 0
