import pytest
import torch
from gymnasium.spaces import Discrete
from torch import optim

import fnrl
from fnrl import FnrlError
from fnrl.core.tree import tree_map
from fnrl.parts import gradient
from tests.algorithms.off_policy_support import first_state, normal
from tests.algorithms.plain import assert_same_weights, descend, module_of

ADAM = {"adam_eps": 1e-3, "adam_beta1": 0.5, "adam_beta2": 0.9}


def sign_descent():
    def update(params, grads, state, lr, *, boost=2.0):
        return tree_map(lambda p, g: p - boost * lr * g.sign(), params, grads), state

    return lambda params: (), update


def stepped(learner, x):
    grads, _, _ = gradient(lambda net: (net(x).square().mean(), ()), learner.params)
    return learner.step(grads, 0.01)[0]


@pytest.mark.parametrize(
    ("ours", "kind", "theirs"),
    [
        ({"optimizer": "adam"}, optim.Adam, {}),
        (ADAM, optim.Adam, {"eps": 1e-3, "betas": (0.5, 0.9)}),
        ({"adam_beta1": 0, "adam_beta2": 0}, optim.Adam, {"betas": (0.0, 0.0)}),
        ({"weight_decay": 0.5}, optim.AdamW, {"weight_decay": 0.5}),
        ({"optimizer": "AdamW"}, optim.AdamW, {}),
        ({"optimizer": "adamw", "weight_decay": 0}, optim.Adam, {}),
        ({"optimizer": "rmsprop"}, optim.RMSprop, {}),
        (
            {"optimizer": "rmsprop", "rmsprop_alpha": 0.9, "rmsprop_eps": 1e-2},
            optim.RMSprop,
            {"alpha": 0.9, "eps": 1e-2},
        ),
        ({"optimizer": "sgd", "weight_decay": 0.5}, optim.SGD, {"weight_decay": 0.5}),
        ({"optimizer": "sgd", "momentum": 0.9}, optim.SGD, {"momentum": 0.9}),
    ],
)
def test_an_optimizer_equals_torchs(ours, kind, theirs, float64):
    learner = first_state(fnrl.DQN(hidden=(8,)).replace(**ours), Discrete(2)).critic
    optimizer = kind((module := module_of(learner)).parameters(), 0.01, **theirs)
    for x in normal("x", 5, 4, 3):
        learner = stepped(learner, x)
        descend(optimizer, module(x).square().mean())
    assert_same_weights(learner, module)
    assert learner.adam.steps == 5


def test_a_users_optimizer_declares_swept_settings():
    algo = fnrl.DQN(optimizer=sign_descent(), activation="tanh").replace(boost=3)
    assert algo.swept_settings()["boost"] == 3
    before = first_state(algo, Discrete(2)).critic
    change = (
        stepped(before, normal("x", 4, 3)).params.weights["0.bias"]
        - before.params.weights["0.bias"]
    )
    torch.testing.assert_close(change.abs(), torch.full_like(change, 0.03))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": "lion"}, "one of adam, adamw, rmsprop, sgd, or a pair of pure functions"),
        ({"optimizer": optim.AdamW}, r"a pair of pure functions \(init, update\)"),
        ({"optimizer": (dict, lambda grads, state, params, lr: 0)}, "its 'grads' would get params"),
        ({"optimizer": (dict, lambda params, grads: 0)}, "4 arguments"),
        ({"adam_beta2": 1}, "adam_beta2 must be a number from 0 to below 1"),
        ({"adam_eps": 0}, "adam_eps must be a number above 0"),
    ],
)
def test_a_bad_optimizer_is_refused(settings, message):
    with pytest.raises(FnrlError, match=message):
        fnrl.PPO(**settings)


def test_an_update_that_gives_no_parameters_is_refused():
    algo = fnrl.DQN(optimizer=(lambda params: (), lambda params, grads, state, lr: params))
    with pytest.raises(FnrlError, match=r"must return \(params, state\)"):
        stepped(first_state(algo, Discrete(2)).critic, normal("x", 4, 3))
