"""Torch's random functions, drawing from a key in place of the global generator."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fnrl.core import random
from fnrl.core.checks import require
from fnrl.core.errors import FnrlError
from fnrl.core.ordinary.autograd import requiring_grad
from fnrl.core.ordinary.forms import Form, replaces
from fnrl.core.torch_private import transform_level, vmap_positions
from fnrl.core.user_code import user_line

NextKey = Callable[[], Tensor]
Sampler = Callable[[Tensor, Sequence[int]], Tensor]

_source: ContextVar[tuple[NextKey, int] | None] = ContextVar("source of keys", default=None)


@contextmanager
def drawing(keys: NextKey | None) -> Iterator[None]:
    """Meanwhile each draw takes the next key. With None it is left to torch, and `vmap` refuses."""
    token = _source.set(keys and (keys, transform_level() or 0))
    try:
        yield
    finally:
        _source.reset(token)


def drawing_from(key: Tensor | None, label: str) -> AbstractContextManager[None]:
    """From a stream of `key`, if there is one. It computes nothing until something is drawn."""
    if key is None:
        return nullcontext()
    counts = itertools.count()
    return drawing(lambda: random.fold_in(random.fold_in(key, label), next(counts)))


def next_key() -> Tensor:
    """It differs along each `vmap` that has begun since `drawing` did."""
    source = _source.get()
    assert source
    key = source[0]()
    for position in vmap_positions(key.device, above=source[1], only_random=True):
        key = random.fold_in(key, position)
    return key


def draws(*functions: Any) -> Callable[[Form], Form]:
    def register(form: Form) -> Form:
        @replaces(*functions, always=True)
        def keyed(*args: Any, generator: Any = None, **kwargs: Any) -> Any:
            is_torchs = _source.get() is None or generator is not None
            return NotImplemented if is_torchs else form(*args, **kwargs)

        return form

    return register


def _shaped_as(like: Tensor, sample: Sampler) -> Tensor:
    drawn = sample(next_key(), like.shape)
    if drawn.is_floating_point() and not like.is_floating_point():
        raise FnrlError(f"{user_line()}this draw needs a floating-point tensor; got {like.dtype}")
    return drawn.to(like.dtype)


def _made(
    make: Form, sample: Sampler, *args: Any, requires_grad: bool = False, **kwargs: Any
) -> Tensor:
    """`make` is `empty` or `empty_like`, which take the arguments of `rand` or `rand_like`."""
    like = make(*args, **kwargs)
    drawn = _shaped_as(like, sample)
    if not requires_grad:
        return drawn
    return requiring_grad(drawn) if transform_level() else drawn.requires_grad_()


draws(torch.rand)(partial(_made, torch.empty, random.uniform))
draws(torch.randn)(partial(_made, torch.empty, random.normal))
draws(torch.rand_like)(partial(_made, torch.empty_like, random.uniform))
draws(torch.randn_like)(partial(_made, torch.empty_like, random.normal))


def _integers(bounds: Sequence[int], options: dict[str, Any]) -> Sampler:
    """`bounds` are `high` or `low, high`. Any that were given by name are taken from `options`."""
    low, high = [0, *bounds, *(options.pop(n) for n in ("low", "high") if n in options)][-2:]
    if low >= high:
        raise RuntimeError(f"random integers need low < high; got {low} and {high}")
    return lambda key, shape: low + random.bits(key, shape) % (high - low)


@draws(torch.randint)
def _randint(*args: Any, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    *bounds, size = (*args, options.pop("size")) if "size" in options else args
    sample = _integers(bounds, options)
    return _made(torch.empty, sample, size, dtype=dtype or torch.int64, **options)


@draws(torch.randint_like)
def _randint_like(input: Tensor, *bounds: int, **options: Any) -> Tensor:
    sample = _integers(bounds, options)
    return _made(torch.empty_like, sample, input, **options)


@draws(torch.randperm)
def _randperm(n: int, *, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return random.permutations(next_key(), 1, n)[0].to(dtype or torch.int64)


@draws(torch.normal)
def _normal(mean: Any = 0.0, std: Any = 1.0, size: Any = None, **options: Any) -> Tensor:
    """As in torch, it has no gradient."""
    like = mean + std if size is None else torch.empty(size, **options)
    std = torch.zeros_like(like) + std
    require(std >= 0, "torch.normal needs a std that is not negative", std)
    return (mean + std * _shaped_as(like, random.normal)).detach()


@draws(torch.bernoulli, Tensor.bernoulli)
def _bernoulli(input: Tensor, p: Any = None) -> Tensor:
    p = input if p is None else p
    p = p if isinstance(p, Tensor) else input.new_full((), p, dtype=torch.get_default_dtype())
    require((p >= 0) & (p <= 1), "bernoulli needs chances from 0 to 1", p)
    return _shaped_as(input, lambda key, shape: random.uniform(key, shape) < p)


@draws(torch.multinomial, Tensor.multinomial)
def _multinomial(input: Tensor, num_samples: int, replacement: bool = False) -> Tensor:
    """By the largest of `log weight + gumbel` (Kool et al. 2019)."""
    holds = (input >= 0).all() & (input.sum(-1) > 0).all()
    require(holds, "multinomial needs weights that are not negative, and not all zero", input)
    logits, key = input.detach().log(), next_key()
    if not replacement:
        return (logits + random.gumbel(key, logits.shape)).topk(num_samples).indices
    *batch, choices = logits.shape
    return (logits[..., None, :] + random.gumbel(key, (*batch, num_samples, choices))).argmax(-1)


@draws(Tensor.normal_)
def _fill_normal(x: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    return x.copy_(mean + std * _shaped_as(x, random.normal))


@draws(Tensor.uniform_)
def _fill_uniform(x: Tensor, low: float = 0.0, to: float = 1.0, **named: float) -> Tensor:
    return x.copy_(_shaped_as(x, partial(random.uniform, low=named.get("from", low), high=to)))


draws(nn.init.normal_)(torch.no_grad()(lambda tensor, mean, std: _fill_normal(tensor, mean, std)))
draws(nn.init.uniform_)(torch.no_grad()(lambda tensor, a, b: _fill_uniform(tensor, a, b)))


@draws(Tensor.bernoulli_)
def _fill_bernoulli(x: Tensor, p: Any = 0.5) -> Tensor:
    return x.copy_(_bernoulli(x, p))


@draws(Tensor.exponential_)
def _fill_exponential(x: Tensor, lambd: float = 1.0) -> Tensor:
    return x.copy_(_shaped_as(x, random.uniform).log() / -lambd)


@draws(Tensor.cauchy_)
def _fill_cauchy(x: Tensor, median: float = 0.0, sigma: float = 1.0) -> Tensor:
    return x.copy_(median + sigma * (math.pi * (_shaped_as(x, random.uniform) - 0.5)).tan())


@draws(torch.poisson, torch.binomial)
def _counts(*_: Any, **__: Any) -> Tensor:
    raise FnrlError(
        f"{user_line()}Poisson and binomial counts cannot be drawn for an ensemble; "
        "sum draws of torch.bernoulli, or compare torch.rand with the cumulative chances"
    )


def _dropout(
    own_axes: Callable[[int], int],
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
) -> Tensor:
    """`x keep / (1 - p)`, with a draw for each position along the first `own_axes(x.ndim)`."""
    axes = own_axes(input.ndim)
    if not (0 <= p <= 1 and 0 <= axes <= input.ndim):
        return NotImplemented
    if not training or p == 0:
        return input
    keep = random.uniform(next_key(), (*input.shape[:axes], *[1] * (input.ndim - axes))) >= p
    dropped = torch.where(keep, input * (1 / (1 - p) if p < 1 else 0.0), 0.0)
    return input.copy_(dropped) if inplace else dropped


draws(functional.dropout)(partial(_dropout, lambda ndim: ndim))
draws(functional.dropout1d)(partial(_dropout, lambda ndim: {2: 1, 3: 2}.get(ndim, -1)))
draws(functional.dropout2d)(partial(_dropout, lambda _: 2))
draws(functional.dropout3d)(partial(_dropout, lambda ndim: 2 if ndim == 5 else 1))
