"""The hash table in which a Gibbs chain keeps its changing counts.

A row is eight int32s, half a cache line: the five columns of a franchise's seating, the
n-gram's length, and a 64-bit hash as its key. Row 0 is the empty history, and word
``w`` is row ``1 + w``. One all-zero row follows, which represents every absent n-gram,
and then the open-addressed rows. Rows whose counts fall to zero stay until a rebuild.
"""

from typing import Any, NamedTuple

import numpy as np

from lwrnnlm_plugin.core.jit import hash_splitmix64, leaf, prefetch
from lwrnnlm_plugin.core.memory import allocate_zeros
from lwrnnlm_plugin.lm.ngram.restaurants import CUSTOMERS, TOTAL_CUSTOMERS

_WIDTH = 8
LENGTH = 5
_KEY = 3
_MAX_LOAD = 0.7


class CountTable(NamedTuple):
    """An open-addressed hash table of counts.

    Attributes:
        seating: The rows, as int32.
        as_uint64: The same memory, as uint64.
        empty_row: The index of the all-zero row.
        free_row_count: One element: how many more rows may be inserted.
    """

    seating: np.ndarray
    as_uint64: np.ndarray
    empty_row: int
    free_row_count: np.ndarray


def create_count_table(vocab_size: int, capacity: int) -> CountTable:
    """Returns an empty table into which ``capacity`` rows can be inserted."""
    row_count = vocab_size + 2 + int(capacity / _MAX_LOAD) + 1
    seating = allocate_zeros((row_count, _WIDTH), np.int32)
    seating[1 : 1 + vocab_size, LENGTH] = 1
    return CountTable(
        seating, seating.view(np.uint64), 1 + vocab_size, np.array([capacity])
    )


@leaf
def extend_key(key: Any, word: int) -> Any:
    """Returns the key of ``word`` followed by the n-gram of ``key``."""
    return hash_splitmix64(np.uint64(key) + np.uint64(word + 1)) | np.uint64(1)


@leaf
def _compute_home_row(table: CountTable, key: Any) -> Any:
    slot_count = np.uint64(len(table.seating) - table.empty_row - 1)
    slot = ((key >> np.uint64(32)) * slot_count) >> np.uint64(32)
    return table.empty_row + 1 + np.int64(slot)


@leaf
def prefetch_row(table: CountTable, key: Any) -> None:
    """Prefetches the first row that a lookup of ``key`` probes."""
    prefetch(table.seating, _compute_home_row(table, key) * _WIDTH)


@leaf
def _probe_key(table: CountTable, key: Any) -> int:
    row = _compute_home_row(table, key)
    while table.as_uint64[row, _KEY] != key and table.as_uint64[row, _KEY]:
        row = row + 1 if row + 1 < len(table.seating) else table.empty_row + 1
    return row


@leaf
def find_row(table: CountTable, key: Any) -> int:
    """Returns the row of ``key``, or ``table.empty_row``."""
    row = _probe_key(table, key)
    return row if table.as_uint64[row, _KEY] else table.empty_row


@leaf
def find_or_insert_row(table: CountTable, key: Any, length: int) -> int:
    """Returns the row of ``key``, which is inserted if it is absent."""
    row = _probe_key(table, key)
    if not table.as_uint64[row, _KEY]:
        table.as_uint64[row, _KEY], table.seating[row, LENGTH] = key, length
        table.free_row_count[0] -= 1
    return row


def extract_used_rows(table: CountTable) -> np.ndarray:
    """Returns the fixed rows, and the hashed rows that have a nonzero count."""
    seating = table.seating
    is_used = (seating[:, CUSTOMERS] > 0) | (seating[:, TOTAL_CUSTOMERS] > 0)
    is_used[: table.empty_row + 1] = True
    return seating[is_used]


@leaf
def _insert_rows(table: CountTable, used_rows: np.ndarray) -> None:
    for i in range(len(used_rows)):
        key = used_rows[i, _KEY]
        row = i if i <= table.empty_row else find_or_insert_row(table, key, 0)
        for column in range(_WIDTH // 2):
            table.as_uint64[row, column] = used_rows[i, column]


def rebuild_count_table(used_rows: np.ndarray, vocab_size: int) -> CountTable:
    """Builds a table with free capacity from :func:`extract_used_rows`' result."""
    table = create_count_table(vocab_size, 2 * len(used_rows) + 1000)
    _insert_rows(table, np.require(used_rows, requirements="W").view(np.uint64))
    return table
