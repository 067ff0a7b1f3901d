"""Entropy pruning to a number of n-grams (Stolcke 1998), with re-estimation."""

import numpy as np

from lwrnnlm_plugin.core.errors import LwrnnlmError
from lwrnnlm_plugin.core.jit import native
from lwrnnlm_plugin.core.progress import log
from lwrnnlm_plugin.lm.ngram.builder import add_missing_suffixes
from lwrnnlm_plugin.lm.ngram.model import NgramModel
from lwrnnlm_plugin.lm.ngram.normalization import build_normalized_model
from lwrnnlm_plugin.lm.ngram.occupancy import (
    compute_ngram_occupancy,
    compute_state_occupancy,
)
from lwrnnlm_plugin.lm.ngram.queries import NgramArrays
from lwrnnlm_plugin.lm.ngram.reestimation import reestimate_model
from lwrnnlm_plugin.lm.ngram.trie import (
    PREFETCH_DISTANCE,
    Trie,
    append_order,
    compute_parents,
    create_unigram_trie,
    prefetch_suffix,
)

_MIN_MASS = 1e-12


@native
def _compute_importance(
    arrays: NgramArrays, state_occupancy: np.ndarray, importance: np.ndarray
) -> None:
    """Fills zero-initialized ``importance`` with each n-gram's pruning loss.

    The loss is the relative entropy that removing the n-gram alone would cause. An
    n-gram is at least as important as any that starts or ends with it, so the top k
    always include their own prefixes and suffixes.
    """
    trie, logp, backoff = arrays.trie, arrays.logp, arrays.backoff
    for node in range(len(backoff) - 1, 0, -1):
        state_occupancy[trie.suffix[node]] += state_occupancy[node]
        first, end = trie.children[node], trie.children[node + 1]
        unlisted_mass = lower_mass = 1.0
        for child in range(first, end):
            prefetch_suffix(trie, logp, child - PREFETCH_DISTANCE)
            prefetch_suffix(trie, importance, child - PREFETCH_DISTANCE)
            unlisted_mass -= np.exp(logp[child])
            lower_mass -= np.exp(logp[trie.suffix[child]])
        unlisted_mass = max(unlisted_mass, _MIN_MASS)
        lower_mass = max(lower_mass, _MIN_MASS)
        for child in range(first, end):
            suffix = trie.suffix[child]
            p, q = np.exp(logp[child]), np.exp(logp[suffix])
            new_backoff = np.log((unlisted_mass + p) / (lower_mass + q))
            loss = p * (logp[child] - logp[suffix] - new_backoff)
            loss += unlisted_mass * (np.log(unlisted_mass / lower_mass) - new_backoff)
            value = max(importance[child], state_occupancy[node] * loss)
            importance[child] = value
            importance[node] = max(importance[node], value)
            importance[suffix] = max(importance[suffix], value)


@native
def _move_occupancy_to_suffixes(
    trie: Trie, keep: np.ndarray, occupancy: np.ndarray
) -> None:
    for node in range(len(keep) - 1, 0, -1):
        if not keep[node]:
            occupancy[trie.suffix[node]] += occupancy[node]


def _select_top_ngrams(
    importance: np.ndarray, unigram_count: int, max_ngrams: int
) -> np.ndarray:
    """Returns a mask of the root and ``max_ngrams`` n-grams. Ties favor low orders."""
    importance[: 1 + unigram_count] = np.inf
    threshold = np.partition(importance, -max_ngrams - 1)[-max_ngrams - 1]
    keep = importance > threshold
    keep[np.flatnonzero(importance == threshold)[: max_ngrams + 1 - keep.sum()]] = True
    return keep


def _prune_once(
    model: NgramModel, occupancy: np.ndarray, max_ngrams: int
) -> tuple[NgramModel, np.ndarray]:
    old_trie, vocab_size = model.trie, len(model.vocab)
    importance = np.zeros(len(model.logp), np.float32)
    _compute_importance(
        model.arrays, compute_state_occupancy(model, occupancy), importance
    )
    keep = _select_top_ngrams(importance, vocab_size, max_ngrams)
    _move_occupancy_to_suffixes(old_trie, keep, occupancy)
    node_map = np.cumsum(keep, dtype=np.int32) - 1
    trie, parents = create_unigram_trie(vocab_size), compute_parents(old_trie)
    for order in range(2, model.order + 1):
        level = old_trie.get_level(order)
        nodes = level.start + np.flatnonzero(keep[level])
        # KenLM loads no file of unigrams alone, so bigrams stay, even if empty.
        if len(nodes) or order == 2:
            words, suffix = old_trie.word[nodes], node_map[old_trie.suffix[nodes]]
            trie = append_order(trie, node_map[parents[nodes]], words, suffix)
    occupancy = occupancy[keep]
    pruned = build_normalized_model(model.vocab, trie, model.logp[keep], model.settings)
    return reestimate_model(pruned, occupancy), occupancy


def prune_ngram(model: NgramModel, max_ngrams: int) -> NgramModel:
    """Keeps at most ``max_ngrams`` n-grams, which include all unigrams."""
    if max_ngrams < len(model.vocab):
        raise LwrnnlmError(
            f"`max_ngrams` is {max_ngrams:,}, but the unigrams alone, which are never "
            f"pruned, are {len(model.vocab):,}. Raise it, or train with a smaller "
            "vocabulary."
        )
    if sum(model.counts) <= max_ngrams:
        log.info(
            "The model has %s n-grams, so none is pruned.", f"{sum(model.counts):,}"
        )
        return model
    model = add_missing_suffixes(model)
    occupancy = compute_ngram_occupancy(model)
    # Re-estimation changes the importance of the remaining n-grams, so prune in stages.
    while (count := sum(model.counts)) > max_ngrams:
        model, occupancy = _prune_once(model, occupancy, max(max_ngrams, count // 2))
    model.settings = {"pruned_to": max_ngrams, "source": model.settings}
    return model
