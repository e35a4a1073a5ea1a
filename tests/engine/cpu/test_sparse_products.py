"""Products that are large enough to skip zeros, which they do with AVX2 and AVX-512."""

import math

import pytest
import torch

from tests.engine.support import assert_cases_match_torch, integers, normal, on_kernel

RARER = "avx2", "clang", "zig", "bochs-dots", "bochs-clang"
TARGETS = ["native", "sixteen-lanes", *(pytest.param(x, marks=pytest.mark.targets) for x in RARER)]
pytestmark = [
    pytest.mark.compiled,
    pytest.mark.usefixtures("target"),
    pytest.mark.parametrize("target", TARGETS, indirect=True),
]

# A result's rows come in blocks of 256, so the last block is short. The compiler lays each result
# out as the phase returns it, which decides whether `a` is the left operand or the right one.
CASES = {
    "left, by rows": lambda a, b: (a[:261, :128] @ b).relu(),
    "left, by columns": lambda a, b: a[:128].T @ b - b[0],
    "right, forwards": lambda a, b: b @ a[:256],
    "right, backwards": lambda a, b: b.T @ a[:128] + 1,
}


def test_skipping_zeros_leaves_whole_numbers_exact_and_hides_no_infinity():
    for planted in (1.0, math.inf, math.nan):
        a, b = integers(-9, 9, 261, 272).relu().float(), integers(-9, 9, 128, 256).float()
        a[:, 7] = a[:, :, 9] = 0
        a[0, 70, 100] = b[1, 70, 100] = planted
        assert_cases_match_torch(CASES, a, b, atol=0, rtol=0)


def test_a_row_has_the_same_bits_among_sparse_rows_and_among_dense_ones():
    a, b = normal(261, 272), normal(128, 256)[[0, 0]]
    a[0] = a[0].relu()
    a[1, :8], a[1, :, :8] = a[0, :8], a[0, :, :8]
    found = on_kernel(lambda a, b: {name: case(a, b) for name, case in CASES.items()}, a, b)
    for name, (sparse, dense) in found.items():
        shared = (slice(8),) if name.startswith("left") else (..., slice(8))
        assert torch.equal(sparse[shared], dense[shared]), name
