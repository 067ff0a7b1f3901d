"""The last step of every estimator: normalized probabilities for each history."""

from functools import partial
from typing import Any

import numpy as np

from lwrnnlm_plugin.core.jit import native
from lwrnnlm_plugin.core.memory import IN_MEMORY, MemoryBudget, release_pages
from lwrnnlm_plugin.core.symbols import BOS
from lwrnnlm_plugin.lm.ngram.model import NgramModel
from lwrnnlm_plugin.lm.ngram.queries import compute_lower_order_logp
from lwrnnlm_plugin.lm.ngram.trie import PREFETCH_DISTANCE, ROOT, Trie, prefetch_suffix
from lwrnnlm_plugin.text.vocabulary import Vocabulary

# Unlisted masses below this are float32 rounding errors.
_MIN_MASS = 1e-9
# A back-off weight multiplies the rounding errors of the orders below it. Mass that
# would need a larger one stays with the history's own n-grams.
_MAX_BACKOFF_WEIGHT = 10.0


@native
def _add_lower_order(
    trie: Trie,
    discounted: np.ndarray,
    backoff_weights: np.ndarray,
    low: int,
    high: int,
    first: int,
    end: int,
) -> None:
    """Interpolates the children of ``first:end`` whose suffix is in ``low:high``."""
    for node in range(first, end):
        for child in range(trie.children[node], trie.children[node + 1]):
            prefetch_suffix(trie, discounted, child + PREFETCH_DISTANCE)
            suffix = trie.suffix[child]
            if low <= suffix < high:
                discounted[child] += backoff_weights[node] * discounted[suffix]


def _apply_log(values: np.ndarray, first: int, end: int) -> None:
    with np.errstate(divide="ignore"):
        np.log(values[first:end], out=values[first:end])


def build_interpolated_model(
    vocab: Vocabulary,
    trie: Trie,
    discounted: np.ndarray,
    backoff_weights: np.ndarray,
    settings: dict[str, Any],
    budget: MemoryBudget = IN_MEMORY,
) -> NgramModel:
    """Builds P(w | h) = discounted[h w] + backoff_weights[h] P(w | suffix of h).

    The base distribution is uniform, and ``trie`` lists every suffix of its n-grams.
    Both float32 arrays are overwritten, and become part of the model.
    """
    discounted[ROOT] = 1 / (len(vocab) - 1)
    interpolate = partial(_add_lower_order, trie, discounted, backoff_weights)
    for order in range(trie.order):
        nodes = trie.get_level(order)
        spans = budget.groups(trie.children, nodes)
        for window in budget.windows(nodes.start, nodes.stop):
            add = partial(interpolate, window.start, window.stop)
            budget.sweep(add, spans, (*trie, backoff_weights, discounted[nodes.stop :]))
            release_pages(discounted)
    discounted[1 + BOS] = 0
    discounted[ROOT] = backoff_weights[ROOT] = 1
    for values in discounted, backoff_weights:
        spans = budget.spans(0, len(values))
        budget.sweep(partial(_apply_log, values), spans, [values])
    return NgramModel(vocab, trie, discounted, backoff_weights, settings)


@native
def _compute_backoffs(trie: Trie, logp: np.ndarray, backoff: np.ndarray) -> None:
    """Sets each back-off weight to the ratio of unlisted masses at its two orders."""
    for node in range(1, len(backoff)):
        unlisted_mass = lower_mass = 1.0
        for child in range(trie.children[node], trie.children[node + 1]):
            prefetch_suffix(trie, logp, child + PREFETCH_DISTANCE)
            unlisted_mass -= np.exp(np.float64(logp[child]))
            lower_logp = compute_lower_order_logp(trie, logp, backoff, node, child)
            lower_mass -= np.exp(lower_logp)
        weight = max(unlisted_mass, _MIN_MASS) / max(lower_mass, _MIN_MASS)
        backoff[node] = np.log(min(weight, _MAX_BACKOFF_WEIGHT))
        if weight > _MAX_BACKOFF_WEIGHT or unlisted_mass < 0:
            backoff_mass = np.exp(backoff[node]) * max(lower_mass, 0.0)
            for child in range(trie.children[node], trie.children[node + 1]):
                logp[child] += np.log1p(-backoff_mass) - np.log1p(-unlisted_mass)


def build_normalized_model(
    vocab: Vocabulary, trie: Trie, logp: np.ndarray, settings: dict[str, Any]
) -> NgramModel:
    """Builds a model from its listed log probabilities, and computes its back-offs."""
    logp = np.array(logp, np.float32)
    unigrams = logp[1 : 1 + len(vocab)]
    unigrams -= np.log(np.exp(unigrams, dtype=np.float64).sum())
    backoff = np.zeros(len(trie.children) - 1, np.float32)
    _compute_backoffs(trie, logp, backoff)
    return NgramModel(vocab, trie, logp, backoff, settings)
