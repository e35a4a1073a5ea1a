"""Each kind of fault that the interpreter is there to find is planted, and found."""

import re

import pytest

pytest.importorskip("triton")

import torch

from fnrl.core.errors import FnrlError
from tests.engine import moved_carries
from tests.engine.triton.device import interpreted_call
from tests.engine.triton.interpreter import KernelFault

pytestmark = pytest.mark.triton


def squashed(x):
    return x.tanh() + 1, x.sum(0)


def looked_up(x):
    return x, x[(x[:, 0] * 4).long()]


def summed_by_index(x):
    return x, x.new_zeros(2, 7).index_add(0, (x[:, 0] > 0.5).long(), x)


def repeated(x):
    return x, x.sum(1).repeat(3)


def filled_through_a_transpose(x):
    return x, x.T.index_fill(0, torch.arange(2, device=x.device), 0.5).T.view(-1)


def padded_and_flipped(x):
    halves = torch.nn.functional.pad(x[0, :4, None].expand(1, 4, 3), (0, 0, 0, 0, 0, 1))
    return x, halves.view(4, 6).rot90(2) + x[:4, :6]


def scattered_into_zeros(x):
    rows = torch.arange(7, device=x.device) // 2
    return x, torch.zeros(x.shape, device=x.device).index_add(0, rows, x) + 1


def run(phase, shape=(5, 9, 7), change=None, **settings):
    def edit(source):
        edited = re.sub(*change, source)
        assert edited != source
        return edited

    x = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    with interpreted_call(**({"edit": edit} if change else {}), **settings) as (call, _):
        return call.step(phase, x.clone()), torch.func.vmap(phase)(x)


@pytest.mark.parametrize("phase", [squashed, looked_up, *moved_carries.PHASES])
def test_right_code_passes(phase):
    torch.testing.assert_close(*run(phase, (70, 7, 7)))


@pytest.mark.parametrize(
    ("phase", "change", "error", "words"),
    [
        pytest.param(
            squashed, (r"(libdevice.tanh\(.*)", r"\1 * 1.0001"), FnrlError, "squashed.*its carry",
            id="a value that is slightly wrong",
        ),
        pytest.param(
            squashed, (r"tl.store\(out_ptr0.*", "pass"), FnrlError, "such as nan",
            id="memory that is never written",
        ),
        pytest.param(
            squashed, (r"(libdevice.tanh\(.*)", r"\1 + 0 * tl.load(in_ptr0)"), KernelFault,
            "reads .* that another writes", id="a race that leaves the result right",
        ),
        pytest.param(
            squashed, ("xindex < xnumel", "xindex <= xnumel"), KernelFault, "outside its tensors",
            id="an address past the end",
        ),
        pytest.param(
            looked_up, (r"(device_assert.*?< )9", r"\g<1>1"), KernelFault, "assertion",
            id="a failed assertion",
        ),
        pytest.param(
            summed_by_index, None, KernelFault, "order that varies", id="an atomic sum"
        ),
        pytest.param(
            squashed, (r"(\n    tmp\d+ = libdevice.tanh)", r"\n    unused = {*()}\1"),
            Exception, "unsupported AST node", id="code that Triton cannot compile",
        ),
    ],
)  # fmt: skip
def test_a_planted_fault_is_found(phase, change, error, words):
    with pytest.raises(error, match=words):
        run(phase, change=change)


def test_tuning_by_timing_is_found():
    with pytest.raises(KernelFault, match="timing"):
        run(squashed, (64, 64, 64), **{"triton.autotune_pointwise": True})


def test_inductors_own_race_is_found():
    """It is pytorch issue 198280, which fnrl's options avoid."""
    with pytest.raises(KernelFault, match="another writes"):
        run(moved_carries.transposed, (70, 7, 7), loop_ordering_after_fusion=True)


def test_inductors_own_stray_read_is_found():
    with pytest.raises(KernelFault, match="outside"):
        run(repeated, (1, 7, 20), loop_index_inversion_in_fusion=True)


@pytest.mark.parametrize("members", [1, 2])
@pytest.mark.parametrize(
    "phase", [repeated, filled_through_a_transpose, padded_and_flipped, scattered_into_zeros]
)
def test_what_inductor_gets_wrong_by_default_is_right(phase, members):
    torch.testing.assert_close(*run(phase, (members, 7, 20)))
