"""Products that are large enough to skip zeros, which they do with AVX2."""

import math

import pytest
import torch

from tests.engine.support import assert_cases_match_torch, integers, normal, on_kernel

TARGETS = ["avx2", *(pytest.param(name, marks=pytest.mark.targets) for name in ("clang", "zig"))]
pytestmark = [
    pytest.mark.compiled,
    pytest.mark.usefixtures("target"),
    pytest.mark.parametrize("target", TARGETS, indirect=True),
]

# Rows come in blocks of 256, so the last block is short.
CASES = {
    "by rows": lambda a, b: (a[:261, :128] @ b).relu(),
    "by columns": lambda a, b: a[:128, :264].T @ b - b[0],
}


@pytest.mark.parametrize("planted", [1.0, math.inf, math.nan])
def test_skipping_zeros_leaves_whole_numbers_exact_and_hides_no_infinity(planted):
    a, b = integers(-9, 9, 261, 264).relu().float(), integers(-9, 9, 128, 192).float()
    a[:, 7] = a[:, :, 9] = 0
    a[0, 70, 100] = b[1, 70, 100] = planted
    assert_cases_match_torch(CASES, a, b, atol=0, rtol=0)


def test_a_row_has_the_same_bits_among_sparse_rows_and_among_dense_ones():
    a, b = normal(261, 264), normal(128, 192)[[0, 0]]
    a[0] = a[0].relu()
    a[1, :8], a[1, :, :8] = a[0, :8], a[0, :, :8]
    found = on_kernel(lambda a, b: [case(a, b) for case in CASES.values()], a, b)
    for sparse, dense in found:
        assert torch.equal(sparse[:8], dense[:8])
