"""`scan` against a Python loop under plain autograd, on every backend."""

import pytest
import torch
from torch.testing import assert_close

import fnrl
from fnrl import FnrlError
from fnrl.core.call import direct
from fnrl.core.tree import take
from fnrl.engine.calls import make_call
from fnrl.nets.scan import scan
from tests.algorithms.off_policy_support import normal

pytestmark = [
    pytest.mark.usefixtures("float64"),
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]
TABLE = torch.tensor([1.0, -2.0, 0.5])
BACKENDS = pytest.mark.parametrize(
    "compile",
    [
        False,
        pytest.param(True, marks=pytest.mark.compiled),
        pytest.param("inductor", marks=[pytest.mark.compiled, pytest.mark.inductor]),
    ],
)


def step(carry, x, weights):
    """It has a counter, flags, a table, a swap of carried values and one that never changes."""
    value, ended = x
    hidden = torch.where(ended, 0.0, (carry["a"] @ weights["w"] + value * TABLE).tanh())
    moved = {"a": carry["b"] + hidden, "b": carry["a"], "count": carry["count"] + ended.sum()}
    moved |= {"fixed": carry["fixed"], "odd": ~carry["odd"]}
    return moved, (hidden * carry["fixed"], hidden > 0)


def loss_and_gradients(loop, first, values, weights):
    def loss(first, values, weights):
        carry = {"a": first, "b": 2 * first, "fixed": first.sum(), "odd": first > 0}
        carry["count"] = torch.zeros_like(first[0, 0], dtype=torch.int64)
        last, (ys, signs) = loop(step, carry, (values, values > 1), weights)
        return ys.sin().sum() + last["a"].square().sum(), (last, signs)

    return torch.func.grad_and_value(loss, (0, 1, 2), has_aux=True)(first, values, weights)


def inputs(steps):
    return normal("h", 2, 4, 3), normal("x", 2, steps, 4, 3), {"w": normal("w", 2, 3, 3)}


def scanned(*arguments):
    return loss_and_gradients(scan, *arguments)


@BACKENDS
def test_values_and_gradients_equal_those_of_a_python_loop(compile):
    together = fnrl.ensemble(scanned, compile=compile)(*inputs(5))
    for member in range(2):
        expected = loss_and_gradients(direct.scan, *take(inputs(5), member))
        assert_close(take(together, member), expected, atol=1e-10, rtol=0)


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.compiled)])
def test_scans_nest_take_one_step_or_no_carry_and_have_second_derivatives(compile):
    def curvature(loop, x):
        def row(total, values):
            inner, _ = loop(lambda c, v: ((c * v).sin(), ()), total, values)
            return inner + 1, inner

        def loss(x):
            _, squares = loop(lambda c, v: (c, v * v), (), x[:1])
            return loop(row, x[0, 0], x)[1].sum() + squares.exp().sum()

        return torch.func.grad(lambda x: torch.func.grad(loss)(x).square().sum())(x)

    x = normal("x", 1, 3, 4)
    ours = fnrl.ensemble(lambda x: curvature(scan, x), compile=compile)(x)
    assert_close(ours[0], curvature(direct.scan, x[0]), atol=1e-9, rtol=0)


@pytest.mark.compiled
def test_the_compiled_code_does_not_grow_with_the_length(monkeypatch):
    from fnrl.engine.cpu import build

    lines, load = [], build.load
    monkeypatch.setattr(build, "load", lambda s, c: lines.append(s.count("\n")) or load(s, c))
    for steps in (16, 1024):
        make_call(True)(scanned, *inputs(steps))
    assert lines[1] < 1.2 * lines[0]


@BACKENDS
def test_a_step_that_closes_over_a_tensor_is_refused_or_right(compile):
    def differentiated(x):
        return torch.func.grad(lambda w: scan(lambda c, v: (c + v * w, ()), x[0], x)[0])(x[0])

    def constant(x):
        return scan(lambda c, v: (c + v * x[1], ()), x[0], x)[0]

    x = normal("x", 2, 3)
    with pytest.raises(FnrlError, match="uses a tensor from outside it"):
        fnrl.ensemble(differentiated, compile=compile)(x)
    try:
        assert_close(fnrl.ensemble(constant, compile=compile)(x), x[:, 0] + x.sum(1) * x[:, 1])
    except FnrlError as error:
        assert "uses a tensor from outside it" in str(error)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((lambda c, x: (c, x), 0.0, torch.ones(2)), "wrap any other argument in Static"),
        ((lambda c, x: (c, x), (), (torch.ones(2), torch.ones(3))), "need one first axis"),
        ((lambda c, x: (x, x), torch.ones(2), torch.ones(3)), "the carry's form unchanged"),
    ],
)
def test_a_bad_scan_is_refused(arguments, message):
    with pytest.raises(FnrlError, match=message):
        scan(*arguments)
