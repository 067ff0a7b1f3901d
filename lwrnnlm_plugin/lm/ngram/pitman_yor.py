"""Hierarchical Pitman-Yor smoothing, by Gibbs sampling over a fixed set of n-grams."""

import numpy as np

from lwrnnlm_plugin.core.errors import check_range
from lwrnnlm_plugin.core.jit import create_kernel_rng, native, prefetch
from lwrnnlm_plugin.core.memory import allocate_zeros
from lwrnnlm_plugin.core.progress import track_progress
from lwrnnlm_plugin.lm.ngram.counting import NgramCounts
from lwrnnlm_plugin.lm.ngram.hyperparameters import resample_hyperparameters
from lwrnnlm_plugin.lm.ngram.model import NgramModel
from lwrnnlm_plugin.lm.ngram.normalization import build_interpolated_model
from lwrnnlm_plugin.lm.ngram.restaurants import (
    CUSTOMERS,
    FIRST_BIN,
    TABLES,
    TOTAL_CUSTOMERS,
    TOTAL_TABLES,
    Franchise,
    add_customer,
    compact_bins,
    create_franchise,
    remove_customer,
)
from lwrnnlm_plugin.lm.ngram.trie import PREFETCH_DISTANCE
from lwrnnlm_plugin.text.vocabulary import Vocabulary

# Reseating costs more the more customers a dish has, and matters least for such dishes.
# So a sweep reseats at most this many random customers of one dish.
_MAX_RESEATINGS = 1000


@native
def _run_sweep(
    franchise: Franchise, counts: NgramCounts, is_initial: bool, rng: np.ndarray
) -> None:
    """Seats all customers if ``is_initial``, and otherwise reseats them.

    Iterating over n-grams instead of tokens keeps the rows in cache, and skips every
    dish with one customer, whose seating cannot change.
    """
    trie, direct, seating = counts.trie, counts.direct, franchise.seating
    for depth in range(len(franchise.discount) - 1, -1, -1):
        for node in range(trie.levels[depth], trie.levels[depth + 1]):
            for child in range(trie.children[node], trie.children[node + 1]):
                last_node = len(trie.suffix) - 1
                near = trie.suffix[min(child + PREFETCH_DISTANCE // 2, last_node)]
                far = trie.suffix[min(child + PREFETCH_DISTANCE, last_node)]
                prefetch(seating, 5 * far)
                prefetch(franchise.bins, 3 * seating[near, FIRST_BIN])
                count = direct[child] if is_initial else seating[child, CUSTOMERS]
                if count <= (0 if is_initial else 1):
                    continue
                dish, restaurant = child, node
                for k in range(depth, -1, -1):
                    franchise.path[0, k], franchise.path[1, k] = dish, restaurant
                    dish, restaurant = trie.suffix[dish], trie.suffix[restaurant]
                for _ in range(count if is_initial else min(count, _MAX_RESEATINGS)):
                    if not is_initial:
                        remove_customer(franchise, depth, rng)
                    add_customer(franchise, depth, rng)


@native
def _add_sample(
    franchise: Franchise,
    counts: NgramCounts,
    weight: float,
    discounted: np.ndarray,
    backoff_weights: np.ndarray,
) -> None:
    """Adds the current interpolation coefficients, times ``weight``."""
    seating, trie = franchise.seating, counts.trie
    for depth in range(len(franchise.discount)):
        discount, strength = franchise.discount[depth], franchise.strength[depth]
        for node in range(trie.levels[depth], trie.levels[depth + 1]):
            scale = weight / (strength + seating[node, TOTAL_CUSTOMERS])
            backoff_count = strength + discount * seating[node, TOTAL_TABLES]
            backoff_weights[node] += scale * backoff_count
            if len(counts.unlisted):
                backoff_weights[node] += scale * (1 - discount) * counts.unlisted[node]
            for child in range(trie.children[node], trie.children[node + 1]):
                count = seating[child, CUSTOMERS] - discount * seating[child, TABLES]
                discounted[child] += scale * count


def estimate_pitman_yor(
    vocab: Vocabulary,
    counts: NgramCounts,
    burn_in: int,
    samples: int,
    rng: np.random.Generator,
) -> NgramModel:
    """Estimates the model from ``samples`` sweeps that follow ``burn_in`` others.

    Each restaurant's interpolation coefficients are averaged, so the result is again
    one interpolated model, normalized exactly.
    """
    check_range("`burn_in`", burn_in, 0)
    check_range("`samples`", samples, 1)
    trie, order = counts.trie, counts.trie.order
    seating = allocate_zeros((len(trie.word), 5), np.int32)
    # An unlisted n-gram is a one-customer table, whose mass goes to the lower order.
    for column in (TOTAL_CUSTOMERS, TOTAL_TABLES):
        seating[: len(counts.unlisted), column] = counts.unlisted
    franchise = create_franchise(seating, order, len(vocab), int(counts.direct.sum()))
    orders = np.repeat(np.arange(order + 1, dtype=np.int8), np.diff(trie.levels))
    discounted = np.zeros(len(seating), np.float32)
    backoff_weights = np.zeros(len(trie.children) - 1, np.float32)
    kernel_rng = create_kernel_rng(rng)
    _run_sweep(franchise, counts, True, kernel_rng)
    for sweep in track_progress(range(burn_in + samples), "Pitman-Yor", "sweep"):
        compact_bins(franchise)
        resample_hyperparameters(franchise, orders, rng)
        _run_sweep(franchise, counts, False, kernel_rng)
        if sweep >= burn_in:
            _add_sample(franchise, counts, 1 / samples, discounted, backoff_weights)
    settings = {
        "smoothing": "hpy",
        "burn_in": burn_in,
        "samples": samples,
        "discounts": franchise.discount.tolist(),
        "strengths": franchise.strength.tolist(),
    }
    return build_interpolated_model(vocab, trie, discounted, backoff_weights, settings)
