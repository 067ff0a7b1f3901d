"""Sampling the discounts and strengths of a Pitman-Yor franchise.

The priors are uniform for a discount and Gamma(1, 1) for a strength. The likelihood of
a seating arrangement depends only on three histograms, so slice sampling is cheap.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from lwrnnlm_plugin.core.jit import lowered, native
from lwrnnlm_plugin.lm.ngram.restaurants import (
    COUNT,
    FIRST_BIN,
    NEXT,
    SIZE,
    TOTAL_CUSTOMERS,
    TOTAL_TABLES,
    Franchise,
)

_ROUNDS = 2
_BOUNDARY_MARGIN = 1e-4


@native
def _accumulate_histograms(
    franchise: Franchise, orders: np.ndarray, histograms: np.ndarray
) -> None:
    """Counts, per depth: restaurants by tables and by customers, and tables by size."""
    seating, bins = franchise.seating, franchise.bins
    for row in range(len(seating)):
        if seating[row, TOTAL_CUSTOMERS] > 1:
            histograms[orders[row], 0, seating[row, TOTAL_TABLES]] += 1
            histograms[orders[row], 1, seating[row, TOTAL_CUSTOMERS]] += 1
        bin_index = seating[row, FIRST_BIN]
        while bin_index:
            size, count = bins[bin_index, SIZE], bins[bin_index, COUNT]
            histograms[orders[row] - 1, 2, size] += count
            bin_index = bins[bin_index, NEXT]


@lowered
def _lgamma(_context: Any, _value: Any) -> Any:
    """The C library's ``lgamma``, as ``math.lgamma`` would need Numba at run time."""
    from llvmlite import ir
    from numba import float64
    from numba.core.cgutils import get_or_insert_function

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        function_type = ir.FunctionType(ir.DoubleType(), [ir.DoubleType()])
        return builder.call(
            get_or_insert_function(builder.module, function_type, "lgamma"), args
        )

    return float64(float64), generate


@native
def _sum_log_factorials(histogram: np.ndarray, start: float, step: float) -> float:
    """Sums count * log((start + step) ... (start + (n - 1) step)) over (n, count)."""
    total, ratio = 0.0, start / step
    log_gamma_first, log_step = _lgamma(ratio + 1), math.log(step)
    for i in range(len(histogram)):
        n, count = histogram[i, 0], histogram[i, 1]
        total += count * ((n - 1) * log_step + _lgamma(ratio + n) - log_gamma_first)
    return total


def _slice_sample(
    log_density: Callable[[float], float], value: float, rng: np.random.Generator
) -> float:
    """Takes one slice sampling step within (0, 1), for a log density."""
    threshold = log_density(value) - rng.exponential()
    low, high = min(_BOUNDARY_MARGIN, value), max(1 - _BOUNDARY_MARGIN, value)
    while log_density(proposal := rng.uniform(low, high)) < threshold:
        low, high = (proposal, high) if proposal < value else (low, proposal)
    return proposal


def _resample_depth(
    histograms: np.ndarray, discount: float, strength: float, rng: np.random.Generator
) -> tuple[float, float]:
    tables, customers, sizes = (
        np.column_stack([values := np.flatnonzero(row), row[values]])
        for row in histograms
    )

    def score_discount(d: float) -> float:
        table_term = _sum_log_factorials(tables, strength, d)
        return table_term + _sum_log_factorials(sizes, -d, 1.0)

    def score_strength(u: float) -> float:
        # The strength is u / (1 - u); the last term is that map's Jacobian.
        s = u / (1 - u)
        table_term = _sum_log_factorials(tables, s, discount)
        likelihood = table_term - _sum_log_factorials(customers, s, 1.0)
        return likelihood - s - 2 * math.log1p(-u)

    for _ in range(_ROUNDS):
        discount = _slice_sample(score_discount, discount, rng)
        u = _slice_sample(score_strength, strength / (1 + strength), rng)
        strength = u / (1 - u)
    return discount, strength


def resample_hyperparameters(
    franchise: Franchise, orders: np.ndarray, rng: np.random.Generator
) -> None:
    """Resamples in place. ``orders`` is the n-gram length of each row, as int8."""
    max_customers = franchise.seating[:, TOTAL_CUSTOMERS].max()
    histograms = np.zeros((len(franchise.discount), 3, max_customers + 1), np.int32)
    _accumulate_histograms(franchise, orders, histograms)
    discounts, strengths = franchise.discount, franchise.strength
    for depth in range(len(discounts)):
        discounts[depth], strengths[depth] = _resample_depth(
            histograms[depth], float(discounts[depth]), float(strengths[depth]), rng
        )
