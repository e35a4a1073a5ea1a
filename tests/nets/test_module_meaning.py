"""A user's module means what it does in plain torch: its modes, and the tensors that it holds."""

import random as python_random
from collections import namedtuple
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close

import fnrl
from fnrl import FnrlError, random
from fnrl.core.tree import take
from fnrl.experiment.plan.ignored_settings import refuse_ignored
from fnrl.experiment.plan.sweep import make_sweep
from fnrl.nets.module import AnyModule, FromModule, impure_layer, moded_layer
from fnrl.nets.module_modes import in_mode
from fnrl.parts import Learner, Net, gradient, polyak, scan
from tests.algorithms.plain import descend
from tests.experiment.runs import PPO, SAC, assert_same_run, train

KEY = random.key(0)
Pair = namedtuple("Pair", "shift scale")


class Layer(nn.Module):
    """`forward(self, x)` on 4 features, with the attributes that `draw()` gives."""

    def __init__(self, forward, draw=dict):
        super().__init__()
        self.function = forward
        for name, value in draw().items():
            setattr(self, name, value)

    def forward(self, x):
        return self.function(self, x)


def network(layer, inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 4), nn.Tanh(), layer(), nn.Linear(4, outputs))


def layer(forward, draw=dict):
    return partial(Layer, forward, draw)


class Switching(nn.Module):
    def train(self, mode=True):
        self.gain = 2.0 if mode else 0.5
        return super().train(mode)

    def forward(self, x):
        return x * self.gain


class FreezesItsNorm(nn.Sequential):
    def __init__(self):
        super().__init__(nn.BatchNorm1d(4))

    def train(self, mode=True):
        super().train(mode)
        self[0].eval()
        for parameter in self.parameters():
            parameter.requires_grad = False
        return self


class CachesInEvaluation(nn.Linear):
    def train(self, mode=True):
        self.cached = None if mode else self.weight.round(decimals=1)
        return super().train(mode)

    def forward(self, x):
        return F.linear(x, self.weight if self.cached is None else self.cached)


class Moments:
    """A helper that is no module."""

    def __init__(self):
        self.mean, self.count = torch.zeros(4), torch.tensor(0)

    def centred(self, x, is_training):
        if is_training:
            self.count += 1
            self.mean = self.mean + (x.detach().mean(0) - self.mean) / self.count
        return x - self.mean


class Buffered(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.randn(4), persistent=False)
        self.register_buffer("order", torch.randperm(4))
        self.register_buffer("sign", torch.tensor(True))

    def forward(self, x):
        if self.training:
            self.sign = ~self.sign
        return torch.where(self.sign, x, x / 2)[:, self.order] + self.shift


class Averaged(nn.Linear):
    """Moves a frozen parameter and a buffer through `.data`."""

    def __init__(self):
        super().__init__(4, 4)
        self.slow = nn.Parameter(torch.zeros(4), requires_grad=False)
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x):
        if self.training:
            self.slow.data.mul_(0.9).add_(0.1 * self.bias.data)
            self.mean.data = 0.9 * self.mean + 0.1 * x.mean(0)
        return super().forward(x - self.mean) + self.slow


def clipping_its_gradient():
    linear = nn.Linear(4, 4)
    linear.weight.register_hook(lambda grad: 2 * grad.clamp(-0.001, 0.001))
    return linear


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight.triu() + weight.triu(1).T


def tied():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight
    return nn.Sequential(first, second, first)


def hooked():
    linear, shift = nn.Linear(4, 4), Layer(None, lambda: {"by": torch.randn(4)})
    linear.register_forward_hook(lambda self, _, out: out + self.shifts[0].by)
    linear.shifts = [shift]
    return linear


def listed():
    linear = nn.Linear(4, 4)
    return {"linear": linear, "weights": [linear.weight]}


def rebound(self, x):
    if self.training:
        self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
    return x - self.mean


def written(self, x):
    if self.training:
        self.stats["mean"].lerp_(x.detach().mean(0), 0.1)
    return x - self.stats["mean"]


def cast(self, x):
    self.shift = self.shift.to(x)
    return x + self.shift


def made_late(self, x):
    if self.ramp is None:
        self.ramp = torch.arange(4)
    self.last = x
    return x + self.ramp


def doubled(self, x):
    return x * (1 + self.training)


MODED = {
    "flag": layer(doubled),
    "flag of a child": layer(lambda s, x: x + s.child.training, lambda: {"child": nn.Identity()}),
    "constant by mode": layer(lambda s, x: x * torch.tensor(1.0 + s.training)),
    "train": Switching,
    "train with tensors": partial(CachesInEvaluation, 4, 4),
}
UNMODED = {
    "frozen by train": FreezesItsNorm,
    "put in evaluation mode": lambda: Switching().eval(),
    "no dropout": layer(lambda s, x: F.dropout(x, 0.0, s.training)),
    "attention": lambda: nn.Sequential(
        nn.Unflatten(1, (2, 2)),
        nn.TransformerEncoderLayer(2, 2, 4, dropout=0.0, batch_first=True),
        nn.Flatten(),
    ),
    "constant mask": layer(
        lambda s, x: (x + s.mask).softmax(1) * s.gain.item(),
        lambda: {"mask": torch.tensor([0, 0, 0, -torch.inf]), "gain": torch.tensor(2)},
    ),
    "made late": layer(made_late, lambda: {"ramp": None}),
    "weight norm": lambda: nn.utils.weight_norm(nn.Linear(4, 4)),
    "parametrized weight norm": lambda: parametrizations.weight_norm(nn.Linear(4, 4)),
    "weight norm of all": lambda: parametrizations.weight_norm(nn.Linear(4, 4), dim=None),
    "weight norm of a bias": lambda: parametrizations.weight_norm(nn.Linear(4, 4), "bias"),
    "parametrized": lambda: parametrize.register_parametrization(
        nn.Linear(4, 4), "weight", Symmetric()
    ),
    "pruned": lambda: prune.random_unstructured(nn.Linear(4, 4), "weight", 0.5),
    "tied": tied,
    "gradient hook": clipping_its_gradient,
    "parameter in a list": layer(lambda s, x: s.linear(x) @ s.weights[0], listed),
}
DRAWN = {
    "scalar": layer(lambda s, x: x + s.b, lambda: {"b": torch.randn(())}),
    "nested": layer(
        lambda s, x: (x @ s.parts["waves"][0]).sin() * s.pair.scale + s.pair.shift + s.box.b[0],
        lambda: {
            "parts": {"waves": [torch.randn(4, 4)]},
            "pair": Pair(torch.randn(4), 2.0),
            "box": SimpleNamespace(b=(torch.rand(4),)),
        },
    ),
    "permutation": layer(lambda s, x: x[:, s.order], lambda: {"order": torch.randperm(4)}),
    "mask": layer(lambda s, x: x * s.keep, lambda: {"keep": torch.rand(4) < 0.5}),
    "numpy": layer(cast, lambda: {"shift": torch.from_numpy(np.random.randn(4)).float()}),
    "python": layer(lambda s, x: x + s.b, lambda: {"b": torch.tensor(python_random.random())}),
    "hook": hooked,
}
CHANGED = {
    "rebound": layer(rebound, lambda: {"mean": torch.zeros(4)}),
    "written": layer(written, lambda: {"stats": {"mean": torch.zeros(4)}}),
    "helper": layer(lambda s, x: s.moments.centred(x, s.training), lambda: {"moments": Moments()}),
    "buffers": Buffered,
    "data": Averaged,
}
EVERY = MODED | UNMODED | DRAWN | CHANGED
pytestmark = pytest.mark.filterwarnings("ignore:`torch.nn.utils.weight_norm")


def learner_of(make, seed=0, kind=FromModule):
    return Learner.of(Net.init(kind(partial(network, make), 3, 2), torch.tensor(seed)), "sgd")


def step(learner, x):
    grads, _, _ = gradient(lambda net: ((net(x) * net(x + 1)).mean(), ()), learner.params)
    return learner.step(grads, 0.1)[0]


@pytest.mark.parametrize("name", EVERY)
def test_a_module_learns_and_evaluates_as_in_torch(name, float64):
    """Fault 68."""
    learner, x = learner_of(EVERY[name], seed=7), random.normal(KEY, (3, 5, 3))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(7)
        module = network(EVERY[name], 3, 2)
    if name in ("numpy", "python"):
        [attribute] = vars(module[2]).keys() & {"shift", "b"}
        setattr(module[2], attribute, learner.params.weights[f"module.2.{attribute}"])
    if name != "put in evaluation mode":
        module.train()
    sgd = torch.optim.SGD(module.parameters(), 0.1)
    for rows in x:
        learner = step(learner, rows)
        descend(sgd, (module(rows) * module(rows + 1)).mean())

    assert_close(learner(x[0]), module.eval()(x[0]).detach(), atol=1e-9, rtol=0)
    assert bool(moded_layer(learner)) == (name in MODED | CHANGED)
    assert bool(impure_layer(learner)) == (name in CHANGED)


class NoDefault(Switching):
    def train(self, mode):
        return super().train(mode)


class NoArguments(Switching):
    def train(self):
        self.gain = 2.0

    def eval(self):
        self.gain = 0.5


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Switching()

    def train(self, batch=None):
        raise NotImplementedError

    def eval(self, obs):
        raise NotImplementedError

    def forward(self, x):
        return self.inner(x)


@pytest.mark.parametrize("make", [NoDefault, NoArguments, Agent, lambda: nn.Sequential(Agent())])
def test_train_and_eval_are_called_only_if_they_set_a_mode(make):
    module = make()
    for is_training, gain in ((True, 2.0), (False, 0.5)):
        with in_mode(module, is_training):
            assert module(1.0) == gain
    assert not any("train" in vars(part) for part in module.modules())


def generators():
    return np.random.get_state()[1:3], python_random.getstate(), torch.get_rng_state()


@pytest.mark.parametrize("name", DRAWN)
def test_what_a_module_draws_is_a_function_of_the_seed(name):
    def drawn(seed):
        np.random.rand(), python_random.random(), torch.rand(())
        before, net = generators(), learner_of(DRAWN[name], seed).params
        np.testing.assert_equal(generators()[:2], before[:2])
        return [net.weights[name].tolist() for name in sorted(net.architecture.fixed_names())]

    assert drawn(1) == drawn(1)
    assert all(a != b for a, b in zip(drawn(1), drawn(2), strict=True)) and drawn(1)


def test_a_draw_that_only_large_batches_use_is_a_members_own():
    class Shifted(nn.Linear):
        def __init__(self, inputs, outputs):
            super().__init__(inputs, outputs)
            self.shift = torch.randn(())

        def forward(self, x):
            return 0 * super().forward(x) + (self.shift if len(x) > 10 else 0)

    nets = [Net.init(FromModule(Shifted, 3, 2), random.key(seed)) for seed in range(3)]
    assert len({net(torch.ones(20, 3))[0, 0].item() for net in nets}) == 3


def several():
    names = (
        "flag",
        "train",
        "nested",
        "permutation",
        "mask",
        "numpy",
        "weight norm",
        "gradient hook",
        *CHANGED,
    )
    return nn.Sequential(*(EVERY[name]() for name in names))


def learn_and_act(learner, x):
    moved = step(learner, x)
    return polyak(learner.params, moved.params, x[0, 0].sigmoid()), moved(x)


@pytest.mark.parametrize(
    ("compile", "device"),
    [
        (False, "cpu"),
        pytest.param(True, "cpu", marks=pytest.mark.compiled),
        pytest.param("inductor", "cpu", marks=[pytest.mark.compiled, pytest.mark.inductor]),
        pytest.param(True, "cuda", marks=[pytest.mark.compiled, pytest.mark.gpu]),
    ],
)
@pytest.mark.filterwarnings("error", "ignore:`torch.jit.script:DeprecationWarning")
def test_each_member_has_its_own_tensors(compile, device, float64):
    factory = FromModule(partial(network, several), 3, 2)
    members = [
        (Learner.of(Net.init(factory, key), "sgd"), random.normal(key, (5, 3)))
        for key in map(random.key, range(2))
    ]
    given = fnrl.parts.tree_map(lambda x: x.to(device), fnrl.stack(members))

    together = fnrl.ensemble(learn_and_act, compile=compile)(*given)

    for place, own in enumerate(members):
        ours = fnrl.parts.leaves(take(together, place))
        assert_close(ours, fnrl.parts.leaves(learn_and_act(*own)), check_device=False)


def test_a_network_keeps_its_mode_within_a_scan():
    def through_a_scan(net):
        return scan(lambda total, row, net: (total + net(row).sum(), ()), x.sum() * 0, x, net)[
            0
        ], ()

    net, x = learner_of(MODED["flag"]).params, random.normal(KEY, (3, 2, 3))
    grads, value, _ = gradient(through_a_scan, net)
    expected, expected_value, _ = gradient(lambda net: (net(x).sum(), ()), net)

    assert_close((grads.weights, value), (expected.weights, expected_value))
    assert_close(through_a_scan(net)[0], net(x).sum())


def changing(inputs, outputs):
    return network(lambda: nn.Sequential(CHANGED["helper"](), Buffered()), inputs, outputs)


def steady(inputs, outputs):
    names = "flag", "permutation", "mask", "scalar"
    return network(lambda: nn.Sequential(*(EVERY[name]() for name in names)), inputs, outputs)


class Cell(nn.GRUCell):
    def __init__(self, inputs, size):
        super().__init__(inputs, size)
        self.a_order = torch.randperm(size)

    def forward(self, x, memory):
        return super().forward(x * (1 + self.training), memory)[:, self.a_order]


def distilled(nets, batch, key):
    return nets.extra(batch.obs).square().mean()


TRPO = fnrl.TRPO(num_envs=2, rollout_steps=4, critic_fit="lbfgs", critic_iters=1, cg_iters=2)
ALGORITHMS = {
    "sac": SAC.replace(critic_network=changing),
    "ppo": PPO.replace(memory=Cell, extra_network=steady, extra_loss=distilled),
    "trpo": TRPO.replace(actor_network=steady, critic_network=steady, schedule_steps=1e6),
}


@pytest.mark.parametrize("name", ["sac", "ppo"])
def test_a_run_with_such_modules_resumes_exactly(name):
    train(ALGORITHMS[name], dir="whole")
    train(ALGORITHMS[name], dir="halves", steps=8)
    train(ALGORITHMS[name], dir="halves")
    assert_same_run("halves", "whole")


def test_the_ratio_starts_at_1_though_the_modes_differ():
    def ratio_loss(ratio, advantage):
        return -(ratio * advantage).mean(), {"gap": (ratio - 1).abs().max()}

    run = train(PPO.replace(actor_network=steady, policy_loss=ratio_loss), steps=8)
    assert run.dataframe()["gap"].max() < 1e-6


def test_trpo_measures_its_step_within_one_mode():
    """Advantages are standardised, so the surrogate is 0 where every ratio is 1."""
    [row] = train(ALGORITHMS["trpo"], steps=8, seeds=1).dataframe().dropna(subset="kl").itertuples()
    assert row.surrogate_before == pytest.approx(0, abs=1e-6)
    assert 0 < row.kl <= TRPO.max_kl


@pytest.mark.filterwarnings("error:PPO fails on made-up steps")
def test_of_these_modules_only_one_that_draws_in_python_is_refused_for_a_compiled_run():
    def check(*layers):
        def whole(inputs, outputs):
            return network(lambda: nn.Sequential(*(make() for make in layers)), inputs, outputs)

        sweep = make_sweep(PPO.replace(actor_network=whole), "CartPole-v1", None, None, None)
        refuse_ignored(sweep, is_compiled=True)

    check(*map(EVERY.get, ("train", "train with tensors", "made late", "nested", "helper")))
    with pytest.raises(FnrlError, match=r"(?i)numpy"):
        check(layer(lambda s, x: x + np.random.rand()))


def shifted(inputs, outputs):
    def forward(self, x):
        return self.linear(x[:, self.a_order]) + self.b.to(x) + self.training

    def draw():
        drawn = {"a_order": torch.randperm(inputs), "b": torch.tensor(np.random.randn(outputs))}
        return drawn | {"linear": nn.Linear(inputs, outputs)}

    return Layer(forward, draw)


def test_a_saved_policy_has_its_members_draws_and_is_in_evaluation_mode():
    algo = fnrl.TD3(actor_network=shifted, batch_size=4, learning_starts=4, buffer_size=10)
    members, obs = train(algo, steps=8).members, torch.tensor([[0.1, -0.2], [0.3, 0.0]])
    for member in members:
        own = {name.removeprefix("actor.module."): x for name, x in member.params.items()}
        out = F.linear(obs[:, own["a_order"]], own["linear.weight"], own["linear.bias"]) + own["b"]
        expected = (torch.tensor([5, -2]) + torch.tensor([5, 1]) * out.tanh()).float()
        assert_close(member.policy()(obs), expected)
    member.policy().export("policy.pt2")
    assert_close(torch.export.load("policy.pt2").module()(obs), expected)
    assert not members[0].params["actor.module.b"].equal(own["b"])


def closing_over():
    shift = torch.randn(4)
    return Layer(lambda s, x: x + shift)


def viewing():
    linear = nn.Linear(4, 4)
    return {"linear": linear, "transposed": linear.weight.detach().T}


def drawn_late(self, x):
    if self.training and self.shift is None:
        self.shift = torch.randn(4)
    return x + self.shift if self.training else x


def centred_once(self, x):
    if self.mean is None:
        self.mean = x.detach().mean(0)
    return x - self.mean


def started_by_data(self, x):
    if self.training and not self.is_ready:
        self.mean.data.copy_(x.mean(0))
        self.is_ready = True
    return x - self.mean


def unready(mean):
    return {"mean": mean, "is_ready": False}


def counting(self, x):
    self.calls += 1
    return x / self.calls


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (layer(centred_once, lambda: {"mean": None}), "keeps something of its first input"),
        (layer(started_by_data, lambda: unready(nn.Parameter(torch.zeros(2)))), "its first input"),
        (layer(started_by_data, lambda: unready(torch.zeros(2))), "first call changes '0.mean'"),
        (layer(counting, lambda: {"calls": torch.zeros(())}), "'0.calls' changes in evaluation"),
    ],
)
def test_a_change_that_no_member_would_get_is_refused(make, message):
    with pytest.raises(FnrlError, match=message):
        train(PPO.replace(actor_network=lambda i, o: nn.Sequential(make(), nn.Linear(i, o))))


@pytest.mark.parametrize("name", ["made late", "weight norm", "pruned", "train", *CHANGED])
def test_other_changes_are_not_taken_for_lost_ones(name):
    assert FromModule(partial(network, EVERY[name]), 3, 2).shared_draw() is None


REFUSED = {
    "'2.b' differs by seed, but only tensors": layer(
        lambda s, x: x + s.b, lambda: {"b": np.random.rand()}
    ),
    "'2.a' differs by seed, but only tensors": layer(
        lambda s, x: x + torch.from_numpy(s.a).to(x), lambda: {"a": np.random.rand(4)}
    ),
    "something in Layer differs by seed": closing_over,
    "something in .* differs by seed": lambda: python_random.choice([nn.ReLU, nn.Tanh, nn.ELU])(),
    "keeps what its first call draws": layer(drawn_late, lambda: {"shift": None}),
    "'2.b' differs by seed, but only": layer(
        lambda s, x: x + s.b, lambda: {"b": torch.rand(()).item()}
    ),
    "'2.keep' differs by seed, but cannot be": layer(
        lambda s, x: x + x[:, s.keep].sum(), lambda: {"keep": torch.rand(4) < 0.5}
    ),
    "'2.b' differs between two modules of one seed": layer(
        lambda s, x: x + s.b, lambda: {"b": torch.tensor(np.random.default_rng().random())}
    ),
    "'2.transposed' is a view of a parameter": layer(lambda s, x: x @ s.transposed, viewing),
    "it changes '2.mean'.* first value in __init__": layer(rebound, lambda: {"mean": 0.0}),
    r"changes '2.mean' from .* \[\] to .* \[4\]": layer(rebound, lambda: {"mean": torch.zeros(())}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_a_members_own_is_refused(message):
    with pytest.raises(FnrlError, match=message):
        train(PPO.replace(actor_network=partial(network, REFUSED[message])))


def test_an_ensemble_refuses_a_shared_draw_too():
    learners = fnrl.stack([learner_of(closing_over)] * 2)
    with pytest.raises(FnrlError, match="differs by seed"):
        fnrl.ensemble(step, compile=False)(learners, torch.ones(2, 5, 3))


def test_a_draw_that_seldom_differs_is_refused_when_it_does():
    rare = layer(lambda s, x: x + s.b, lambda: {"b": torch.tensor(torch.initial_seed() == 99)})
    with pytest.raises(FnrlError, match=r"'2\.b' differs for so few seeds"):
        learner_of(rare, seed=99)


def test_a_module_with_unknown_inputs_owns_its_draws_and_cannot_change_a_plain_tensor():
    x = random.normal(KEY, (5, 3))
    for make in (DRAWN["nested"], DRAWN["numpy"], UNMODED["weight norm"], MODED["train"]):
        untried, tried = (step(learner_of(make, 3, kind), x) for kind in (AnyModule, FromModule))
        assert_close(untried.params.weights, tried.params.weights)
    with pytest.raises(FnrlError, match=r"it changes '2\.mean'.*register_buffer"):
        step(learner_of(CHANGED["rebound"], kind=AnyModule), x)
