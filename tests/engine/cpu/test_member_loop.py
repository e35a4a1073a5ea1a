"""What the member-loop kernel promises beyond the right numbers."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._decomp import decomposition_table
from torch.func import grad

from fnrl.core.errors import FnrlError
from fnrl.engine.calls import make_call
from tests.engine import differential
from tests.engine.support import normal, on_kernel

pytestmark = pytest.mark.compiled


def descend(weight, x):
    def loss(weight):
        return (x @ weight).tanh().square().mean()

    return weight - grad(loss)(weight), loss(weight)


def misaligned(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


def test_a_member_has_the_same_bits_in_any_slot_width_or_alignment():
    call, weights, xs = make_call(True), normal(13, 21), normal(4, 37, 13)
    alone = call.scan(descend, weights[:1].clone(), xs[:1])

    crowd, data = weights[[1, 1, 1, 0, 1]], xs[[1, 1, 1, 0, 1]]
    crowd[2] = torch.nan
    together = call.scan(descend, misaligned(crowd), misaligned(data))
    first, _ = call.scan(descend, weights.clone(), xs[:, :1])
    in_parts, _ = call.scan(descend, first, xs[:, 1:], where=torch.tensor([True, False]))

    assert torch.equal(together[0][3], alone[0][0])
    assert torch.equal(together[1][3], alone[1][0])
    assert torch.equal(in_parts[0], alone[0][0])
    assert together[1].isnan().any(1).tolist() == [False, False, True, False, False]
    assert len(call.compilations) == 1


def test_a_carry_is_updated_where_it_is():
    def store(carry, row):
        ring, count = carry
        return (ring.index_put((count[None],), row), count + 1), None

    carry = torch.zeros(2, 1000, 3), torch.tensor([0, 7])

    (ring, count), _ = make_call(True).scan(store, carry, normal(4, 3))

    assert ring is carry[0]
    assert torch.equal(torch.stack([ring[0, :4], ring[1, 7:11]]), normal(4, 3))
    assert (ring.count_nonzero(), count.tolist()) == (24, [4, 11])


def test_another_shape_dtype_or_structure_is_never_read_as_the_last():
    def double(tree):
        return [x * 2 for x in tree]

    call, x = make_call(True), normal(4, 6)
    for tree in ([x], [x.double()], [x[:, :3]], [x.mT.contiguous().mT], [x, x], (x,), [x]):
        torch.testing.assert_close(call(double, tree), double(tree))
    assert len(call.compilations) == 5


def test_threads_share_no_scratch_memory():
    call, weights, xs = make_call(True), normal(13, 21), normal(2000, 37, 13)
    expected, _ = call.scan(descend, weights.clone(), xs)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: call.scan(descend, weights.clone(), xs)[0], range(8)))

    assert all(torch.equal(result, expected) for result in results)


def test_the_callers_denormals_are_left_alone():
    tiny = torch.full((2, 3), 1e-30)

    assert on_kernel(lambda x: x * 1e-10, tiny).abs().max() < 1e-38
    assert (tiny * 1e-10 > 0).all()


def test_an_edited_function_never_runs_stale_code(monkeypatch, tmp_path):
    monkeypatch.setenv("FNRL_CACHE", str(tmp_path / "cache"))
    x, cached = normal(5), []
    for formula, scale in [("x * scale", 2), ("x * scale", 3), ("x + scale", 3), ("x * scale", 2)]:
        module = {"scale": scale}
        exec(f"def loss(x): return {formula}", module)
        call = make_call(True)

        assert torch.equal(call(module["loss"], x), module["loss"](x))
        cached.append(call.compilations[0].cached)
    assert cached == [False, False, False, True]


def test_a_captured_tensor_is_never_stale_either():
    for table in (torch.tensor([1.0, 2.0]), torch.tensor([3.0, 4.0])):
        assert torch.equal(on_kernel(lambda x, t=table: x * t, normal(2)), normal(2) * table)


def test_a_cache_that_cannot_be_written_is_named(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FNRL_CACHE", str(tmp_path / "file" / "cache"))

    with pytest.raises(FnrlError, match="set FNRL_CACHE"):
        make_call(True)(torch.neg, normal(3))


WORKER = """
import torch
from fnrl.engine.calls import make_call
call = make_call(True)
print(flush=True)
input()
print(call(torch.neg, torch.ones(1, 3)).sum().item(), call.compilations[0].cached)
"""


@pytest.mark.slow
def test_two_processes_share_an_empty_cache_and_only_one_compiles(tmp_path):
    env = os.environ | {"FNRL_CACHE": str(tmp_path / "a cache")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": env}
    workers = [subprocess.Popen([sys.executable, "-c", WORKER], **pipes) for _ in range(2)]
    for worker in workers:
        worker.stdout.readline()
    for worker in workers:
        print(file=worker.stdin, flush=True)

    reports = [worker.communicate(timeout=120)[0].strip() for worker in workers]

    assert sorted(reports) == ["-3.0 False", "-3.0 True"]


@pytest.mark.parametrize("seed", range(40))
def test_a_random_program_equals_eager_torch(seed):
    assert differential.check(seed, basic=True) == "equal"


@pytest.mark.parametrize(("seed", "verdict"), [(637, "equal"), (183, "stopped")])
def test_a_random_program_of_any_kind_ends_as_it_does_in_plain_torch(seed, verdict):
    assert differential.check(seed) == verdict


@pytest.mark.filterwarnings("error")
def test_a_decomposition_never_fixes_one_members_value(monkeypatch):
    reading = lambda x: x * x.sum().item()  # noqa: E731
    monkeypatch.setitem(decomposition_table, torch.ops.aten.sinc.default, reading)

    with pytest.raises(RuntimeWarning, match=r"lacks aten\.sinc"):
        on_kernel(torch.sinc, normal(3))
