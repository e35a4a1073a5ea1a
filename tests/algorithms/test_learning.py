"""`descend` and `features`, as a user's algorithm calls them."""

from typing import Any, NamedTuple

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fnrl
from fnrl import FnrlError, random
from fnrl.nets.module import FromModule
from fnrl.parts import MLP, Learner, Net, Past, descend, features
from tests.algorithms import plain
from tests.algorithms.off_policy_support import assert_same, first_state, normal

X = normal("x", 6, 3)


class State(NamedTuple):
    first: Any
    second: Any
    settings: dict


def state_of(architecture=MLP((3, 4, 1)), optimizer="sgd", **settings):  # noqa: B008
    nets = (Learner.of(Net.init(architecture, random.key(i)), optimizer) for i in range(2))
    return State(*nets, {name: torch.tensor(value) for name, value in settings.items()})


def gap(state):
    x = X.to(torch.get_default_dtype())
    return (state.first(x) - 3 * state.second(x) - 1).square().mean(), {}


def test_each_network_is_clipped_by_itself_and_stepped_at_its_rate_with_the_states_settings(
    float64,
):
    state = state_of(optimizer="adam", max_grad_norm=0.1, weight_decay=0.5, adam_eps=0.01)
    modules, rates = State(*map(plain.module_of, state[:2]), {}), {"first": 0.1, "second": 0.02}
    groups = [{"params": getattr(modules, n).parameters(), "lr": lr} for n, lr in rates.items()]
    adamw = torch.optim.AdamW(groups, eps=0.01, weight_decay=0.5)
    for _ in range(3):
        state, metrics = descend(state, gap, rates)
        adamw.zero_grad()
        gap(modules)[0].backward()
        for name in rates:
            norm = nn.utils.clip_grad_norm_(getattr(modules, name).parameters(), 0.1)
            assert_close(metrics[f"{name}_grad_norm"], norm)
        adamw.step()
    for learner, module in zip(state[:2], modules[:2], strict=True):
        plain.assert_same_weights(learner, module)


def test_what_has_no_rate_stays_and_an_absent_part_is_skipped():
    before = state_of()
    after, metrics = descend(before, gap, {"first": 0.1, "encoder": 0.1})
    assert_same(after.second, before.second)
    assert (after.first.adam.steps, [*metrics]) == (1, ["first_grad_norm"])


def test_a_learner_without_a_network_is_neither_clipped_nor_decayed():
    state = state_of(max_grad_norm=0.1, weight_decay=0.5)
    state = state._replace(first=Learner.of(torch.tensor(2.0), "sgd"))
    state, metrics = descend(state, lambda it: it.first.params.square(), {"first": 0.25})
    assert (state.first.params, metrics) == (1, {})


def test_dropout_draws_from_the_key_and_only_in_the_networks_that_move():
    def dropping(inputs, outputs):
        return nn.Sequential(nn.Linear(inputs, 32), nn.Dropout(), nn.Linear(32, outputs))

    def outputs(seed, name):
        def objective(it):
            return gap(it)[0], {"first": it.first(X), "second": it.second(X)}

        return descend(state, objective, {name: 0.1}, random.key(seed))[1]

    state = state_of(FromModule(dropping, 3, 1))
    state = state._replace(
        second=Learner.of(Net.init(state.first.params.architecture, random.key(0)))
    )
    found = outputs(0, "first")
    assert_close(found["second"], state.second(X))
    assert found["first"].equal(outputs(0, "first")["first"])
    for other in (outputs(1, "first")["first"], outputs(0, "second")["second"], state.first(X)):
        assert not torch.allclose(found["first"], other)
    with pytest.raises(FnrlError, match="descend"):
        descend(state, gap, {"first": 0.1})


@pytest.mark.parametrize(
    ("objective", "rates", "message"),
    [
        (gap, {"frist": 0.1}, "unknown field of the state 'frist'; did you mean 'first'"),
        (gap, {"settings": 0.1}, r"state\.settings holds something else.*new_learner"),
        (gap, {"encoder": 0.1}, "nothing to step"),
        (gap, {}, "nothing to step"),
        (gap, 0.1, "rates must be a dict"),
        (gap, {"first": None}, "the rate of first must be"),
        (gap, {"first": {"top": 0.1}}, "the rate of first must be"),
        (lambda it: (gap(it)[0], ()), {"first": 0.1}, "dict of tensors"),
        (lambda it: (it.first(X), {}), {"first": 0.1}, r"scalar tensor.*shape \[6, 1\]"),
        (lambda it: (0.0, {}), {"first": 0.1}, "scalar tensor.*float"),
        (lambda it: (gap(it)[0], {"n": 1}), {"first": 0.1}, "dict of tensors"),
    ],
)
def test_bad_input_to_descend_is_explained(objective, rates, message):
    with pytest.raises(FnrlError, match=message):
        descend(state_of(tau=0.1), objective, rates)


def test_features_are_the_observation_or_the_encoders_output():
    assert features(state_of(), X) is X
    assert_same(features(state_of(), X, Past()), features(first_state(fnrl.PPO()), X, Past()))
    state = first_state(fnrl.SAC(encoder=lambda space: nn.Linear(3, 2), hidden=(4,)))
    weights = {name.rpartition(".")[2]: x for name, x in state.encoder.params.weights.items()}
    assert_close(features(state, X), nn.functional.linear(X, **weights))


def test_features_with_a_past_end_with_the_output_of_each_memory_that_it_has():
    state = first_state(fnrl.PPO(memory="gru", memory_size=4))
    (cell := nn.GRUCell(3, 4)).load_state_dict(state.memory.critic.params.weights)
    memory = normal("memory", 6, 4)
    seen = features(state, X, Past(critic=memory))
    assert_close(seen.critic, torch.cat([X, cell(X, memory)], 1))
    assert_close(seen.past.critic, cell(X, memory))
    assert seen.past.actor == ()


def test_a_bare_memory_in_place_of_a_past_is_explained():
    with pytest.raises(FnrlError, match=r"past must be a Past\(actor, critic\); got a Tensor"):
        features(first_state(fnrl.PPO(memory="gru", memory_size=4)), X, torch.zeros(6, 4))
