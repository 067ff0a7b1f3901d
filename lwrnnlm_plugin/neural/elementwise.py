"""The kernels between matrix products: cells, dropout and optimizer steps.

Matrices are C-contiguous float32. Constants are float32 too, since one float64 would
halve the width of a vectorized loop.
"""

from typing import Any

import numpy as np

from lwrnnlm_plugin.core.jit import leaf, vectorized
from lwrnnlm_plugin.neural.reductions import compute_dot_products
from lwrnnlm_plugin.neural.tiles import multiply_add

ADAM_DECAYS = (0.9, 0.99)
ADAM_EPSILON = 1e-6

_f = np.float32


@leaf
def exp(x: Any) -> Any:
    """Returns ``e**x`` to float32 precision, in a form that LLVM can vectorize.

    ``x`` is clamped to [-40, 40], so that products of results are never denormal.
    """
    x = _f(-40) if x < _f(-40) else x
    x = _f(40) if x > _f(40) else x
    exponent = np.rint(x * _f(1.442695041))
    r = multiply_add(
        exponent, _f(2.12194440e-4), multiply_add(exponent, _f(-0.693359375), x)
    )
    square = r * r
    high = multiply_add(square, _f(1 / 720), multiply_add(r, _f(1 / 120), _f(1 / 24)))
    middle = multiply_add(square, high, multiply_add(r, _f(1 / 6), _f(1 / 2)))
    series = multiply_add(square, middle, _f(1) + r)
    return series * np.int32((np.int32(exponent) + 127) << 23).view(np.float32)


@leaf
def _sigmoid(x: Any) -> Any:
    return _f(1) / (_f(1) + exp(-x))


@leaf
def _tanh(x: Any) -> Any:
    return _f(2) * _sigmoid(x + x) - _f(1)


@vectorized
def elman_forward(
    gates: np.ndarray, old_cells: np.ndarray, cells: np.ndarray, hidden: np.ndarray
) -> None:
    """Like :func:`lstm_forward`, for Elman units, which have no cells.

    A sigmoid unit ``s`` is held as ``2s - 1``, a tanh. The weights absorb the change,
    so the networks are the same ones, but centred units train far faster.
    """
    for row in range(len(gates)):
        total, h = gates[row], hidden[row]
        for k in range(len(h)):
            h[k] = total[k] = _tanh(total[k])


@vectorized
def elman_backward(
    gates: np.ndarray,
    old_cells: np.ndarray,
    cells: np.ndarray,
    d_cells: np.ndarray,
    d_hidden: np.ndarray,
) -> None:
    """Like :func:`lstm_backward`, for Elman units."""
    for row in range(len(gates)):
        h, dh = gates[row], d_hidden[row]
        for k in range(len(h)):
            h[k] = dh[k] * (_f(1) - h[k] * h[k])


@leaf
def _split_gates(line: np.ndarray) -> Any:
    n = len(line) // 4
    return line[:n], line[n : 2 * n], line[2 * n : 3 * n], line[3 * n :]


@vectorized
def lstm_forward(
    gates: np.ndarray, old_cells: np.ndarray, cells: np.ndarray, hidden: np.ndarray
) -> None:
    """Turns the gates' summed inputs into activations, and fills the new state.

    The gates are in torch's order: input, forget, candidate, output.
    """
    for row in range(len(gates)):
        i, f, g, o = _split_gates(gates[row])
        old, c, h = old_cells[row], cells[row], hidden[row]
        for k in range(len(h)):
            i[k], f[k] = _sigmoid(i[k]), _sigmoid(f[k])
        for k in range(len(h)):
            g[k], o[k] = _tanh(g[k]), _sigmoid(o[k])
        for k in range(len(h)):
            c[k] = f[k] * old[k] + i[k] * g[k]
        for k in range(len(h)):
            h[k] = o[k] * _tanh(c[k])


@vectorized
def lstm_backward(
    gates: np.ndarray,
    old_cells: np.ndarray,
    cells: np.ndarray,
    d_cells: np.ndarray,
    d_hidden: np.ndarray,
) -> None:
    """Turns activations into their inputs' gradients, and moves ``d_cells`` back."""
    one = _f(1)
    for row in range(len(gates)):
        i, f, g, o = _split_gates(gates[row])
        old, c, dc, dh = old_cells[row], cells[row], d_cells[row], d_hidden[row]
        for k in range(len(c)):
            tanh_cell, d_out = _tanh(c[k]), dh[k] * o[k]
            dc[k] += d_out * (one - tanh_cell * tanh_cell)
            o[k] = d_out * tanh_cell * (one - o[k])
        for k in range(len(c)):
            d_new, new = dc[k] * i[k], g[k]
            i[k], g[k] = d_new * new * (one - i[k]), d_new * (one - new * new)
        for k in range(len(c)):
            d_old_cell, forget = dc[k] * f[k], f[k]
            dc[k], f[k] = d_old_cell, d_old_cell * old[k] * (one - forget)


@vectorized
def apply_dropout(values: np.ndarray, rate: float, seed: int) -> None:
    """Applies dropout to a flat array. The same seed zeroes the same indices."""
    u = np.uint32
    threshold, scale = u(rate * 2.0**32), _f(1 / (1 - rate))
    for k in range(len(values)):
        z = u(u(k) * u(0x9E3779B1) + u(seed))
        z = u(u(z ^ (z >> u(16))) * u(0x85EBCA6B))
        z = u(u(z ^ (z >> u(13))) * u(0xC2B2AE35))
        values[k] *= scale if z >= threshold else _f(0)


@vectorized
def add_rows(totals: np.ndarray, indices: np.ndarray, values: np.ndarray) -> None:
    """Adds each row of ``values`` to the row of ``totals`` that ``indices`` names."""
    for row in range(len(indices)):
        total, value = totals[indices[row]], values[row]
        for k in range(len(total)):
            total[k] += value[k]


@vectorized
def clip_gradient(gradient: np.ndarray, max_rms: float) -> None:
    """Limits a flat array's root mean square to ``max_rms``. Overflow gives zeros."""
    address = (np.intp(gradient.ctypes.data),)
    (total,) = compute_dot_products(address, address, len(gradient))
    rms = np.sqrt(total / _f(len(gradient)))
    if not rms <= max_rms:
        scale = _f(max_rms) / rms
        for k in range(len(gradient)):
            gradient[k] = gradient[k] * scale if scale > 0 else _f(0)


@vectorized
def apply_adam(
    weights: np.ndarray,
    gradient: np.ndarray,
    means: np.ndarray,
    squares: np.ndarray,
    rate: float,
) -> None:
    """Takes an Adam step on flat arrays. ``rate`` includes the bias correction."""
    first, second = _f(1 - ADAM_DECAYS[0]), _f(1 - ADAM_DECAYS[1])
    for k in range(len(weights)):
        # The offset keeps the moments of a dead unit from fading into denormals.
        g = gradient[k] + _f(1e-15)
        mean = means[k] + first * (g - means[k])
        square = squares[k] + second * (g * g - squares[k])
        means[k], squares[k] = mean, square
        weights[k] -= _f(rate) * mean / (np.sqrt(square) + _f(ADAM_EPSILON))


@vectorized
def apply_adagrad(
    table: np.ndarray,
    squares: np.ndarray,
    rows: np.ndarray,
    gradients: np.ndarray,
    rate: float,
) -> None:
    """Takes an Adagrad step on some rows of a table, with one sum of squares a row."""
    for i in range(len(rows)):
        weights, gradient = table[rows[i]], gradients[i]
        address = (np.intp(gradient.ctypes.data),)
        (total,) = compute_dot_products(address, address, len(weights))
        squares[rows[i]] += total / _f(len(weights))
        step = _f(rate) / np.sqrt(squares[rows[i]])
        for k in range(len(weights)):
            weights[k] -= step * gradient[k]
