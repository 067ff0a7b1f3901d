"""The Chinese restaurant franchise behind Pitman-Yor models (Teh 2006).

A row of ``seating`` is one n-gram, in two roles: a dish in the restaurant of its
history, and itself the restaurant of the n-grams that extend it. Callers find the
rows, in a trie or in a hash table, and put them in ``path``: ``path[0, k]`` is the
dish with ``k`` words of history, and ``path[1, k]`` is its restaurant.

Only the sizes of a dish's tables matter. Those of two or more customers are kept as
a linked histogram, largest first; the remaining tables have one customer each.
"""

from typing import NamedTuple

import numpy as np

from lwrnnlm_plugin.core.jit import leaf, native, sample_uniform

# Columns of `seating`: as a dish, then as a restaurant.
CUSTOMERS, TABLES, FIRST_BIN, TOTAL_CUSTOMERS, TOTAL_TABLES = range(5)
# Columns of `bins`. In row 0, COUNT is the number of rows allocated, and NEXT is the
# head of the free list.
SIZE, COUNT, NEXT = range(3)


class Franchise(NamedTuple):
    """All restaurants of one model.

    Attributes:
        seating: int32 rows, with at least the five columns named above.
        bins: The pool of histogram entries.
        discount: The discount for each length of history.
        strength: The strength for each length of history.
        base: The probability of each word under the uniform base distribution.
        path: Scratch for the rows of the current dish and its suffixes.
        path_probabilities: Scratch for the probabilities along ``path``.
    """

    seating: np.ndarray
    bins: np.ndarray
    discount: np.ndarray
    strength: np.ndarray
    base: float
    path: np.ndarray
    path_probabilities: np.ndarray


def create_franchise(
    seating: np.ndarray, order: int, vocab_size: int, token_count: int
) -> Franchise:
    """Returns empty restaurants for up to ``token_count`` customers at each order."""
    return Franchise(
        seating,
        np.zeros((order * token_count // 2 + 2, 3), np.int32),
        np.linspace(0.7, 0.9, order),
        np.ones(order),
        1 / (vocab_size - 1),
        np.zeros((2, order), np.int64),
        np.zeros(order),
    )


@native
def _copy_bins(franchise: Franchise, packed: np.ndarray) -> int:
    row_count = 0
    for dish in range(len(franchise.seating)):
        current = franchise.seating[dish, FIRST_BIN]
        if current:
            franchise.seating[dish, FIRST_BIN] = row_count + 1
        while current:
            row_count += 1
            packed[row_count, SIZE] = franchise.bins[current, SIZE]
            packed[row_count, COUNT] = franchise.bins[current, COUNT]
            current = franchise.bins[current, NEXT]
            packed[row_count, NEXT] = row_count + 1 if current else 0
    return row_count


def compact_bins(franchise: Franchise) -> None:
    """Moves each dish's histogram into consecutive rows, for memory locality."""
    packed = np.empty((franchise.bins[0, COUNT] + 1, 3), np.int32)
    row_count = _copy_bins(franchise, packed)
    packed[0] = 0, row_count, 0
    franchise.bins[: row_count + 1] = packed[: row_count + 1]


@leaf
def compute_predictive_probability(
    franchise: Franchise, depth: int, dish: int, restaurant: int, lower: float
) -> float:
    """Returns P(``dish`` | ``restaurant``), given lower-order probability ``lower``."""
    seating = franchise.seating
    discount = franchise.discount[depth]
    strength = franchise.strength[depth]
    discounted = seating[dish, CUSTOMERS] - discount * seating[dish, TABLES]
    backoff_count = strength + discount * seating[restaurant, TOTAL_TABLES]
    total = strength + seating[restaurant, TOTAL_CUSTOMERS]
    return (discounted + backoff_count * lower) / total


@leaf
def _remove_table(
    franchise: Franchise, dish: int, point: float, discount: float
) -> int:
    """Removes a table of ``dish`` from its histogram, and returns the table's size.

    It is the table that covers ``point``, if each has length ``size - discount``.
    """
    bins, previous, current = franchise.bins, 0, franchise.seating[dish, FIRST_BIN]
    table_count = 0
    while current:
        table_count += bins[current, COUNT]
        point -= bins[current, COUNT] * (bins[current, SIZE] - discount)
        # The second test keeps a rounding error from selecting a one-customer table
        # where there is none.
        if point < 0 or table_count == franchise.seating[dish, TABLES]:
            bins[current, COUNT] -= 1
            if bins[current, COUNT] == 0:
                if previous:
                    bins[previous, NEXT] = bins[current, NEXT]
                else:
                    franchise.seating[dish, FIRST_BIN] = bins[current, NEXT]
                bins[current, NEXT], bins[0, NEXT] = bins[0, NEXT], current
            return bins[current, SIZE]
        previous, current = current, bins[current, NEXT]
    return 1


@leaf
def _insert_table(franchise: Franchise, dish: int, size: int) -> None:
    """Adds a table of ``size`` customers, at least 2, to the dish's histogram."""
    bins, previous, current = franchise.bins, 0, franchise.seating[dish, FIRST_BIN]
    while current and bins[current, SIZE] > size:
        previous, current = current, bins[current, NEXT]
    if current and bins[current, SIZE] == size:
        bins[current, COUNT] += 1
        return
    new = bins[0, NEXT]
    if new:
        bins[0, NEXT] = bins[new, NEXT]
    else:
        bins[0, COUNT] += 1
        new = bins[0, COUNT]
    bins[new, SIZE], bins[new, COUNT], bins[new, NEXT] = size, 1, current
    if previous:
        bins[previous, NEXT] = new
    else:
        franchise.seating[dish, FIRST_BIN] = new


@leaf
def add_customer(franchise: Franchise, depth: int, rng: np.ndarray) -> None:
    """Seats a customer at ``path[:, depth]``. A new table adds one an order lower."""
    seating, path = franchise.seating, franchise.path
    probabilities = franchise.path_probabilities
    probabilities[0] = franchise.base
    for k in range(depth):
        probabilities[k + 1] = compute_predictive_probability(
            franchise, k, path[0, k], path[1, k], probabilities[k]
        )
    for k in range(depth, -1, -1):
        dish, restaurant, discount = path[0, k], path[1, k], franchise.discount[k]
        existing_mass = seating[dish, CUSTOMERS] - discount * seating[dish, TABLES]
        table_count = seating[restaurant, TOTAL_TABLES]
        new_mass = (franchise.strength[k] + discount * table_count) * probabilities[k]
        seating[dish, CUSTOMERS] += 1
        seating[restaurant, TOTAL_CUSTOMERS] += 1
        point = sample_uniform(rng) * (existing_mass + new_mass)
        if point < existing_mass:
            size = _remove_table(franchise, dish, point, discount)
            _insert_table(franchise, dish, size + 1)
            return
        seating[dish, TABLES] += 1
        seating[restaurant, TOTAL_TABLES] += 1


@leaf
def remove_customer(franchise: Franchise, depth: int, rng: np.ndarray) -> None:
    """Removes a random customer of ``path[:, depth]``, and any table left empty."""
    seating = franchise.seating
    for k in range(depth, -1, -1):
        dish, restaurant = franchise.path[0, k], franchise.path[1, k]
        point = sample_uniform(rng) * seating[dish, CUSTOMERS]
        size = _remove_table(franchise, dish, point, 0.0)
        seating[dish, CUSTOMERS] -= 1
        seating[restaurant, TOTAL_CUSTOMERS] -= 1
        if size > 1:
            if size > 2:
                _insert_table(franchise, dish, size - 1)
            return
        seating[dish, TABLES] -= 1
        seating[restaurant, TOTAL_TABLES] -= 1
