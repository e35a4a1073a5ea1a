"""The steps of which random programs are made. Each adds a tensor to a `Pool`.

Choices depend only on a seed and on shapes, so every run of a program makes the same ones. Values
stay near 1, so that rounding does not grow.
"""

import math
import random

import torch
from torch import distributions as D
from torch.func import grad, jvp, vjp, vmap
from torch.nn import functional as F

MOST_ELEMENTS = 60_000


class Pool:
    """A program's tensors so far. Later ones are chosen more often, which makes long chains.

    Attributes:
        luck: None, or integers and a real zero of the member's. Then some arguments are spoiled.
        differentiable: the moves of a program within this one.
    """

    def __init__(self, seed, tensors, log, luck=None, differentiable=None):
        self.random, self.tensors, self.log = random.Random(seed), list(tensors), log
        self.luck, self.differentiable = luck, differentiable
        self.is_inner = differentiable is None

    def grow(self, moves, count):
        for move in self.random.choices(list(moves), list(moves.values()), k=count):
            result = move(self)
            self.log.append(f"{move.__name__} -> {result.dtype} {list(result.shape)}")
            if 0 < result.numel() <= MOST_ELEMENTS:
                self.tensors.append(result)
        return self

    def one_of(self, *options):
        index = self.random.randrange(len(options))
        self.log.append(f"  option {index}")
        return options[index]

    def pick(self, suits=lambda x: True):
        found = [x for x in self.tensors if suits(x)]
        return self.random.choices(found, [1.5**i for i in range(len(found))])[0] if found else None

    def real(self, axes=0):
        x = self.pick(torch.is_floating_point)
        return x[(None,) * (axes - x.ndim)] if x.ndim < axes else x

    def dim(self, x):
        return self.random.randrange(-x.ndim, x.ndim)

    def shaped(self, shape, dtype):
        """A tensor of exactly this form: one that has it, or any other cut to it."""
        x = self.pick(lambda x: x.shape == shape and x.dtype == dtype)
        if x is not None and self.random.random() < 0.8:
            return x
        x, size = self.pick(lambda x: _kind(x.dtype) == _kind(dtype)), math.prod(shape)
        return x.flatten().repeat(-(-size // x.numel()))[:size].reshape(shape).to(dtype)

    def beside(self, x, dtype=None):
        """A tensor that broadcasts to `x`."""
        shape = [1 if self.random.random() < 0.2 else size for size in x.shape]
        return self.shaped(tuple(shape[self.random.choice([0, 0, 0, 1]) :]), dtype or x.dtype)

    def indices(self, shape, size):
        edges = size, size, -1, -1, -size, -size - 1, -100, 2**40
        return self.spoiled(self.shaped(shape, torch.int64) % size, *edges)

    def spoiled(self, x, *values):
        """`x`, in which some members may get one of `values` in one place, at some steps."""
        if self.luck is None or self.random.random() < 0.3:
            return x
        (numbers, zero), value = self.luck, self.random.choice(values)
        self.log.append(f"  spoiled by {value}")
        is_unlucky = numbers[self.random.randrange(len(numbers))] % 3 == 1
        place = torch.arange(x.numel()).reshape(x.shape) == self.random.randrange(x.numel())
        x = x.masked_fill(place & is_unlucky, value)
        return x + zero if x.is_floating_point() else x  # so a diverged member's is NaN

    def distinct(self, size):
        """Up to `size` indices with no repeats, so that the order of writes does not matter."""
        order = self.shaped((size,), torch.int64).argsort(stable=True)
        return order[: self.random.randint(1, size)]


def _kind(dtype):
    return dtype.is_floating_point, dtype == torch.bool


def _is_whole(x):
    return _kind(x.dtype) == (False, False)


def unary(pool):
    return pool.one_of(
        *(torch.tanh, torch.sigmoid, torch.sin, torch.cos, torch.relu, torch.abs, torch.neg),
        *(F.softplus, F.silu, F.elu, F.gelu, F.leaky_relu, torch.erf, torch.atan),
        lambda x: x.tanh().exp(),
        lambda x: x.square().log1p(),
        lambda x: (x.square() + 1).rsqrt(),
        lambda x: x.sin() ** 3,
        lambda x: x.clamp(-0.7, 0.9),
        lambda x: 1 - x / 2,
        lambda x: (x.sigmoid() + 1).lgamma(),
        lambda x: (x.sigmoid() + 1).digamma(),
        lambda x: (0.8 * x.tanh()).erfinv(),
        lambda x: x * 1,
        torch.clone,
    )(pool.real())


def binary(pool):
    x = pool.real()
    return pool.one_of(
        *(torch.add, torch.sub, torch.maximum, torch.minimum, torch.logaddexp),
        lambda x, y: x * y.tanh(),
        lambda x, y: x / (1 + y.square()),
        lambda x, y: torch.add(x, y, alpha=0.5),
        lambda x, y: torch.addcmul(x, y.tanh(), y.cos(), value=0.5),
        lambda x, y: torch.lerp(x, y, 0.3),
        lambda x, y: F.smooth_l1_loss(x, y.expand_as(x), reduction="none"),
    )(x, pool.beside(x))


def mixed_types(pool):
    x = pool.real()
    other = torch.float32 if x.dtype == torch.float64 else torch.float64
    return pool.one_of(
        lambda: x + pool.beside(x, torch.int32) / 50,
        lambda: x * pool.beside(x, torch.bool),
        lambda: torch.where(pool.beside(x, torch.bool), x, pool.beside(x)),
        lambda: x.masked_fill(pool.beside(x, torch.bool), 0.5),
        lambda: x.masked_fill(pool.beside(x, torch.bool), -math.inf).exp().tanh(),
        lambda: (x.double() + pool.beside(x, torch.float64)).to(x.dtype),
        lambda: x + torch.arange(x.numel(), dtype=other).reshape(x.shape).remainder(3).to(x.dtype),
    )()


def whole_numbers(pool):
    x = pool.pick(_is_whole)
    y, dim = pool.beside(x), pool.dim(torch.atleast_1d(x))
    return pool.one_of(
        lambda: (x + y) % 23,
        lambda: (x * y) % 17,
        lambda: x // (y.abs() % 5 + 1),
        lambda: (x ^ y) >> 1,
        lambda: torch.maximum(x, y).clamp(1, 9),
        lambda: x.cumsum(dim) % 11,
        lambda: x.sum(dim) % 13,
        lambda: x.argmax(dim),
        lambda: x.cummax(dim).indices,
        lambda: x.median(dim).indices,
        lambda: x.argsort(dim=dim, descending=True, stable=True),
        lambda: x.abs().to(pool.one_of(torch.uint8, torch.int8, torch.int16, torch.int32)),
        lambda: pool.beside(x, torch.bool).long() + x,
        lambda: pool.real(1).argmax(-1),
        lambda: torch.searchsorted(x.flatten().sort().values, y.flatten(), right=dim < 0),
    )()


def masks(pool):
    mask, x, whole = pool.pick(lambda x: x.dtype == torch.bool), pool.real(), pool.pick(_is_whole)
    return pool.one_of(
        lambda: x > 0.3,
        lambda: whole <= pool.beside(whole),
        lambda: mask & ~pool.beside(mask),
        lambda: mask ^ pool.beside(mask),
        lambda: mask.any(-1),
        lambda: mask.all(0),
    )()


def _view_of(pool, x):
    """A view in which no two elements share memory, so that it can be written to."""
    x = torch.atleast_1d(x)
    dim = pool.dim(x)
    start, step = pool.random.randrange(x.shape[dim]), pool.random.choice([1, 1, 2, 3])
    return pool.one_of(
        lambda: x.permute(pool.random.sample(range(x.ndim), x.ndim)),
        lambda: x[(slice(None),) * (dim % x.ndim) + (slice(start, None, step),)],
        lambda: x.narrow(dim, 0, start + 1),
        lambda: x.select(dim, start),
        lambda: x.diagonal() if x.ndim > 1 else x,
        lambda: x.unflatten(dim, (math.gcd(x.shape[dim], 6), -1)),
    )()


def view(pool):
    return _view_of(pool, pool.pick())


def rearrange(pool):
    x = torch.atleast_1d(pool.pick())
    dim = pool.dim(x)
    return pool.one_of(
        lambda: x.flatten(),
        lambda: x.reshape(x.shape[::-1]),
        lambda: x.flip(dim),
        lambda: x.roll(pool.random.randint(-9, 9), dim),
        lambda: x.expand(3, *x.shape),
        lambda: x.repeat_interleave(2, dim),
        lambda: x.unfold(dim, min(2, x.shape[dim]), 2),
        lambda: F.pad(x, (1, 2)),
        lambda: x.tril() if x.ndim > 1 else x,
        lambda: torch.cat([x, pool.shaped(x.shape, x.dtype).narrow(dim, 0, 1)], dim),
        lambda: torch.stack([pool.shaped(x.shape, x.dtype), x], dim),
    )()


def write_through_a_view(pool):
    whole = pool.real(1).clone()
    earlier = _view_of(pool, whole)  # it must see the writes
    for _ in range(pool.random.randint(1, 3)):
        part = _view_of(pool, whole)
        pool.one_of(
            lambda part: part.copy_(pool.beside(part)),
            lambda part: part.add_(pool.beside(part), alpha=0.5),
            lambda part: part.mul_(-0.5),
            lambda part: part.fill_(0.25),
            lambda part: part.zero_(),
            lambda part: part.masked_fill_(pool.beside(part, torch.bool), 1.0),
        )(part)
    return pool.one_of(whole, earlier)


def reduce(pool):
    x = pool.real(1)
    dims, keep = pool.random.sample(range(x.ndim), pool.random.randint(1, x.ndim)), pool.dim(x) < 0
    count = math.prod(x.shape[dim] for dim in dims)
    return pool.one_of(
        lambda: x.sum(dims, keep) / math.sqrt(count),
        lambda: x.mean(dims, keep),
        lambda: x.amax(dims, keep),
        lambda: x.min(dims[0], keep).values,
        lambda: x.var(dims, correction=0, keepdim=keep),
        lambda: x.logsumexp(dims, keep),
        lambda: torch.linalg.vector_norm(x.sigmoid(), 2, dims, keep) / math.sqrt(count),
        lambda: x.median(dims[0], keep).values,
    )()


def along_an_axis(pool):
    x = pool.real(1)
    dim = pool.dim(x)
    return pool.one_of(
        lambda: x.softmax(dim),
        lambda: x.log_softmax(dim),
        lambda: x.cumsum(dim) / math.sqrt(x.shape[dim]),
        lambda: x.logcumsumexp(dim),
        lambda: x.cummax(dim).values,
        lambda: x.cummin(dim).values,
        lambda: x.sort(dim=dim, stable=True).values,
        lambda: F.layer_norm(x, x.shape[-1:], eps=0.1),
        lambda: F.cosine_similarity(x.sigmoid(), pool.shaped(x.shape, x.dtype).sigmoid(), dim),
    )()


def product(pool):
    x = pool.real(2)
    depth, width = x.shape[-1], pool.random.choice(pool.pick(lambda x: x.ndim).shape) % 301 + 1
    if max(depth, x.numel() // depth) * width > MOST_ELEMENTS:
        width = 1
    weight = pool.shaped((width, depth), x.dtype).tanh() / math.sqrt(depth)
    return pool.one_of(
        lambda: F.linear(x, weight, pool.shaped((width,), x.dtype)).tanh(),
        lambda: F.linear(x, weight).relu(),
        lambda: x @ weight[0],
        lambda: x @ pool.shaped((depth, width), x.dtype) / depth,
        lambda: (x.mT @ x if depth < x.shape[-2] else x @ x.mT).tanh(),
        lambda: torch.einsum("...ik,jk->j...i", x, weight),
        lambda: torch.addmm(weight[0, 0], x.flatten(0, -2), weight.T, beta=2, alpha=0.5),
    )()


def convolve_or_pool(pool):
    x = pool.real(2)[..., :20, :20]
    x, draw = x.reshape(-1, *x.shape[-2:])[:24], pool.random.randint
    groups = pool.random.choice([n for n in (1, 1, 2, 3) if len(x) % n == 0])
    size, step, gap = draw(1, 3), draw(1, 3), draw(1, 2)
    weight = pool.shaped((groups * draw(1, 20), len(x) // groups, size, size), x.dtype).tanh()
    small = min(size, *x.shape[1:])
    return pool.one_of(
        lambda: F.conv2d(x, weight / weight[0].numel(), None, step, size, gap, groups).tanh(),
        lambda: F.conv_transpose2d(x[: len(weight), :6, :6], weight[: len(x), :4], None, step) / 9,
        lambda: F.avg_pool2d(x, small, step, small // 2, ceil_mode=gap == 1),
        lambda: F.adaptive_avg_pool2d(x, (size, step)),
    )()


def distances_and_solves(pool):
    x = pool.real(2)[..., :40, :24]
    size, upper, left = x.shape[-1], pool.dim(x) < 0, pool.dim(x) < 0
    square = pool.shaped((size, size), x.dtype).tanh() / size
    matrix = square + 2 * torch.eye(size, dtype=x.dtype)
    return pool.one_of(
        lambda: torch.cdist(x.sigmoid(), square[:7] - 2, pool.one_of(1, 2, 3)) / size,
        lambda: torch.linalg.solve_triangular(matrix, x.mT if left else x, upper=upper, left=left),
    )()


def gather(pool):
    x = torch.atleast_1d(pool.pick())
    dim, count = pool.dim(x), pool.random.choice([1, 3, 8, 33])
    size = x.shape[dim]
    return pool.one_of(
        lambda: x.gather(dim, pool.indices(x.shape, size)),
        lambda: x.index_select(dim, pool.indices((count,), size)),
        lambda: x[pool.indices((count, 2), len(x)) - len(x)],
        lambda: x[..., pool.indices((), x.shape[-1])[None]],
        lambda: x[tuple(pool.indices((count,), n) for n in x.shape[:2])],
    )()


def scatter(pool):
    x = pool.real(1)
    dim, rows = pool.dim(x), pool.distinct(len(x))
    index, values = pool.indices(x.shape, x.shape[dim]), pool.shaped(x.shape, x.dtype).tanh()
    how, own = pool.one_of("sum", "mean", "amax", "amin"), pool.dim(x) < 0
    return pool.one_of(
        lambda: x.scatter_add(dim, index, values).tanh(),
        lambda: x.scatter(dim, index.narrow(dim, 0, 1), values.narrow(dim, 0, 1)),
        lambda: x.scatter_reduce(dim, index, values, how, include_self=own).tanh(),
        lambda: x.index_put((rows,), values[: len(rows)]),
        lambda: x.index_put((rows // 2,), values[: len(rows)], accumulate=True),
        lambda: x.index_add(0, rows // 2, values[: len(rows)], alpha=0.5),
    )()


def look_up(pool):
    x = pool.real(2)
    table, count = x.flatten(0, -2), pool.random.choice([1, 3, 8, 33])
    rows, classes = table.shape

    def unless_inner(shape, size):
        """Under a program's own `vmap`, plain torch lets a bad index of these pass."""
        if pool.is_inner:
            return pool.shaped(shape, torch.int64) % size
        return pool.indices(shape, size)

    return pool.one_of(
        lambda: F.embedding(unless_inner((count, 2), rows), table),
        lambda: F.embedding(unless_inner((count,), rows), table, padding_idx=0),
        lambda: table * F.one_hot(unless_inner((rows,), classes), classes),
        lambda: table.take_along_dim(pool.indices((rows, 2), classes), 1),
        lambda: table.index_fill(0, pool.indices((count,), rows), 0.5),
        lambda: F.cross_entropy(table, pool.indices((rows,), classes), reduction="none"),
        lambda: F.nll_loss(table, pool.indices((rows,), classes), reduction="sum") / rows,
        lambda: F.cross_entropy(
            table, pool.indices((rows,), classes), reduction="none", label_smoothing=0.1
        ),
    )()


def divide(pool):
    x = pool.pick(_is_whole)
    divisor = pool.spoiled(pool.beside(x) % 5 + 1, 0)
    return pool.one_of(
        lambda: x // divisor,
        lambda: x % divisor,
        lambda: 17 // divisor,
        lambda: torch.fmod(x, divisor),
        lambda: torch.div(x, divisor, rounding_mode="trunc"),
    )()


def distribution(pool):
    x = pool.real(2)[..., :24]
    y, z = pool.shaped(x.shape, x.dtype), pool.shaped(x.shape, x.dtype)
    *batch, size = x.shape

    def positive(x):
        return pool.spoiled(x.sigmoid() + 0.5, -0.5, 0.0)

    def share(x):
        return pool.spoiled(0.1 + 0.8 * x.sigmoid(), 1.5, -0.5)

    def squashed(x, y):
        return D.TransformedDistribution(D.Normal(x.tanh(), positive(y)), D.TanhTransform())

    def mixture(x, y):
        return D.MixtureSameFamily(D.Categorical(logits=x), D.Normal(y.tanh(), positive(x)))

    # How to make one, and a value for it.
    make, value = pool.one_of(
        (lambda x, y: D.Normal(x.tanh(), positive(y)), z.tanh),
        (lambda x, y: D.Independent(D.Normal(x.tanh(), positive(y)), 1), z.tanh),
        (lambda x, y: D.Laplace(x.tanh(), positive(y)), lambda: z.sigmoid() + 1.5),
        (lambda x, y: D.Beta(positive(x), positive(y)), lambda: share(z)),
        (lambda x, y: D.Gamma(positive(x), positive(y)), lambda: share(z)),
        (lambda x, y: D.Dirichlet(positive(x)), lambda: z.tanh().softmax(-1)),
        (lambda x, y: D.Categorical(logits=x), lambda: pool.indices((*batch,), size)),
        (lambda x, y: D.Bernoulli(share(x)), lambda: pool.beside(x, torch.bool).to(x.dtype)),
        (squashed, lambda: 0.8 * z.tanh()),
        (mixture, lambda: z[..., 0].tanh()),
    )
    first = make(x, y)
    uses = [lambda: first.log_prob(value())]
    if make not in (squashed, mixture):
        uses += [first.entropy, lambda: D.kl_divergence(first, make(y, z))]
    return pool.one_of(*uses)().tanh()


def attend(pool):
    query = pool.real(3)[..., :12, :16]
    query = query.reshape(-1, *query.shape[-2:])[:4]
    heads, length, width = query.shape
    count = pool.random.choice([1, 3, 8, length])
    key, value = (pool.shaped((heads, count, width), query.dtype).tanh() for _ in range(2))
    # Where a query sees no key, some of torch's own derivatives are NaN.
    always = (torch.arange(count) == 0) & pool.is_inner
    options = pool.one_of(
        dict,
        lambda: {"is_causal": True},
        lambda: {"scale": 0.3},
        lambda: {"attn_mask": pool.shaped((length, count), torch.bool) | always},
        lambda: {"attn_mask": pool.shaped((length, count), query.dtype)},
    )()
    return F.scaled_dot_product_attention(query, key, value, **options)


def loss_or_norm(pool):
    x = pool.real(2)
    y, width = pool.shaped(x.shape, x.dtype), x.shape[-1]
    rows, each = x.flatten(0, -2), {"reduction": pool.one_of("none", "mean")}
    return pool.one_of(
        lambda: F.mse_loss(x.tanh(), y.tanh(), **each),
        lambda: F.huber_loss(x, y, delta=0.7, **each),
        lambda: F.binary_cross_entropy_with_logits(x, y.sigmoid(), **each),
        lambda: F.kl_div(x.log_softmax(-1), y.tanh().softmax(-1), reduction="none"),
        lambda: F.cross_entropy(rows, y.flatten(0, -2).softmax(-1), **each),
        lambda: F.normalize(x.sigmoid(), dim=pool.dim(x)),
        lambda: F.rms_norm(x, (width,), pool.shaped((width,), x.dtype).tanh(), 0.1),
        lambda: F.group_norm(torch.stack([x, y], 1).flatten(2).repeat(1, 2, 1), 2, eps=0.1),
        lambda: torch.einsum("...i,...i->...", x.tanh(), y.tanh()) / math.sqrt(width),
    )()


def rank(pool):
    """Torch promises no order for ties, so indices are taken only of distinct numbers."""
    x = pool.real(1)
    dim = pool.dim(x)
    count = pool.random.randint(1, x.shape[dim])
    distinct = pool.shaped(x.shape, torch.int64).argsort(dim=dim, stable=True)
    edges = pool.shaped((7,), torch.int64).sort().values
    return pool.one_of(
        lambda: x.topk(count, dim, largest=dim < 0).values,
        lambda: x.gather(dim, distinct.topk(count, dim).indices),
        lambda: x.gather(dim, distinct.sort(dim, descending=True).indices),
        lambda: x.kthvalue(count, dim).values,
        lambda: torch.searchsorted(edges, distinct.contiguous(), right=dim < 0),
        lambda: torch.bucketize(distinct.contiguous(), edges),
    )()


def derivative(pool):
    """A transform of a smaller program, to first or second order."""
    x, seed, count = pool.real(), pool.random.random(), pool.random.randint(1, 4)
    others = sorted(pool.tensors, key=torch.is_floating_point)
    tangent = pool.shaped(x.shape, x.dtype).tanh()

    def function(x):
        inner = Pool(seed, [*others, x], pool.log, pool.luck).grow(pool.differentiable, count)
        return inner.tensors[-1].to(x.dtype) + x.mean()

    def backward(f):
        return grad(lambda x: (y := f(x)).sin().sum() / math.sqrt(y.numel()))

    def forward(f):
        return lambda x: jvp(f, (x.clone(memory_format=torch.contiguous_format),), (tangent,))[1]

    def gauss_newton(f):
        return lambda x: vjp(f, x)[1](forward(f)(x).tanh())[0]

    def batched(f):
        return lambda x: vmap(f)(torch.stack([x, x / 2]))

    for _ in range(pool.random.randint(1, 2)):
        function = pool.one_of(backward, backward, forward, forward, gauss_newton, batched)(
            function
        )
    return function(x).tanh()


# How often each is chosen.
DIFFERENTIABLE = {
    **{unary: 4, binary: 4, product: 4, reduce: 3, view: 2, rearrange: 2, mixed_types: 2},
    **{along_an_axis: 2, write_through_a_view: 2, gather: 2, scatter: 2, distances_and_solves: 0.5},
    convolve_or_pool: 2,
}
BASIC_MOVES = DIFFERENTIABLE | {whole_numbers: 3, masks: 2, derivative: 5}
ORDINARY = {look_up: 5, distribution: 5, attend: 2, loss_or_norm: 3}
ONLY_FORWARDS = {divide: 2, rank: 2}
