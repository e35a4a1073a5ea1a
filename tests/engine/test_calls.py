"""The `Call` protocol on every backend, against the direct call for one member."""

from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from fnrl.core import random
from fnrl.core.call import direct
from fnrl.core.errors import FnrlError
from fnrl.core.tree import Static, stack, take, tree_map
from fnrl.engine.calls import make_call
from tests.engine.rehearsal import rehearsal
from tests.engine.support import MEMBERS, normal

COMPILED = [
    pytest.param(("cpu", True), id="kernel", marks=pytest.mark.compiled),
    pytest.param(("cpu", "inductor"), id="inductor", marks=pytest.mark.compiled),
    pytest.param(("cuda", True), id="cuda", marks=[pytest.mark.compiled, pytest.mark.gpu]),
    pytest.param(("cpu", "rehearsal"), id="rehearsal"),
]


class Backend(NamedTuple):
    call: object
    device: str

    def given(self, *trees):
        return tree_map(lambda x: x.to(self.device, copy=True), trees)


def start(device, compile):
    return Backend(rehearsal() if compile == "rehearsal" else make_call(compile, device), device)


@pytest.fixture(params=[pytest.param(("cpu", False), id="eager"), *COMPILED])
def backend(request):
    return start(*request.param)


@pytest.fixture(params=COMPILED)
def compiled(request):
    return start(*request.param)


def one_by_one(function, *trees):
    return stack([function(*take(trees, member)) for member in range(MEMBERS)])


def assert_close(actual, expected):
    torch.testing.assert_close(tree_map(torch.Tensor.cpu, actual), expected, equal_nan=True)


class Hazards(NamedTuple):
    """A carry whose leaves are each read after, or apart from, where they are written."""

    left: torch.Tensor
    right: torch.Tensor
    square: torch.Tensor
    shifted: torch.Tensor
    product: torch.Tensor
    twin: torch.Tensor
    flags: torch.Tensor
    ring: torch.Tensor
    count: torch.Tensor
    fixed: torch.Tensor


def hazards():
    square, count = normal(17, 17) / 4, torch.arange(MEMBERS)
    vectors = [normal(19, seed=seed) for seed in range(5)]
    left, right, shifted, twin, fixed = vectors
    return Hazards(
        left, right, square, shifted, -square, twin, left > 0, normal(5, 19), count, fixed
    )


def tangle(old, x, weight):
    shifted = torch.cat([old.shifted[1:], x[:1]])
    new = Hazards(
        left=old.right,
        right=old.left,
        square=old.square.T + (weight * 2).tanh(),
        shifted=shifted,
        product=old.product @ old.square.tanh() / 2,
        twin=shifted,
        flags=old.flags.flip(0) ^ (x > 0),
        ring=old.ring.index_put((old.count[None] % 5,), x * old.fixed),
        count=old.count + 1,
        fixed=old.fixed,
    )
    return new, {"old": old.twin, "count": old.count, "flags": old.flags, "sum": old.product.sum()}


def test_a_masked_scan_overwrites_its_carry_safely(backend):
    carry, xs, weight = hazards(), normal(7, 19), normal(17, 17, seed=1)
    where = torch.tensor([False, True])
    expected = one_by_one(
        lambda c, xs, w, m: direct.scan(tangle, c, xs, w, where=m), carry, xs, weight, where
    )

    given = backend.given(carry, xs, weight, where)
    actual = backend.call.scan(tangle, *given[:3], where=given[3])

    assert_close(actual, expected)
    assert_close(given[1:], (xs, weight, where))
    assert actual[1]["sum"][0].isnan().all()


def shift(carry):
    """Each leaf takes an old value of another, in a way that a compiler may see as no work."""
    a, b, c, d, e = carry
    return (a + 1, a, b * 1, c.clone()[None][0], d + 0), e.clone()


def test_an_unmasked_step_shifts_its_carry(backend):
    carry = tuple(normal(3, seed=seed) for seed in range(5))

    moved, out = backend.call.step(shift, *backend.given(carry))

    assert_close((moved, out), ((carry[0] + 1, *carry[:4]), carry[4]))


def test_equal_outputs_share_no_memory(backend):
    def thrice(x):
        return (y := 2 * x), y.clone(), y.flatten()

    x = normal(3, 4)
    first, *others = backend.call(thrice, *backend.given(x))

    backend.call.step(lambda carry: (carry + 1, ()), first)

    assert_close(others, [2 * x, 2 * x.flatten(1)])


def written_through_a_transpose(x):
    def flattened(write):
        y = x * 2
        write(y.T)
        flat = y.view(-1)
        y[0] += 1  # which the view must see
        return flat, (y[:, :2] > 0).view(-1)

    mask, index = x[0, :, None] > 0, x.argmax(1)[None]
    return [
        flattened(lambda t: t.masked_fill_(mask, 1.0)),
        flattened(lambda t: t.tril_()),
        flattened(lambda t: t.scatter_add_(0, index, x.T)),
        flattened(lambda t: t[1:].masked_fill_(mask[1:], 1.0).mul_(2)),
    ]


def test_a_write_through_a_view_leaves_the_layout_as_it_was(backend):
    x = normal(3, 4)

    found = backend.call(written_through_a_transpose, *backend.given(x))

    assert_close(found, stack([*map(written_through_a_transpose, x)]))


def scattered_before_a_softmax(x):
    order = x.argsort(1)
    return (x + torch.zeros_like(x).scatter(1, order, x)).softmax(1), ()


def test_a_scatter_may_come_before_a_softmax(backend):
    x = normal(8, 8)

    found = backend.call.step(scattered_before_a_softmax, *backend.given(x))

    assert_close(found, stack([*map(scattered_before_a_softmax, x)]))


def scattered_into_shared_rows(x):
    rows = torch.arange(4, device=x.device) // 2
    slopes = torch.func.grad(lambda x: x.index_select(0, rows).sin().sum())(x)
    return slopes, x[0].sin().expand(4, 6).index_put((rows[1:3],), x[:2]) + 1


def test_a_scatter_writes_to_no_other_member_or_row(backend):
    x = normal(4, 6)

    found = backend.call(scattered_into_shared_rows, *backend.given(x))

    assert_close(found, stack([*map(scattered_into_shared_rows, x)]))


def reporting_the_old_carry(x):
    return x + 1, [x + torch.zeros_like(x), x.T.clone().T]


def test_an_output_that_equals_the_old_carry_outlasts_it(backend):
    x = normal(2, 4)

    assert_close(backend.call.step(reporting_the_old_carry, *backend.given(x)), (x + 1, [x, x]))


def halved_in_part(x):
    x = x.clone()
    x[1::2].mul_(0.5)
    return x, x


def test_an_output_is_apart_from_a_carry_that_is_written_in_place(backend):
    x = normal(6, 4)

    found = backend.call.scan(halved_in_part, *backend.given(x), 3)

    assert_close(found, one_by_one(lambda x: direct.scan(halved_in_part, x, 3), x))


def overwritten_with_infinity(x, y):
    z = x * 2
    z[:, 0] = -torch.inf
    return z * y


WITH_A_CONSTANT = [
    lambda x, y: torch.add(x, y, alpha=2),
    lambda x, y: torch.addcmul(x, y, y, value=2),
    lambda x, y: torch.addmm(y, x, y, beta=2),
    lambda x, y: x.index_add(0, torch.arange(3, device=x.device), y, alpha=2),
    lambda x, y: F.linear(y, x).tanh(),
    F.cosine_similarity,
    overwritten_with_infinity,  # the zero tangent of y times -inf must be zero
]


def test_forward_mode_with_constant_operands(backend):
    def tangents(x, y):
        return [
            torch.func.jvp(partial(lambda f, x: f(x, y), f), (x,), (y,)) for f in WITH_A_CONSTANT
        ]

    inputs = normal(3, 3), normal(3, 3, seed=1)

    actual = backend.call(tangents, *backend.given(*inputs))

    assert_close(actual, one_by_one(tangents, *inputs))
    assert actual[-1][1].isfinite().all()


def blend(carry, other):
    first, second, kept = carry
    return (first + other.flip(0), second * 2 + kept, kept), first


def test_a_carry_may_share_memory_or_have_any_strides(backend):
    x = normal(12)
    layouts = {
        "one tensor": lambda x: ((x[:, :6].contiguous(),) * 3, x[:, 6:]),
        "also an argument": lambda x: ((y := x[:, :6].contiguous(), y + 1, y + 2), y),
        "overlapping": lambda x: (
            tuple(x.view(-1)[i : i + 12].view(2, 6) for i in (0, 1, 2)),
            x[:, ::2],
        ),
        "strided": lambda x: (
            (x[:, ::2], x[:1, :6].expand(2, 6), x.view(6, 4).T[:2]),
            x[:1, :6].expand(2, 6),
        ),
    }
    for layout in layouts.values():
        carry, other = layout(*backend.given(x))
        expected = one_by_one(lambda c, o: direct.scan(blend, c, 3, o), *layout(x))

        assert_close(backend.call.scan(blend, carry, 3, other), expected)
        assert_close(other, layout(x)[1])


def describe(x, unused, style):
    scaled = x * torch.tensor([style.value] * 3, device=x.device)
    return {"same": x, "again": x, "scaled": scaled, "nothing": None, "style": style}


def test_results_have_memory_of_their_own(backend):
    x, unused = backend.given(normal(3), normal(0))
    result = backend.call(describe, x, unused, Static(2))

    result["same"].zero_()

    assert_close((x, result["again"], result["scaled"]), (normal(3), normal(3), normal(3) * 2))
    assert (result["nothing"], result["style"]) == (None, Static(2))


def draw(counter, key):
    key = random.fold_in(key, counter)
    return counter + 1, (random.uniform(key, (3,)), random.randint(key, (256,), 1000))


def test_each_step_draws_fresh_noise_and_keeps_earlier_results(backend):
    keys, zero = torch.stack([random.key(0), random.key(1)]), torch.zeros(2, dtype=torch.int64)
    counter, given_keys = backend.given(zero, keys)
    draws = []
    for _ in range(6):
        counter, drawn = backend.call.step(draw, counter, given_keys)
        draws.append(drawn)

    assert_close(
        stack(draws, 1), one_by_one(lambda c, k: direct.scan(draw, c, 6, k)[1], zero, keys)
    )
    assert len({float(noise[0, 0]) for noise, _ in draws}) == 6
    assert len(backend.call.compilations) <= 1


def test_any_is_a_plain_bool(backend):
    assert backend.call.any(*backend.given(torch.tensor([False, True]))) is True
    assert backend.call.any(*backend.given(torch.tensor([False, False]))) is False


def reads_value(x):
    return x * x.sum().item()


def branches(x):
    return x if x.sum() > 0 else -x


def uses_numpy(x):
    return torch.from_numpy(np.sin(x.numpy()))


def masks(x):
    return x[x > 0]


def samples(x):
    return x + torch.randn(3, device=x.device)


def mutates(x):
    return x[1:].mul_(2)


def mutates_in_loss(x):
    return torch.func.grad(lambda y: (y * x.sub_(1)).sum())(x + 1)


@pytest.mark.parametrize(
    "phase", [reads_value, branches, uses_numpy, masks, samples, mutates, mutates_in_loss]
)
def test_an_impure_phase_is_refused_with_its_line(compiled, phase):
    [x] = compiled.given(normal(3))

    with pytest.raises(FnrlError) as refusal:
        compiled.call(phase, x)

    assert str(refusal.value).startswith(f"{__file__}:{phase.__code__.co_firstlineno + 1}: ")
    assert "\n" not in str(refusal.value)
    assert_close(x, normal(3))


def refuses(carry):
    raise FnrlError("as it was written")


@pytest.mark.parametrize(
    ("phase", "message"),
    [
        (
            lambda c: (c | {"b": c["b"][:2]}, None),
            r"'b' from torch.float32 \[3\] to torch.float32 \[2\]",
        ),
        (lambda c: (c | {"a": c["a"] > 0}, None), "'a' from torch.float32 .* to torch.bool"),
        (lambda c: (c | {"extra": c["a"]}, None), "structure of its carry at 'extra'"),
        (lambda c: (c, {"loss": 0.0}), "returns a float at 'loss'"),
        (lambda c: c, r"must return \(carry, output\)"),
        (refuses, "^as it was written$"),
    ],
)
def test_a_step_that_breaks_the_protocol_is_named(compiled, phase, message):
    with pytest.raises(FnrlError, match=message):
        compiled.call.step(phase, *compiled.given({"a": normal(3), "b": normal(3)}))


def test_arguments_are_checked_before_anything_compiles(compiled):
    call, (x, flags) = compiled.call, compiled.given(normal(3), torch.ones(3, dtype=torch.bool))
    refusals = {
        "given a float": lambda: call(torch.add, x, 1.0),
        r"needs leading axes \[2\]": lambda: call(torch.add, x, x[:1]),
        "on meta": lambda: call(torch.add, x, x.to("meta")),
        "at least one member": lambda: call(torch.neg, x[0, 0]),
        "at least one step": lambda: call.scan(blend, x, 0),
        r"needs leading axes \[2, 3\]": lambda: call.scan(blend, x, (x, x[:, :2])),
        "one boolean for each member": lambda: call.step(blend, x, where=flags),
    }
    for message, attempt in refusals.items():
        with pytest.raises(FnrlError, match=message):
            attempt()
    assert not call.compilations


@pytest.mark.parametrize("compile", ["yes", None, 1, "Inductor"])
def test_an_unknown_way_to_compile_is_refused(compile):
    with pytest.raises(FnrlError, match="True, False or 'inductor'"):
        make_call(compile)


@pytest.mark.parametrize("compile", [True, "inductor"])
def test_a_missing_compiler_is_named_with_the_remedy(compile, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "missing"))

    with pytest.raises(FnrlError, match=r"C\+\+ compiler.*missing.*compile=False"):
        make_call(compile)


@pytest.mark.compiled
@pytest.mark.parametrize("compile", [True, "inductor"])
def test_twelve_widths_all_compile(compile):
    def scaling(factor):
        return lambda x: x * factor

    call = make_call(compile)
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        for width in range(1, 13):
            assert_close(call(scaling(width), normal(width)), normal(width) * width)
    assert len(call.compilations) == 12


def stray(x):
    return x + torch.arange(3)


def moved(x):
    return x + torch.ones(3).to(x.device)


@pytest.mark.parametrize("phase", [stray, moved])
def test_a_rehearsal_finds_a_cpu_tensor(phase):
    line = f"{phase.__code__.co_firstlineno + 1}: {phase.__name__} uses a CPU tensor"
    with pytest.raises(FnrlError, match=line):
        rehearsal()(phase, normal(3))


def test_a_rehearsal_needs_no_data():
    def descend(weight, x):
        return weight - torch.func.grad(lambda w: (x @ w).square().mean())(weight), x.sum()

    weight, sums = rehearsal("meta").scan(descend, normal(3).to("meta"), normal(4, 5, 3).to("meta"))

    assert (weight.shape, sums.shape, sums.is_meta) == ((MEMBERS, 3), (MEMBERS, 4), True)
