"""Single-precision matrix products that kernels can call.

The output layer's kernels need many small products. Scoring needs results that depend
neither on the thread count nor on the other rows of a batch. This product runs in the
calling thread, on the processor's widest vectors, and has a bfloat16 form. For the
encoder's float32 training BLAS is faster: see ``benchmarks/matmul.py``.
"""

from typing import Any

import numpy as np

from lwrnnlm_plugin.core.jit import leaf, vectorized
from lwrnnlm_plugin.neural.reductions import compute_dot_products
from lwrnnlm_plugin.neural.tiles import (
    DEPTH,
    HAS_BFLOAT16,
    HEIGHT,
    WIDTH,
    allocate_stack_buffer,
    as_float_pointer,
    multiply_tile,
)

_ROWS_PER_PANEL = 384
# With fewer rows than this, transposing a panel costs more than it saves.
_ROWS_TO_TRANSPOSE = 48


@leaf
def _copy(
    source: int, row: int, step: int, target: int, target_row: int, m: int, n: int
) -> None:
    if step == 4 and n == WIDTH:
        for i in range(m):
            old, new = (
                as_float_pointer(source + i * row),
                as_float_pointer(target + i * target_row),
            )
            for j in range(WIDTH):
                new[j] = old[j]
    elif step == 4:
        for i in range(m):
            old, new = (
                as_float_pointer(source + i * row),
                as_float_pointer(target + i * target_row),
            )
            for j in range(n):
                new[j] = old[j]
    else:
        for j in range(n):
            for i in range(m):
                value = as_float_pointer(source + i * row + j * step)[0]
                as_float_pointer(target + i * target_row)[j] = value


@vectorized
def _multiply_panels(
    a: Any, b: Any, c: Any, m: int, n: int, k: int, add: bool, paired: bool
) -> None:
    """Multiplies matrices given as (address, row stride, column stride) in bytes."""
    panel = allocate_stack_buffer()
    row_bytes: Any = np.intp(4 * WIDTH)
    edge = panel + DEPTH * row_bytes
    if n % WIDTH:
        # Stale values in the unused lanes could be denormal numbers, which are slow.
        for i in range(min(k, DEPTH) * WIDTH):
            as_float_pointer(panel)[i] = 0
        for i in range(HEIGHT * WIDTH):
            as_float_pointer(edge)[i] = 0
    for top in range(0, m, _ROWS_PER_PANEL):
        bottom = min(m, top + _ROWS_PER_PANEL)
        for j in range(0, n, WIDTH):
            width = min(WIDTH, n - j)
            for p in range(0, k, DEPTH):
                depth, accumulate = min(DEPTH, k - p), add or p > 0
                right = b[0] + p * b[1] + j * b[2], b[1]
                # A copy in the cache pays only if several tiles will read it.
                if m > HEIGHT or width < WIDTH or b[2] != 4:
                    _copy(right[0], b[1], b[2], panel, row_bytes, depth, width)
                    right = panel, row_bytes
                i = top
                while i < bottom:
                    height = HEIGHT if bottom - i >= HEIGHT else min(2, bottom - i)
                    left, out = a[0] + i * a[1] + p * a[2], c[0] + i * c[1] + 4 * j
                    output_address, row = (
                        (out, c[1]) if width == WIDTH else (edge, row_bytes)
                    )
                    if output_address == edge and accumulate:
                        _copy(out, c[1], c[2], edge, row_bytes, height, width)
                    multiply_tile(
                        height,
                        paired,
                        (left, a[1], a[2]),
                        right,
                        (output_address, row),
                        depth,
                        accumulate,
                    )
                    if output_address == edge:
                        _copy(edge, row_bytes, c[2], out, c[1], height, width)
                    i += height


@vectorized
def _multiply_by_dot_products(a: Any, b: Any, c: Any, m: int, n: int, k: int) -> None:
    """Takes dot products of contiguous rows and columns, two by four at a time."""
    for j in range(0, n, 4):
        j1, j2, j3 = min(j + 1, n - 1), min(j + 2, n - 1), min(j + 3, n - 1)
        columns = b[0] + j * b[2], b[0] + j1 * b[2], b[0] + j2 * b[2], b[0] + j3 * b[2]
        for i in range(0, m, 2):
            i1 = min(i + 1, m - 1)
            rows = a[0] + i * a[1], a[0] + i1 * a[1]
            x0, x1, x2, x3, y0, y1, y2, y3 = compute_dot_products(rows, columns, k)
            x, y = as_float_pointer(c[0] + i * c[1]), as_float_pointer(c[0] + i1 * c[1])
            x[j], x[j1], x[j2], x[j3] = x0, x1, x2, x3
            y[j], y[j1], y[j2], y[j3] = y0, y1, y2, y3


@leaf
def _layout(matrix: np.ndarray, transposed: Any) -> Any:
    address, row, step = np.intp(matrix.ctypes.data), 4 * matrix.shape[1], np.intp(4)
    return (address, step, row) if transposed else (address, row, step)


@leaf
def multiply(
    a: np.ndarray,
    a_t: Any,
    b: np.ndarray,
    b_t: Any,
    c: np.ndarray,
    add: Any,
    paired: Any,
) -> None:
    """Sets ``c`` to ``a @ b``, or adds that to it, for C-contiguous matrices.

    ``a_t`` and ``b_t`` transpose the factors; ``paired`` ones hold two bfloat16 in
    each element. In kernels, give the flags as ``np.bool_``: Numba would compile
    again for each literal.
    """
    (m, n), k = c.shape, a.shape[0 if a_t else 1]
    left, right = _layout(a, a_t), _layout(b, b_t)
    out = _layout(c, np.bool_(False))
    if m < _ROWS_TO_TRANSPOSE and b_t and not (a_t or add or paired):
        _multiply_by_dot_products(left, right, out, m, n, k)
    else:
        _multiply_panels(left, right, out, m, n, k, add, paired)


@leaf
def _pack_pair(low: Any, high: Any) -> Any:
    """Rounds the bits of two float32 to bfloat16, side by side."""
    u = np.uint32
    return u(u(high + u(0x8000)) & u(0xFFFF0000)) | u(u(low + u(0x8000)) >> u(16))


@leaf
def _fill_pairs(bits: np.ndarray, out: np.ndarray, along_rows: bool) -> None:
    rows, columns = bits.shape
    for i in range(len(out)):
        pairs, row_bytes = out[i], bits[i if along_rows else 2 * i]
        if along_rows:
            if columns % 2:
                pairs[-1] = _pack_pair(row_bytes[-1], np.uint32(0))
            for j in range(columns // 2):
                pairs[j] = _pack_pair(row_bytes[2 * j], row_bytes[2 * j + 1])
        else:
            below = bits[min(2 * i + 1, rows - 1)]
            mask = np.uint32(0xFFFFFFFF if 2 * i + 1 < rows else 0)
            for j in range(columns):
                pairs[j] = _pack_pair(row_bytes[j], np.uint32(below[j] & mask))


def _pack_bfloat16(matrix: np.ndarray, axis: int) -> np.ndarray:
    """Halves an axis, by holding two adjacent values as bfloat16 in each uint32."""
    if matrix.dtype == np.uint32:
        return matrix
    if not matrix.flags.c_contiguous:
        return _pack_bfloat16(matrix.T, 1 - axis).T
    rows, columns = matrix.shape
    shape = (rows, (columns + 1) // 2) if axis else ((rows + 1) // 2, columns)
    out = np.empty(shape, np.uint32)
    _fill_pairs(matrix.view(np.uint32), out, axis == 1)
    return out


def prepare_operand(b: np.ndarray, use_bfloat16: bool) -> np.ndarray:
    """Returns a right factor in the form that is fastest for many :func:`matmul`."""
    b = _pack_bfloat16(b, 0) if use_bfloat16 and HAS_BFLOAT16 else b
    if b.flags.c_contiguous:
        return b
    out = np.empty(b.shape, b.dtype)
    # Strips keep the transposition within the cache.
    for left in range(0, b.shape[1], 16):
        out[:, left : left + 16] = b[:, left : left + 16]
    return out


def matmul(
    a: np.ndarray,
    b: np.ndarray,
    add_to: np.ndarray | None = None,
    use_bfloat16: bool = False,
) -> np.ndarray:
    """Returns ``a @ b``, or adds it to ``add_to``.

    All are float32 and C-contiguous, but ``a`` and ``b`` may be transposes of such.
    ``use_bfloat16`` rounds the factors to bfloat16 where that is faster. Sums stay
    float32.
    """
    if paired := use_bfloat16 and HAS_BFLOAT16:
        a, b = (
            _pack_bfloat16(a, 1).view(np.float32),
            _pack_bfloat16(b, 0).view(np.float32),
        )
    shape = len(a), b.shape[1]
    out = np.empty(shape, np.float32) if add_to is None else add_to
    if a.shape[1] != len(b) or out.shape != shape:
        raise ValueError(f"Cannot multiply {a.shape} by {b.shape} into {out.shape}.")
    if not len(b):
        return np.zeros(shape, np.float32) if add_to is None else out
    a_t, b_t = not a.flags.c_contiguous, not b.flags.c_contiguous
    a, b = a.T if a_t else a, b.T if b_t else b
    multiply(a, a_t, b, b_t, out, add_to is not None, paired)
    return out


def matmul_for_training(
    a: np.ndarray,
    b: np.ndarray,
    add_to: np.ndarray | None = None,
    use_bfloat16: bool = False,
) -> np.ndarray:
    """Like :func:`matmul`, but through BLAS unless bfloat16 is in use."""
    if use_bfloat16 and HAS_BFLOAT16:
        return matmul(a, b, add_to, use_bfloat16)
    return a @ b if add_to is None else np.add(add_to, a @ b, out=add_to)
