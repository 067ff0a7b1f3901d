"""Interpolated modified Kneser-Ney smoothing (Chen and Goodman 1998)."""

from functools import partial

import numpy as np

from lwrnnlm_plugin.core.counting_sort import accumulate_counts
from lwrnnlm_plugin.core.jit import native
from lwrnnlm_plugin.core.jobs import run_threads
from lwrnnlm_plugin.core.memory import MemoryBudget, release_pages
from lwrnnlm_plugin.core.progress import log
from lwrnnlm_plugin.lm.ngram.counting import NgramCounts
from lwrnnlm_plugin.lm.ngram.model import NgramModel
from lwrnnlm_plugin.lm.ngram.normalization import build_interpolated_model
from lwrnnlm_plugin.text.vocabulary import Vocabulary

_FALLBACK_DISCOUNTS = (0.5, 1.0, 1.5)


@native
def _count_above_thresholds(counts: np.ndarray, totals: np.ndarray) -> None:
    """Adds the number of ``counts`` greater than ``i`` to each ``totals[i]``."""
    for threshold in range(len(totals)):
        total = 0
        for i in range(len(counts)):
            total += counts[i] > threshold
        totals[threshold] += total


def _compute_adjusted_counts(
    counts: NgramCounts, order: int, budget: MemoryBudget
) -> list[int]:
    """Turns an order's counts into continuation counts, in place.

    The top order, and n-grams that start with ``<s>``, keep their raw counts.

    Returns:
        The counts of counts: how many n-grams have count 0, 1, 2, 3, 4 and more.
    """
    trie, nodes = counts.trie, counts.trie.get_level(order)
    if order < trie.order:
        accumulate_counts(
            trie.suffix[trie.get_level(order + 1)], counts.direct, nodes, budget
        )
    totals = np.zeros(5, np.int64)
    for span in budget.partition_sequential(nodes.start, nodes.stop):
        _count_above_thresholds(counts.direct[span], totals)
        release_pages(counts.direct[span])
    return (-np.diff(totals, prepend=nodes.stop - nodes.start, append=0)).tolist()


def _estimate_discounts(n: list[int], order: int) -> tuple[float, ...]:
    """Returns D1, D2 and D3+, where ``n[k]`` n-grams have count ``k``."""
    if all(n[1:4]):
        y = n[1] / (n[1] + 2 * n[2])
        estimates = tuple(k - (k + 1) * y * n[k + 1] / n[k] for k in (1, 2, 3))
        if all(0 < value <= k for k, value in enumerate(estimates, 1)):
            return estimates
    if any(n):
        log.info(
            "The %d-grams have too few rare counts to estimate discounts from, as in "
            'tiny or sampled text; using %s. `smoothing="hpy"` needs no such counts.',
            order,
            _FALLBACK_DISCOUNTS,
        )
    return _FALLBACK_DISCOUNTS


@native
def _apply_discounts(
    children: np.ndarray,
    counts: np.ndarray,
    discounts: np.ndarray,
    discounted: np.ndarray,
    backoff_weights: np.ndarray,
    first: int,
    end: int,
) -> None:
    for node in range(first, end):
        total, discount_sum = 0, 0.0
        for child in range(children[node], children[node + 1]):
            total += counts[child]
            discount_sum += discounts[min(counts[child], 3)]
        backoff_weights[node] = discount_sum / total if total else 1.0
        for child in range(children[node], children[node + 1]):
            count = counts[child]
            discounted[child] = (count - discounts[min(count, 3)]) / total


def estimate_kneser_ney(
    vocab: Vocabulary, counts: NgramCounts, budget: MemoryBudget
) -> NgramModel:
    """Estimates the model, with the discounts that KenLM's ``lmplz`` would use.

    The probabilities overwrite ``counts.direct``.
    """
    trie, orders = counts.trie, range(1, counts.trie.order + 1)
    counts_of_counts = run_threads(
        lambda order: _compute_adjusted_counts(counts, order, budget), orders
    )
    discounts = [
        _estimate_discounts(n, order) for order, n in enumerate(counts_of_counts, 1)
    ]
    discounted = counts.direct.view(np.float32)
    backoff_weights = budget.zeros(len(trie.children) - 1, np.float32)
    for order, order_discounts in enumerate(discounts):
        by_count = np.array([0, *order_discounts])
        arrays = trie.children, counts.direct, by_count, discounted, backoff_weights
        spans = budget.groups(trie.children, trie.get_level(order))
        budget.sweep(partial(_apply_discounts, *arrays), spans, arrays)
    settings = {"smoothing": "mkn", "discounts": discounts}
    return build_interpolated_model(
        vocab, trie, discounted, backoff_weights, settings, budget
    )
