"""Layers with randomness or state, against torch's own."""

from functools import cache

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, spectral_norm
from torch.testing import assert_close

import fnrl
from fnrl import FnrlError, random
from fnrl.core.tree import take
from fnrl.nets.module import FromModule
from fnrl.parts import Learner, Net, gradient
from tests.algorithms.plain import assert_same_weights, descend, module_of

KEY = random.key(0)


class Centred(nn.Module):
    """A user's own layer with state, which it assigns anew."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(8))

    def forward(self, x):
        if self.training:
            self.mean = 0.9 * self.mean + 0.1 * x.mean(0).detach()
        return x - self.mean


class Jitter(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x) if self.training else x


def on_images(layer):
    return nn.Sequential(nn.Unflatten(1, (2, 2, 2)), layer, nn.Flatten())


STATEFUL = {
    "batch norm": lambda: nn.BatchNorm1d(8),
    "lazy, not affine": lambda: nn.LazyBatchNorm1d(affine=False, momentum=0.3),
    "batch norm 2d": lambda: on_images(nn.BatchNorm2d(2)),
    "frozen batch norm": lambda: nn.BatchNorm1d(8).eval(),
    "spectral norm": lambda: spectral_norm(nn.Linear(8, 8)),
    "parametrized": lambda: parametrizations.spectral_norm(nn.Linear(8, 8)),
    "own": Centred,
}


@cache
def network(layer):
    return lambda i, o: nn.Sequential(nn.Linear(i, 8), nn.Tanh(), layer(), nn.Linear(8, o))


def learner_of(layer, seed=0, optimizer=None):
    return Learner.of(Net.init(FromModule(network(layer), 3, 2), random.key(seed)), optimizer)


def step(learner, x, key=None):
    """The network is called twice, so its buffers move twice."""
    grads, _, _ = gradient(lambda net: ((net(x) * net(x + 1)).mean(), ()), learner.params, key)
    return learner.step(grads, 0.01)[0]


@pytest.mark.parametrize("name", STATEFUL)
def test_a_layer_with_state_learns_and_evaluates_as_in_torch(name, float64):
    learner = learner_of(STATEFUL[name], optimizer="adamw")
    module, x = module_of(learner), random.normal(KEY, (3, 5, 3))
    adamw = torch.optim.AdamW(module.parameters(), 0.01)
    for rows in x:
        learner = step(learner, rows)
        descend(adamw, (module(rows) * module(rows + 1)).mean())
    assert_close(learner(x[0]), module.eval()(x[0]).detach(), atol=1e-8, rtol=0)
    assert_same_weights(learner, module)


@pytest.mark.parametrize(
    "compile",
    [
        False,
        pytest.param(True, marks=pytest.mark.compiled),
        pytest.param("inductor", marks=[pytest.mark.compiled, pytest.mark.inductor]),
    ],
)
@pytest.mark.filterwarnings("error", "ignore:`torch.jit.script:DeprecationWarning")
def test_each_member_has_its_own_statistics_and_draws(compile, float64):
    def every_layer():
        random_ones = nn.Dropout(0.3), on_images(nn.Dropout2d(0.3)), Jitter()
        return nn.Sequential(*(make() for make in STATEFUL.values()), *random_ones)

    def learn_and_act(learner, x, key):
        learner = step(learner, x, key)
        return learner.params.weights, learner(x)

    members = [
        (learner_of(every_layer, seed, "sgd"), random.normal(key, (5, 3)), key)
        for seed, key in enumerate(map(random.key, range(2)))
    ]
    together = fnrl.ensemble(learn_and_act, compile=compile)(*fnrl.stack(members))
    for place, own in enumerate(members):
        assert_close(take(together, place), learn_and_act(*own), atol=1e-9, rtol=0)


def outputs_in_training(layer, x, key):
    def alone(inputs, outputs):
        module = nn.Sequential(layer)
        module.register_parameter("unused", nn.Parameter(torch.zeros(1)))
        return module

    net = Net.init(FromModule(alone, 8, 8), KEY)
    assert torch.equal(net(x), x)
    return gradient(lambda own: (own.weights["module.unused"].sum(), (own(x), own(x))), net, key)[2]


def test_dropout_keeps_its_share_and_the_mean_and_draws_anew():
    first, second = outputs_in_training(nn.Dropout(0.25), torch.ones(2000, 8), KEY)
    assert first.unique().tolist() == pytest.approx([0, 1 / 0.75])
    assert (first == 0).double().mean() == pytest.approx(0.25, abs=0.015)
    assert ((first == 0) & (second == 0)).double().mean() == pytest.approx(0.0625, abs=0.01)


def test_dropout2d_drops_whole_channels():
    out = outputs_in_training(on_images(nn.Dropout2d()), torch.ones(200, 8), KEY)[0].view(200, 2, 4)
    assert (out == out[..., :1]).all()
    assert 0.4 < (out[:, 0, 0] != out[:, 1, 0]).double().mean() < 0.6


def test_dropout_says_that_it_needs_a_key():
    with pytest.raises(FnrlError, match=r"call gradient\(loss, params, key\)"):
        step(learner_of(nn.Dropout), torch.ones(2, 3))


def test_only_the_networks_being_differentiated_are_in_training_mode():
    learning, other = learner_of(nn.Dropout), learner_of(nn.Dropout, seed=1)
    x = random.normal(KEY, (4, 3))
    _, _, seen = gradient(lambda net: (net(x).sum(), (net(x), other(x))), learning.params, KEY)
    assert torch.equal(seen[1], other(x))
    assert not torch.equal(seen[0], learning(x))


def test_building_a_module_in_a_phase_points_to_interventions():
    """Fault 33."""
    learners = fnrl.stack([learner_of(nn.Tanh)] * 2)
    with pytest.raises(FnrlError, match="inside a phase; build it in an `intervention`"):
        fnrl.ensemble(Learner.reset, compile=False)(learners, torch.arange(2))
