from functools import partial

import pytest
import torch
from gymnasium.spaces import Box
from torch import nn
from torch.testing import assert_close

from fnrl import SAC, FnrlError, random, stack
from fnrl.nets.mlp import MLP
from fnrl.nets.module import FromModule
from fnrl.nets.net import Net, named_weights

KEY = random.key(0)


def layer_norm(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 5), nn.LayerNorm(5), nn.ReLU(), nn.Linear(5, outputs))


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


class Holding(nn.Module):
    """A linear layer, a buffer, and any function of the two."""

    def __init__(self, inputs, outputs, forward=lambda self, x: self.layer(x), buffer=None):
        super().__init__()
        self.layer, self.function = nn.Linear(inputs, outputs), forward
        self.register_buffer("held", buffer and buffer())

    def forward(self, x):
        return self.function(self, x)


def test_the_mlp_equals_torch_layers():
    net = Net.init(MLP((3, 5, 2), "elu"), KEY)
    layers = nn.ModuleList([nn.Linear(3, 5), nn.Linear(5, 2)])
    layers.load_state_dict(net.weights)
    x = random.normal(KEY, (7, 3))
    assert_close(net(x[:, :1], x[:, 1:]), layers[1](nn.functional.elu(layers[0](x))))


def test_orthogonal_weights_have_their_gains():
    weights = MLP((3, 8, 2), output_gain=0.1).init(KEY)
    assert_close(weights["0.weight"].T @ weights["0.weight"], 2 * torch.eye(3))
    assert_close(weights["1.weight"] @ weights["1.weight"].T, 0.01 * torch.eye(2))


def test_a_module_starts_from_its_members_key_alone():
    architecture, before = FromModule(layer_norm, 3, 2), torch.get_rng_state()
    first, again, other = (architecture.init(random.key(seed)) for seed in (1, 1, 2))
    assert torch.equal(torch.get_rng_state(), before)
    assert_close(first, again, atol=0, rtol=0)
    assert not torch.equal(first["module.0.weight"], other["module.0.weight"])

    module, x = layer_norm(3, 2), random.normal(KEY, (2, 4, 3))
    module.load_state_dict({name.removeprefix("module."): w for name, w in other.items()})
    assert_close(architecture.apply(other, x), module(x))


def test_frozen_parameters_get_no_gradient():
    def factory(inputs, outputs):
        module = layer_norm(inputs, outputs)
        module[0].requires_grad_(False)
        return module

    net = Net.init(FromModule(factory, 3, 2), KEY)
    grads = torch.func.grad(lambda net: net(torch.ones(1, 3)).sum())(net).weights
    assert not grads["module.0.weight"].any()
    assert grads["module.3.bias"].all()


@pytest.mark.parametrize(
    ("layer", "name"),
    [
        (lambda: nn.BatchNorm1d(3, momentum=None), "BatchNorm1d"),
        (lambda: nn.InstanceNorm1d(3, track_running_stats=True), "InstanceNorm1d"),
        (lambda: nn.Sequential(nn.Dropout(), nn.AlphaDropout(0.5)), "AlphaDropout"),
        (lambda: nn.AlphaDropout(0.5), "AlphaDropout"),
        (lambda: nn.RReLU(), "RReLU"),
        (lambda: nn.LSTM(3, 3), "LSTM"),
        (lambda: torch.jit.script(nn.Tanh()), "RecursiveScriptModule"),
        (lambda: Branching(3, 3), "Branching"),
        (lambda: Holding(3, 3, lambda self, x: nn.functional.dropout(self.layer(x))), "Holding"),
    ],
)
def test_a_module_that_cannot_be_vmapped_is_refused_by_name(layer, name):
    with pytest.raises(FnrlError, match=f"^{name} cannot run for an ensemble"):
        FromModule(lambda i, o: nn.Sequential(layer(), nn.Linear(i, o)), 3, 2).init(KEY)


def test_a_module_with_the_wrong_output_is_refused():
    with pytest.raises(FnrlError, match=r"must map \[3, 4\] to \[3, 2\]; it gave \[3, 7\]"):
        FromModule(lambda inputs, _: nn.Linear(inputs, 7), 4, 2).init(KEY)


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (nn.Linear(3, 2), r"function of \(inputs, outputs\) .* got a Linear that is built"),
        (lambda: nn.Linear(3, 2), r"function of \(inputs, outputs\) .* too many"),
        (lambda i, o: nn.Linear(5, o), r"Linear fails on an input of \[3, 3\]"),
        (partial(Holding, forward=lambda self, x: (x, x)), "it gave a tuple"),
        (partial(Holding, buffer=lambda: torch.tensor(-torch.inf)), "'held' is not finite"),
    ],
)
def test_an_ordinary_mistake_in_a_network_is_named(factory, message):
    with pytest.raises(FnrlError, match=message):
        FromModule(factory, 3, 2).init(KEY)


def test_a_lazy_layer_starts_as_its_plain_form():
    lazy = FromModule(lambda _, outputs: nn.LazyLinear(outputs), 3, 2)
    assert_close(lazy.init(KEY), FromModule(nn.Linear, 3, 2).init(KEY), atol=0, rtol=0)


def test_a_module_may_overwrite_its_input():
    factory = partial(Holding, forward=lambda self, x: self.layer(x.div_(255)))
    net, x = Net.init(FromModule(factory, 3, 2), KEY), torch.ones(4, 3)
    assert_close(net(x), net(x))
    assert torch.equal(x, torch.ones(4, 3))


def test_states_pass_through_torchs_own_vmap():
    algo, space = SAC(hidden=(4,)), Box(-1, 1, (2,))
    states = [algo.init(random.key(seed), space, space) for seed in range(2)]
    obs = random.normal(KEY, (2, 5, 2))
    assert_close(torch.vmap(algo.greedy)(stack(states), obs)[1], algo.greedy(states[1], obs[1]))
    assert {"actor.0.weight", "critics.1.1.bias", "targets.0.0.bias"} < {*named_weights(states[0])}
