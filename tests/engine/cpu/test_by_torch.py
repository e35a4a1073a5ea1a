"""Every operator that compiled code leaves to torch, against plain torch for each member alone."""

from unittest import mock

import pytest
import torch
from torch import linalg, special
from torch.nn import functional as F
from torch.testing import assert_close

from fnrl.core.torch_private import DIRICHLET_SLOPE, GAMMA_SLOPE
from fnrl.core.tree import stack
from fnrl.engine.cpu import trace
from fnrl.engine.cpu.by_torch import LEFT_TO_TORCH
from tests.engine.support import normal, on_kernel, slope

pytestmark = [pytest.mark.compiled, pytest.mark.filterwarnings("ignore:.*performance drop")]


def square(x):
    return x @ x.T + torch.eye(4)


def padded(axes):
    shape = {1: (1, 4, 6), 2: (1, 2, 2, 6), 3: (1, 1, 2, 2, 6)}[axes]
    return slope(lambda x: F.pad(x.view(shape), (1, 2) * axes, "replicate"))


def sampled(x):
    return F.grid_sample(x[None, None], x.view(1, 3, 4, 2).sin(), align_corners=False)


CASES = {
    "cholesky": lambda x: linalg.cholesky(square(x)).cholesky_inverse(),
    "inverse": lambda x: square(x).inverse(),
    "solve": lambda x: linalg.solve(square(x), x),
    "determinants": lambda x: (linalg.det(x[:, :4]), *linalg.slogdet(x[:, :4])),
    "lu_solve": lambda x: linalg.lu_solve(*linalg.lu_factor_ex(x[:, :4])[:2], x),
    "lu_unpack": lambda x: (*torch.lu_unpack(*linalg.lu_factor_ex(x[:, :4])[:2]),),
    "spectra": lambda x: (linalg.svdvals(x), linalg.eigvalsh(square(x))),
    "qr": lambda x: (*linalg.qr(x),),
    "pinv": linalg.pinv,
    "matrix_exp": lambda x: linalg.matrix_exp(x[:, :4]),
    "gamma's slope": lambda x: GAMMA_SLOPE(*x[:2].exp()),
    "dirichlet's slope": lambda x: DIRICHLET_SLOPE(x[0].sigmoid(), x[1].exp(), x[1].exp() + 2),
    "incomplete gamma": lambda x: (torch.igamma(*x[:2].exp()), torch.igammac(*x[2:].exp())),
    "normal": lambda x: (special.ndtri(x.sigmoid()), special.log_ndtr(x), special.erfcx(x)),
    "bessel": lambda x: (special.i0(x), special.i0e(x), special.i1(x), special.i1e(x)),
    "grid_sample": slope(sampled),
    **{f"padding of {axes} axes": padded(axes) for axes in (1, 2, 3)},
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_each_stays_on_the_fast_path_and_gives_torchs_result(dtype):
    def every(x):
        return {name: case(x) for name, case in CASES.items()}

    x = normal(4, 6, dtype=dtype)

    with mock.patch.object(trace, "add_call", wraps=trace.add_call) as add_call:
        actual = on_kernel(every, x)

    assert {call.args[2].overloadpacket.__name__ for call in add_call.mock_calls} == LEFT_TO_TORCH
    assert_close(actual, stack([*map(every, x)]), rtol=1e-4, atol=1e-5)
