"""A bad index or divisor raises on every backend just where plain torch raises for one member."""

import operator
from functools import cache

import pytest
import torch
from torch.func import grad, vmap
from torch.nn import functional as F

from fnrl.core.errors import FnrlError, slot_of
from fnrl.nets.scan import scan
from tests.engine.support import normal
from tests.engine.test_calls import assert_close, one_by_one, start

ROWS = 5
pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")


BACKENDS = [
    pytest.param(("cpu", False), id="eager"),
    pytest.param(("cpu", True), id="kernel", marks=pytest.mark.compiled),
    pytest.param(
        ("cpu", "inductor"), id="inductor", marks=[pytest.mark.compiled, pytest.mark.inductor]
    ),
    pytest.param(("cuda", True), id="cuda", marks=[pytest.mark.compiled, pytest.mark.gpu]),
]


@pytest.fixture(params=[*BACKENDS, pytest.param(("cpu", "rehearsal"), id="rehearsal")])
def backend(request):
    return start(*request.param)


def assigned(x, i):
    x = x.clone()
    x[i] = 1.0
    return x


def whole(x):
    return (x[:2, 0] * 0).long() + 6


# Each takes a table `[ROWS, 3]` and two integers.
CASES = {
    "embedding": lambda x, i: F.embedding(i, x),
    "torch_embedding": lambda x, i: torch.embedding(x, i),
    "gather": lambda x, i: x.gather(0, i[:, None]),
    "gather_by_keyword": lambda x, i: torch.gather(x.T, index=i[None], dim=-1),
    "scatter": lambda x, i: x.scatter(0, i[:, None], 1.0),
    "scatter_add": lambda x, i: x.clone().scatter_add_(0, i[:, None], x),
    "scatter_reduce": lambda x, i: x.scatter_reduce(0, i[:, None], x, "amax"),
    "index_select": lambda x, i: x.index_select(0, i.int()),
    "index_add": lambda x, i: x.index_add(0, i, x[:2]),
    "index_fill": lambda x, i: x.index_fill(0, i, 1.0),
    "index_put": lambda x, i: x.index_put((i,), x[0], accumulate=True),
    "subscript": lambda x, i: x[i],
    "scalar_subscript": lambda x, i: x[i[1]],
    "last_axis": lambda x, i: x.T[None, ..., i],
    "second_of_two": lambda x, i: x.T[torch.arange(2, device=i.device), i],
    "assignment": assigned,
    "take_along_dim": lambda x, i: x[:, 0].take_along_dim(i),
    "one_hot": lambda x, i: F.one_hot(i, ROWS),
    "cross_entropy": lambda x, i: F.cross_entropy(x.T[:2], i),
    "nll_loss": lambda x, i: F.nll_loss(x.T[:2], i, ignore_index=-1),
    "gradient": lambda x, i: grad(lambda x: F.embedding(i, x).square().sum())(x),
    "inner_vmap": lambda x, i: vmap(F.embedding)(i, torch.stack([x, -x])),
    "floordiv": lambda x, i: whole(x) // i,
    "rfloordiv": lambda x, i: 6 // i,
    "ifloordiv": lambda x, i: operator.ifloordiv(whole(x), i),
    "mod": lambda x, i: whole(x) % i,
    "rmod": lambda x, i: 7 % i,
    "imod": lambda x, i: operator.imod(whole(x), i),
    "fmod": lambda x, i: torch.fmod(whole(x), i),
    "div": lambda x, i: torch.div(whole(x), i, rounding_mode="trunc"),
    "true_div": lambda x, i: whole(x) / i,
}


def every_case(x, indices):
    return {name: case(x, indices[name]) for name, case in CASES.items()}


@cache
def torch_raises(name, number):
    case = CASES[name]
    if name == "inner_vmap":  # torch's own rule for it reads the next table
        case = CASES["embedding"]
    try:
        case(normal(ROWS, 3)[0], torch.tensor([1, number]))
    except (RuntimeError, IndexError):
        return True
    return False


def test_each_operator_keeps_torchs_own_rule(backend):
    x = normal(ROWS, 3)

    def given(numbers):
        """Member 0 has them, so that an offset would take it into its neighbour's rows."""
        return x, {name: torch.tensor([[1, numbers.get(name, 2)], [3, 4]]) for name in CASES}

    for number in (-100, -ROWS - 1, -ROWS, -1, 0, ROWS - 1, ROWS):
        fine = given({name: number for name in CASES if not torch_raises(name, number)})
        assert_close(backend.call(every_case, *backend.given(*fine)), one_by_one(every_case, *fine))
        for name in (name for name in CASES if torch_raises(name, number)):
            line = CASES[name].__code__.co_firstlineno + 2 * (name == "assignment")
            problem = "divided by zero" if number == 0 else "(out of range|outside)"
            with pytest.raises(FnrlError, match=f"test_faults.py:{line}: .*{problem}.* member 0$"):
                backend.call(every_case, *backend.given(*given({name: number})))


def add_row(total, real, table):
    return total + F.embedding(real.long(), table), total


def test_a_masked_or_diverged_member_raises_nothing_and_its_neighbour_goes_on(backend):
    table = normal(ROWS, 3)

    def run(second, where=(True, True), table=table):
        reals = torch.tensor([[0.0, 1.0, 2.0], [0.0, second, 2.0]])
        *given, where = backend.given(torch.zeros(2, 3), reals, table, torch.tensor(where))
        total, _ = backend.call.scan(add_row, *given, where=where)
        assert_close(total[0], table[0, :3].sum(0))
        return total[1]

    with pytest.raises(
        FnrlError, match=r"embedding, which takes 0 to 4. This was member 1"
    ) as info:
        run(7.0)
    assert slot_of(info.value) == 1
    assert not run(7.0, where=(True, False)).any()
    assert run(torch.nan).isnan().all()
    assert run(7.0, table=torch.stack([table[0], table[1] * torch.inf])).isnan().all()


def recur(state, index, table):
    return (state * table[index]).tanh() + state, ()


def through_a_scan(table, indices):
    return grad(lambda table: scan(recur, table[0], indices, table)[0].sum())(table)


@pytest.mark.parametrize("backend", BACKENDS, indirect=True)
def test_a_step_of_a_scan_is_checked_and_so_is_safe_going_backwards(backend):
    def plain(table, indices):
        state = (table := table.clone().requires_grad_())[0]
        for index in indices:
            state, _ = recur(state, index, table)
        return torch.autograd.grad(state.sum(), table)[0]

    table, indices = normal(ROWS, 3), torch.tensor([[0, -1, 2], [3, 4, 1]])
    found = backend.call(through_a_scan, *backend.given(table, indices))
    assert_close(found, one_by_one(plain, table, indices))
    indices[1, 2] = ROWS
    line = recur.__code__.co_firstlineno + 1
    with pytest.raises(FnrlError, match=f"test_faults.py:{line}: .*-5 to 4. This was member 1"):
        backend.call(through_a_scan, *backend.given(table, indices))


class Reordered(torch.autograd.Function):
    """It reads one row going forwards, and reorders the gradient going backwards."""

    @staticmethod
    def forward(x, row, order):
        return x + x[row]

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[2])

    @staticmethod
    def backward(ctx, slope):
        return slope[ctx.saved_tensors[0]], None, None


class WithGeneratedRule(Reordered):
    generate_vmap_rule = True


by_alias = WithGeneratedRule.apply


def hooked(x, row, order):
    (y := x * 2).register_hook(lambda slope: slope[order])
    return y + x[row]


def reorder(state, _, row, order):
    return Reordered.apply(state.sin(), row, order), ()


def reordered_gradients(x, rows, orders):
    def loss(x):
        found = [
            Reordered.apply(x, rows[0], orders[0]),
            by_alias(x, rows[1], orders[1]),
            hooked(x, rows[2], orders[2]),
            scan(reorder, x, x[:2].detach(), rows[3], orders[3])[0],
        ]
        return torch.stack(found).sin().sum()

    return grad(loss)(x)


@pytest.mark.parametrize("backend", BACKENDS, indirect=True)
def test_a_function_or_a_hook_is_checked_in_both_directions(backend):
    def plain(x, rows, orders):
        x = x.clone().requires_grad_()
        state = reorder(reorder(x, 0, rows[3], orders[3])[0], 0, rows[3], orders[3])[0]
        found = [Reordered.apply(x, rows[n], orders[n]) for n in (0, 1)]
        found += [hooked(x, rows[2], orders[2]), state]
        return torch.autograd.grad(torch.stack(found).sin().sum(), x)[0]

    def given():
        orders = torch.tensor([4, 0, -2, 1, 1]).repeat(2, 4, 1)
        return normal(ROWS, 3), torch.full((2, 4), -1), orders

    found = backend.call(reordered_gradients, *backend.given(*given()))
    assert_close(found, one_by_one(plain, *given()))
    for direction in (1, 2):
        for case in range(4):
            (wrong := given())[direction][1, case] = ROWS
            with pytest.raises(
                FnrlError, match=r"test_faults.py:\d+: .*-5 to 4. This was member 1"
            ):
                backend.call(reordered_gradients, *backend.given(*wrong))


def test_a_function_with_its_own_rule_may_not_index():
    class Halved(torch.autograd.Function):
        forward = staticmethod(lambda x, change: change(x) / 2)
        setup_context = staticmethod(lambda *_: None)
        vmap = staticmethod(lambda _, dims, x, change: (Halved.apply(x, change), dims[0]))

    call, x = start("cpu", False).call, normal(3)
    assert_close(call(lambda x: Halved.apply(x, torch.sin), x), x.sin() / 2)
    with pytest.raises(FnrlError, match=r"test_faults.py:\d+: .*give it no vmap"):
        call(lambda x: Halved.apply(x, lambda x: x.gather(-1, x.long())), x)


@pytest.mark.parametrize(
    "phase",
    [
        lambda x: x[[0, ROWS]],
        lambda x: x[:, range(4)],
        lambda x: x.long() // 0,
        lambda x: x.take(x[0].long() * 0 + 3 * ROWS),
        lambda x: x.index_copy(0, x[0, :1].long() * 0 - 1, x[:1]),
        lambda x: F.embedding_bag(x.long() * 0 + ROWS, x),
        lambda x: F.multi_margin_loss(x, x[:, 0].long() * 0 + 3),
        lambda x: F.multilabel_margin_loss(x, x.long() * 0 - 2),
        lambda x: F.max_unpool1d(x, x.long() * 0 + 6, 2),
        lambda x: F.max_unpool2d(x[None], x[None].long() * 0 + 8 * 5, (2, 3), 2, 1),
        lambda x: F.max_unpool1d(x, x.long() * 0 + 5, 2, output_size=[5]),
    ],
)
def test_constants_and_rarer_operators_are_checked_too(phase):
    x = normal(ROWS, 3)
    with pytest.raises((RuntimeError, IndexError)):
        phase(x[0])
    with pytest.raises(FnrlError, match=f"test_faults.py:{phase.__code__.co_firstlineno}: an in"):
        start("cpu", False).call(phase, x)
