"""Counting, sorting and gathering by int32 keys, within a memory budget.

A randomly accessed array is processed one window at a time, with one pass over the
keys for each window. If everything fits in memory, there is only one window.
"""

from functools import partial

import numpy as np

from lwrnnlm_plugin.core.jit import make_read_only, native, prefetch
from lwrnnlm_plugin.core.jobs import get_worker_count
from lwrnnlm_plugin.core.memory import (
    IN_MEMORY,
    MemoryBudget,
    partition_groups,
    release_pages,
)

# The prefetch distance, in keys.
_LOOKAHEAD = 64


@native
def _count_window(keys: np.ndarray, counts: np.ndarray, low: int, high: int) -> None:
    for i in range(len(keys)):
        prefetch(counts, keys[min(i + _LOOKAHEAD, len(keys) - 1)])
        if low <= keys[i] < high:
            counts[keys[i]] += 1


def accumulate_counts(
    keys: np.ndarray, counts: np.ndarray, key_range: slice, budget: MemoryBudget
) -> None:
    """Adds one to ``counts[key]`` for each key, all of which lie in ``key_range``."""
    width = 4 * get_worker_count()
    for window in budget.windows(key_range.start, key_range.stop, width):
        for span in budget.partition_sequential(0, len(keys)):
            _count_window(keys[span], counts, window.start, window.stop)
            release_pages(keys[span])
        release_pages(counts[window])


def count_keys(keys: np.ndarray, size: int) -> np.ndarray:
    """Returns how often each number below ``size`` occurs."""
    counts = np.zeros(size, np.int32)
    _count_window(make_read_only(keys, np.int32), counts, 0, size)
    return counts


@native
def _scatter_indices(
    keys: np.ndarray,
    cursors: np.ndarray,
    low: int,
    high: int,
    indices: np.ndarray,
    offset: int,
) -> None:
    for i in range(len(keys)):
        prefetch(cursors, keys[min(i + _LOOKAHEAD, len(keys) - 1)])
        prefetch(indices, cursors[keys[min(i + _LOOKAHEAD // 2, len(keys) - 1)]])
        key = keys[i]
        if low <= key < high:
            indices[cursors[key]] = offset + i
            cursors[key] += 1


def argsort_by_counts(
    keys: np.ndarray, starts: np.ndarray, budget: MemoryBudget = IN_MEMORY
) -> np.ndarray:
    """Returns the stable argsort of ``keys``, given the row splits of their counts."""
    cursors, indices = starts.astype(np.int32), budget.zeros(int(starts[-1]))
    windows = budget.windows(0, len(indices), 8)
    for window in partition_groups(starts, slice(0, len(starts) - 1), windows):
        # One frequent key can fill many windows.
        low, high = window.start, window.stop
        is_large = starts[high] - starts[low] > 2 * windows[0].stop
        spans = (
            budget.partition_sequential(0, len(keys))
            if is_large
            else [slice(0, len(keys))]
        )
        for span in spans:
            _scatter_indices(keys[span], cursors, low, high, indices, span.start)
            release_pages(indices)
    return indices


@native
def _gather(
    values: np.ndarray,
    keys: np.ndarray,
    out: np.ndarray,
    low: int,
    high: int,
    first: int,
    end: int,
) -> None:
    for i in range(first, end):
        prefetch(values, keys[min(i + _LOOKAHEAD, end - 1)] - low)
        if low <= keys[i] < high:
            out[i] = values[keys[i] - low]


def gather_values(
    values: np.ndarray,
    keys: np.ndarray,
    first: int = 0,
    budget: MemoryBudget = IN_MEMORY,
) -> np.ndarray:
    """Returns ``values[keys - first]``, for values of four bytes each."""
    out, bits = budget.zeros(len(keys)), values.view(np.int32)
    for window in budget.windows(first, first + len(values)):
        window_values = bits[window.start - first : window.stop - first]
        gather_span = partial(
            _gather, window_values, keys, out, window.start, window.stop
        )
        budget.sweep(gather_span, budget.spans(0, len(keys)), (keys, out))
        release_pages(window_values)
    return out.view(values.dtype)
