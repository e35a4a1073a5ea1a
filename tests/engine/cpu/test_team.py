"""Threads within a member: any number of them gives the same bits."""

import ctypes
import os
import threading

import psutil
import pytest
import torch
from torch.func import grad
from torch.nn.functional import conv2d, layer_norm

from fnrl import parts
from fnrl.engine.calls import make_call
from fnrl.engine.cpu import program, sharing
from fnrl.engine.cpu.team import team
from fnrl.engine.eager import Eager
from fnrl.engine.precision import phases_in
from tests.engine.support import integers, normal

pytestmark = pytest.mark.compiled
RARER = [pytest.param(name, "float32", marks=pytest.mark.targets) for name in ("clang", "zig")]
RARER += [pytest.param(name, "bfloat16", marks=pytest.mark.targets) for name in ("dots", "tiles")]


def loss(weights, images, x, rows):
    """With every kind of loop that threads share, and a scatter, which they may not."""
    first, second, wide, kernel, small = weights
    seen = conv2d(conv2d(images, kernel, padding=1).tanh(), kernel[:, :, :2, :2], stride=2)
    hidden = layer_norm((x @ first).relu() @ second, [256])
    hidden = (hidden - hidden.mean(0)) * hidden.var(0).rsqrt()
    heads = x[:68, :35].reshape(17, 4, 35)
    last, _ = parts.scan(lambda h, y, w: ((h @ w + y).tanh(), ()), x[:, :37], x[:2, :37], small)
    thin = hidden[:3] @ second.T
    terms = seen, hidden[rows].cos() @ wide, heads @ heads.mT, last, thin
    return sum(term.square().mean() for term in terms)


@pytest.mark.parametrize(
    ("target", "precision"),
    [("native", "float32"), ("native", "bfloat16"), *RARER],
    indirect=["target"],
)
def test_any_number_of_threads_gives_the_same_bits(target, precision, monkeypatch):
    monkeypatch.setattr(program, "FEWEST_FLOPS", 0)
    monkeypatch.setattr(sharing, "PART_CYCLES", 20)
    shapes = (75, 256), (256, 256), (256, 45), (32, 32, 3, 3), (37, 37)
    given = [normal(*s) / 16 for s in shapes], normal(5, 32, 7, 7), normal(136, 75)
    given, call = (*given, integers(0, 136, 99)), make_call(True)
    slope = grad(loss)

    with phases_in(precision):
        alone, eager = call(slope, *given), Eager()(slope, *given)
        for threads in (2, 3, 7, 16, 100):
            with team.of(threads):
                assert all(map(torch.equal, call(slope, *given), alone)), threads

    tolerance = {"float32": 1e-5, "bfloat16": 5e-3}[precision]
    assert all((a - b).norm() < tolerance * b.norm() for a, b in zip(alone, eager, strict=True))


def helpers():
    """The threads that Python does not know, with the time that each has run."""
    known = {thread.native_id for thread in threading.enumerate()}
    return {t.id: t.user_time for t in psutil.Process().threads() if t.id not in known}


def test_only_a_large_phase_starts_helpers_and_they_end_with_the_team():
    call, small, large = make_call(True), normal(64, 64), normal(512, 512)
    before = helpers().keys()

    with team.of(4):
        call(torch.mm, small, small)
        assert not helpers().keys() - before
        found = call(torch.mm, large, large)
        started = helpers().keys() - before
        assert len(started) == 3

    assert torch.equal(call(torch.mm, large, large), found)
    assert not started & helpers().keys()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_caller_does_the_work_of_helpers_that_never_come():
    """A forked child has none of its parent's threads."""
    call, large = make_call(True), normal(512, 512)

    with team.of(4):
        expected = call(torch.mm, large, large).numpy().tobytes()
        if not (child := os.fork()):
            ctypes.CDLL(None).alarm(20)
            os._exit(call(torch.mm, large, large).numpy().tobytes() != expected)

    assert os.waitpid(child, 0)[1] == 0
