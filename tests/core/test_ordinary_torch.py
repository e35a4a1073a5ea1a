"""Torch as people write it, for an ensemble, against plain torch for each member alone."""

import math
from functools import partial

import pytest
import torch
from torch import distributions as D
from torch import linalg, nn
from torch.autograd import Function
from torch.nn import functional as F
from torch.testing import assert_close

from fnrl import FnrlError, random
from fnrl.core.tree import stack, tree_map
from fnrl.engine.calls import make_call
from fnrl.engine.inductor import fake_trace
from fnrl.nets.module import AnyModule
from fnrl.nets.module_calls import PREFIX
from fnrl.parts import Net, gradient, scan
from tests.engine.rehearsal import ELSEWHERE
from tests.engine.support import normal

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error:.*performance drop")
INDUCTOR = [pytest.mark.compiled, pytest.mark.inductor]
on_every_backend = pytest.mark.parametrize(
    ("compile", "device"),
    [
        pytest.param(False, "cpu", id="eager"),
        pytest.param(True, "cpu", id="kernel", marks=pytest.mark.compiled),
        pytest.param("inductor", "cpu", id="inductor", marks=INDUCTOR),
        pytest.param(True, "cuda", id="cuda", marks=[pytest.mark.compiled, pytest.mark.gpu]),
    ],
)


def run(compile, device, phase, *args):
    call = make_call(compile, device)
    return tree_map(torch.Tensor.cpu, call(phase, *tree_map(lambda x: x.to(device), args)))


def square(x):
    return x[:, :4] @ x[:, :4].T + torch.eye(4, device=x.device)


def squashed(x):
    moves = [D.TanhTransform(), D.AffineTransform(1.0, 2.0)]
    return D.TransformedDistribution(D.Independent(D.Normal(x, 1.0), 1), moves)


DISTRIBUTIONS = {
    "normal": lambda x: D.Normal(x[0], 1.0).log_prob(x[1]),
    "beta": lambda x: D.kl_divergence(D.Beta(*x[:2].exp()), D.Beta(*x[2:].exp())),
    "categorical": lambda x: D.Categorical(logits=x).log_prob(x.argmin(1)),
    "an impossible class": lambda x: D.kl_divergence(
        D.Categorical(logits=x[0].masked_fill(x[0] == x[0].min(), -1e9)), D.Categorical(x[1].exp())
    ),
    "transforms": lambda x: squashed(x[0]).log_prob(x[1].sin()),
    "mixture": lambda x: D.MixtureSameFamily(
        D.Categorical(logits=x[0]), D.Normal(x[1], x[2].exp())
    ).log_prob(x[3]),
    "covariance": lambda x: D.MultivariateNormal(x[:, 4], square(x)).log_prob(x[:, 5]),
    "uniform": lambda x: D.Uniform(x[0] - 9, x[1] + 9).log_prob(x[2]),
    "one_hot": lambda x: F.one_hot(x.argmax(1), 6) * x,
    "binary_cross_entropy": lambda x: F.binary_cross_entropy(*x[:2].sigmoid(), reduction="none"),
    "gaussian_nll": lambda x: F.gaussian_nll_loss(x[0], x[1], x[2].exp()),
}


def attention(x, heads=2, **options):
    query, key = x.view(2, 4, 3), x.flip(0).view(2, 4, 3)[:heads]
    return F.scaled_dot_product_attention(query, key, key.cos(), **options)


ATTENTION = {
    "causal": partial(attention, is_causal=True, scale=0.3),
    "grouped": partial(attention, heads=1, enable_gqa=True),
    "a query that sees nothing": lambda x: attention(x, attn_mask=square(x).triu(1) != 0),
    "added mask": lambda x: attention(x, attn_mask=x[:, :4].where(x[:, 2:] > 0, -math.inf)),
}


def filled(x):
    out, total = torch.zeros(4, 6, device=x.device), torch.tensor(0.0, device=x.device)
    for row in range(1, 3):
        out[row] = x[row] + out[row - 1]
        total += x[row].sum()
    out.view(-1).index_add_(0, x.argmax(0), x[0])
    out[x > 1] = 2
    out[x[:, 0] > 0] = total
    return out.scatter_(1, x.argmin(1, keepdim=True), x[:, :1]).clamp_(-1, 3).fill_diagonal_(5)


class Cube(Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor, ctx.sign, out = factor, x.sign(), x.abs() ** 3
        ctx.save_for_backward(x, out)
        ctx.mark_non_differentiable(rounded := x.round())
        return out, rounded

    @staticmethod
    def backward(ctx, grad, _):
        x, out = ctx.saved_tensors
        return ctx.factor * grad * ctx.sign * (out + x**2), None


class Rounded(Function):
    @staticmethod
    def forward(x, step=0.5):
        return (x / step).round() * step

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.step = inputs[1]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        return grad * ctx.step, None


def penalty(x):
    point = x[0].detach()
    point.requires_grad = True
    cubed = Cube.apply((point * x[1]).tanh(), 0.5)[0]
    return torch.autograd.grad(cubed.sum(), point, create_graph=True)[0]


def inverted(matrix, row):
    return matrix.inverse() + row.exp().diag_embed(), ()


OTHERS = {
    "writes": filled,
    "function": lambda x: torch.mul(*Cube.apply(x, -2.0)),
    "function with setup_context": lambda x: Rounded.apply(x),
    "gradient penalty": penalty,
    "quantile": lambda x: x.quantile(0.3, -2, keepdim=True),
    "quantiles": lambda x: torch.quantile(x, x[0].detach().sigmoid()),
    "covariance": lambda x: x.cov(correction=0) + torch.corrcoef(x) + torch.cov(x[0]),
    "bincount": lambda x: x * torch.bincount(x.argmax(1), minlength=6),
    "bilinear": lambda x: F.bilinear(x[:, :2], x[:, 2:], x.view(3, 2, 4), x[0, :3]),
    "fill by a tensor": lambda x: x.masked_fill(x > 0, x[0, 0]).take(x.argmax(0) - 3),
    "nearest": lambda x: F.interpolate(x[None, None], scale_factor=(1.5, 2.2)),
    "bilinear resize": lambda x: F.interpolate(x[None, None], (3, 7), mode="bilinear"),
}
LINEAR_ALGEBRA = {
    "inverse": lambda x: square(x).inverse(),
    "in a scan": lambda x: scan(inverted, square(x), x[:2, :4])[0],
    "solve": lambda x: linalg.solve(square(x), x[:, 4]),
    "solve for as many rows as members": lambda x: linalg.solve(
        torch.eye(2, device=x.device).flip(0), x[:2, :2]
    ),
    "logdet": lambda x: square(x).logdet() + linalg.det(x[:, 2:]),
    "singular values": linalg.svdvals,
    "eigenvectors": lambda x: linalg.eigh(square(x)).eigenvectors ** 2,
}
GROUPS = {
    "distributions": DISTRIBUTIONS,
    "attention": ATTENTION,
    "others": OTHERS,
    "linear algebra": LINEAR_ALGEBRA,
}


@on_every_backend
@pytest.mark.parametrize("group", GROUPS)
def test_values_and_gradients_are_plain_torchs(group, compile, device, float64):
    def ours(case, x):
        grad, _, value = gradient(lambda x: ((y := case(x)).sin().sum(), y), x)
        return value, grad

    def plain(case, x):
        value = case(x := x.clone().requires_grad_())
        return value.detach(), *torch.autograd.grad(value.sin().sum(), x)

    def every(how, x):
        return {name: how(case, x) for name, case in GROUPS[group].items()}

    x, apply = normal(4, 6, dtype=torch.float64), vars(Function)["apply"]

    actual = run(compile, device, partial(every, ours), x)

    assert vars(Function)["apply"] is apply
    assert_close(actual, stack([every(plain, member) for member in x]))


class Encoder(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        layer = nn.TransformerEncoderLayer(4, 2, 6, dropout, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 1)
        self.pool = nn.MultiheadAttention(4, 2, dropout, batch_first=True)

    def forward(self, x):
        padding = torch.arange(3, device=x.device) > x[..., 0].argmax(1, keepdim=True)
        future = torch.ones(3, 3, dtype=torch.bool, device=x.device).triu(1)
        x = self.layers(x, future, padding) + self.layers(x, src_key_padding_mask=padding)
        return self.pool(x, x, x, padding, attn_mask=future)[0].where(~padding[..., None], 0.0)


@on_every_backend
def test_a_transformer_with_masks_learns_and_acts(compile, device, float64):
    def learn_and_act(weights, x, key):
        net, dropping = (Net(weights, each) for each in architectures)
        grads = gradient(lambda net: (net(x).sin().sum(), ()), net, key)[0]
        with torch.no_grad():
            return grads.weights, dropping(x)

    def plain(module, x):
        module(x).sin().sum().backward()
        grads = {PREFIX + name: p.grad for name, p in module.named_parameters()}
        return grads, module.eval()(x).detach()

    architectures = [AnyModule(lambda *_, p=p: Encoder(p), 0, 0) for p in (0.0, 0.5)]
    assert all(each.template for each in architectures)
    modules, x = [Encoder(0.0), Encoder(0.0)], normal(2, 3, 4, dtype=torch.float64)
    weights, keys = (
        stack([*map(architectures[0].template.weights, modules)]),
        random.bits(random.key(0), (2,)),
    )

    actual = run(compile, device, learn_and_act, weights, x, keys)

    assert_close(actual, stack([*map(plain, modules, x)]))


@pytest.mark.parametrize("need_weights", [False, True])
def test_attention_drops_weights_by_the_members_key(need_weights):
    """Equal scores and values of 1 make each output a count of the weights that were kept."""
    attend = nn.MultiheadAttention(1, 1, dropout=0.25, bias=False).requires_grad_(False)
    attend.in_proj_weight.fill_(1), attend.out_proj.weight.fill_(1)

    def kept(x, key):
        with random.seeded(key):
            return attend(x, x, x, need_weights=need_weights)[0] * 40 * 0.75

    counts = run(False, "cpu", kept, torch.ones(2, 40, 1), random.bits(random.key(0), (2,)))

    assert_close(counts, counts.round())
    assert abs(counts.mean() - 30) < 1 and 2 < counts.std() < 3.5
    assert not counts[0].equal(counts[1])


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.compiled)])
def test_a_diverged_member_fails_no_factorisation(compile):
    def norms(x):
        found = linalg.svdvals(x)[0], linalg.eigvalsh(x @ x.T)[-1].sqrt()
        nuclear = x.norm("nuc") - linalg.svdvals(x)[1:].sum()
        return *found, linalg.matrix_norm(x, 2), linalg.norm(x, ord=2), nuclear

    x = normal(3, 3)
    x[0, 0, 0] = math.nan

    for found in run(compile, "cpu", norms, x):
        assert found[0].isnan()
        assert_close(found[1], linalg.matrix_norm(x[1], 2))


@pytest.mark.compiled
def test_a_mask_that_never_changes_may_select():
    def off_diagonal(x):
        return x[~torch.eye(3, dtype=torch.bool)].view(3, 2)

    x = normal(3, 3)

    actual = run(True, "cpu", torch.func.grad_and_value(lambda x: off_diagonal(x).prod()), x)

    assert_close(actual[1], torch.stack([off_diagonal(member).prod() for member in x]))
    assert_close(actual[0], actual[1][:, None, None] / x * (1 - torch.eye(3)))


def test_a_tensor_made_on_the_host_is_made_on_the_device_instead():
    """A CUDA graph could not copy it there."""

    def step(x):
        return [x + torch.arange(3).to(x.device) + torch.zeros(3).to(x.device)]

    graph = fake_trace(step, [normal(3)], ELSEWHERE).graph

    assert [node.kwargs["device"] for node in graph.nodes if node.kwargs] == [ELSEWHERE] * 4


# Each takes a number that is fine at 0.5, and that torch refuses at -0.5.
CHECKED = {
    "Normal needs its scale to satisfy GreaterThan": lambda x: D.Normal(x, x).entropy(),
    "Beta is given a value outside its support": lambda x: D.Beta(x**2, 1.0).log_prob(x),
    "Uniform is given a value outside": lambda x: D.Uniform(0.0, x.abs() + 1).log_prob(x),
    "Categorical needs its probs": lambda x: D.Categorical(torch.stack([x, x + 2])).entropy(),
    "var that is not negative": lambda x: F.gaussian_nll_loss(x, x, x),
    "its input to be from 0 to 1": lambda x: F.binary_cross_entropy(x, x.detach() ** 2),
    "not positive definite": lambda x: linalg.cholesky(x.view(1, 1)).sum(),
    "singular matrix": lambda x: (x + 0.5).view(1, 1).inverse().sum(),
}


@on_every_backend
def test_torchs_checks_of_arguments_still_raise_unless_a_member_has_diverged(compile, device):
    def every(numbers):
        return gradient(
            lambda x: (sum(f(x[i]) for i, f in enumerate(CHECKED.values())), ()), numbers
        )[1]

    def given(place, number):
        numbers = torch.full((2, len(CHECKED)), 0.5, device=device)
        numbers[1, place] = number
        return numbers

    call = make_call(compile, device)
    expected = sum(case(torch.tensor(0.5)) for case in CHECKED.values())
    for place, (problem, case) in enumerate(CHECKED.items()):
        with pytest.raises((ValueError, RuntimeError)):
            case(torch.tensor(-0.5))
        line = case.__code__.co_firstlineno
        with pytest.raises(FnrlError, match=f"torch.py:{line}: .*{problem}.* member 1$"):
            call(every, given(place, -0.5))
        totals = call(every, given(place, math.nan)).cpu()
        assert totals[1].isnan()
        assert_close(totals[0], expected)


@pytest.mark.parametrize(
    ("loss", "remedy"),
    [
        (lambda x, _: F.one_hot(x.long()), "give num_classes"),
        (lambda x, _: x.long().bincount(), "give minlength"),
        (lambda x, _: D.Poisson(x).sample(), "sum draws of torch.bernoulli"),
        (lambda x, _: x[x > 1], "weigh by the mask"),
        (lambda x, given: given.requires_grad_(), r"x.clone\(\).requires_grad_"),
    ],
)
def test_what_cannot_run_is_refused_with_the_line_and_a_remedy(loss, remedy):
    def update(x, key):
        return gradient(lambda y: (loss(y, x).sum(), ()), x, key)

    with pytest.raises(FnrlError, match=rf"test_ordinary_torch.py:\d+: .*{remedy}"):
        run(False, "cpu", update, normal(3).abs(), random.bits(random.key(0), (2,)))


@pytest.mark.filterwarnings("ignore:dropout")
@pytest.mark.parametrize("dropout", [F.dropout2d, F.dropout3d])
@pytest.mark.parametrize("axes", [2, 3, 4, 5])
def test_dropout_shares_its_draws_along_the_axes_that_torch_does(dropout, axes):
    def dropped(x, key):
        with random.seeded(key):
            return dropout(x)

    def shared(y):
        return [not y.diff(dim=axis).any() for axis in range(axes)]

    x = torch.ones(1, 32, *[6] * (axes - 1))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        expected = shared(dropout(x[0]))
    assert shared(run(False, "cpu", dropped, x, random.key(0)[None])[0]) == expected


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: torch.rand_like(x.long()),
        lambda x: x.long().normal_(),
        lambda x: F.dropout(x, 10.0),
        lambda x: x.long().pow_(0.5),
        lambda x: F.scaled_dot_product_attention(x, x, x, (x > 0).long()),
    ],
)
def test_a_form_takes_no_arguments_that_torch_rejects(mistake):
    def phase(x, key):
        with random.seeded(key):
            return mistake(x)

    x = normal(3, 3)
    with pytest.raises((RuntimeError, ValueError)):
        mistake(x[0])
    with pytest.raises((RuntimeError, ValueError, FnrlError)):
        run(False, "cpu", phase, x, random.bits(random.key(0), (2,)))


@on_every_backend
def test_masks_of_positions_are_compared(compile, device):
    def masked(x):
        late, early = (places := torch.arange(6, device=x.device)) > 2, places < 5
        masks = late.eq(True), late.ne(True), late == 0, late != 0, late == early, late != early
        return [x * mask for mask in masks]

    x = normal(6)

    assert_close(run(compile, device, masked, x), stack([*map(masked, x)]))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_the_logistic_loss_takes_two_forward_derivatives(reduction, weighted):
    def with_slopes(x, target, weights):
        options = {"weight": weights[0], "pos_weight": weights[1]} if weighted else {}

        def loss(x):
            return F.binary_cross_entropy_with_logits(x, target, reduction=reduction, **options)

        def slope(x):
            return torch.func.jvp(loss, (x,), (torch.ones_like(x),))[1]

        return loss(x), *torch.func.jvp(slope, (x,), (target,))

    x, target, weights = torch.rand(3, 4, 2, 3, generator=torch.Generator().manual_seed(0)).double()
    given = 60 * x - 30, target, weights
    together = run(False, "cpu", with_slopes, *given)
    assert_close(together, stack([*map(with_slopes, *given)]))
