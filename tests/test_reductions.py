"""The vectorized sums, against float64 arithmetic."""

import numpy as np
import pytest

from lwrnnlm_plugin.core.jit import vectorized
from lwrnnlm_plugin.neural.reductions import compute_dot_products, compute_sum


@vectorized
def _compute_all(matrix, length):
    a, stride = np.intp(matrix.ctypes.data), matrix.strides[0]
    b, c = a + stride, a + 2 * stride
    single = compute_dot_products((a,), (b,), length)
    block = compute_dot_products((a, b), (b, c), length)
    return (compute_sum(a, length), *single, *block)


def test_sums_match_float64_and_ignore_elements_past_the_length():
    rng = np.random.default_rng(0)
    for length in [*range(70), 1000]:
        matrix = np.full((3, length + 33), np.nan, np.float32)
        matrix[:, :length] = rng.standard_normal((3, length))
        a, b, c = matrix[:, :length].astype(np.float64)
        expected = a.sum(), a @ b, a @ b, a @ c, b @ b, b @ c
        actual = _compute_all(matrix, length)
        assert actual == pytest.approx(expected, rel=1e-5, abs=1e-4)
