"""The forms that a GPU gives to products with a short axis. `make test-triton` runs their code."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from fnrl.engine.inductor_products import fuse_thin_products

pytestmark = pytest.mark.slow


def product(a, b):
    return torch.bmm(a.tanh().mT, b).view(len(a), -1)


@pytest.mark.parametrize(
    "compile", [False, pytest.param(True, marks=[pytest.mark.compiled, pytest.mark.inductor])]
)
@pytest.mark.parametrize(
    ("rows", "inner", "columns", "is_thin"),
    [(40, 1, 33, True), (4, 8, 64, True), (40, 33, 2, True), (3, 33, 40, True), (40, 9, 9, False)],
)
def test_each_form_gives_the_product(rows, inner, columns, is_thin, compile, float64):
    a, b = torch.randn(3, inner, rows), torch.randn(3, inner, columns)
    graph = make_fx(product)(a, b)

    fuse_thin_products(graph)

    assert ("aten.bmm" not in graph.code) == is_thin
    run = torch.compile(graph.forward, fullgraph=True, dynamic=False) if compile else graph
    assert_close(run(a, b), product(a, b), rtol=1e-12, atol=1e-12)
