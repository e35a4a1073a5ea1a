"""`precision="bfloat16"` in the code that an H100 would run."""

from contextlib import closing

import pytest

pytest.importorskip("triton")

import torch
from torch.nn.functional import conv2d
from triton.runtime import interpreter

import fnrl
from fnrl.engine.precision import phases_in
from fnrl.envs.source import resolve
from fnrl.training.trainer import Trainer
from tests.engine.support import normal
from tests.engine.triton.device import interpreted_call
from tests.support import advanced

pytestmark = pytest.mark.triton


@pytest.fixture
def call(monkeypatch):
    """Torch has this product only for CUDA, and the interpreter truncates where a GPU rounds."""
    library, sources = torch.library.Library("aten", "IMPL"), []

    def product(a, b, _dtype, *, out):
        assert a.dtype == b.dtype == torch.bfloat16
        return torch.bmm(a.float(), b.float(), out=out)

    def converted(x, _from, to, _mode):
        if to.is_bf16():
            return torch.tensor(x).bfloat16().view(torch.uint16).numpy()
        return torch.tensor(x).view(torch.bfloat16).float().numpy()

    monkeypatch.setattr(interpreter, "_convert_float", converted)
    library.impl("bmm.dtype_out", product, "CPU")
    with interpreted_call(edit=lambda text: sources.append(text) or text) as (call, _):
        call.sources = sources
        yield call
    del library


def test_sac_gives_its_large_products_to_the_bfloat16_units(call):
    algo = fnrl.SAC(hidden=(64, 64), batch_size=64, learning_starts=4, schedule_steps=100)
    env = resolve("Pendulum-v1")

    with closing(Trainer([algo] * 3, range(3), env, call, precision="bfloat16")) as trainer:
        advanced(trainer, 7)

    assert sum(text.count("extern_kernels.bmm_dtype(") for text in call.sources) == 16
    assert not any("fnrl.rounded.default(" in text for text in call.sources)


def test_a_convolution_and_its_gradients(call):
    def loss(x, w, bias):
        return conv2d(x, w, bias, stride=2).tanh().square().sum()

    given = normal(8, 16, 13, 13), normal(32, 16, 3, 3) / 12, normal(32)
    with phases_in("bfloat16"):
        found = call(torch.func.grad(loss, (0, 1, 2)), *given)

    exact = torch.func.vmap(torch.func.grad(loss, (0, 1, 2)))(*given)
    for actual, expected in zip(found, exact, strict=True):
        assert 1e-4 < (actual - expected).norm() / expected.norm() < 1e-2
    assert "*bf16" in call.sources[-1]
