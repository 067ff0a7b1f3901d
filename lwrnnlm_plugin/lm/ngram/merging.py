"""Static mixing of several back-off models into one (Stolcke 2002)."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from lwrnnlm_plugin.core.jit import native
from lwrnnlm_plugin.core.jobs import run_spans
from lwrnnlm_plugin.core.progress import track_progress
from lwrnnlm_plugin.lm.ngram.model import NgramModel
from lwrnnlm_plugin.lm.ngram.normalization import build_normalized_model
from lwrnnlm_plugin.lm.ngram.queries import NgramArrays, score_word
from lwrnnlm_plugin.lm.ngram.trie import (
    ROOT,
    Trie,
    append_order,
    compute_parents,
    create_unigram_trie,
)


def compute_trie_union(tries: Sequence[Trie]) -> Trie:
    """Returns the n-grams that any of the tries lists. They share a vocabulary."""
    vocab_size = int(tries[0].levels[2]) - 1
    result = create_unigram_trie(vocab_size)
    parents = [compute_parents(trie) for trie in tries]
    # For each trie, the result's nodes for its n-grams of the previous order.
    node_maps = [np.arange(1, 1 + vocab_size)] * len(tries)
    for order in range(2, max(trie.order for trie in tries) + 1):
        keys = [np.empty(0, np.int64)] * len(tries)
        for i, trie in enumerate(tries):
            if order <= trie.order:
                nodes = trie.get_level(order)
                histories = node_maps[i][parents[i][nodes] - trie.levels[order - 1]]
                keys[i] = histories * vocab_size + trie.word[nodes]
        # A stable sort merges runs that are sorted already.
        merged = np.sort(np.concatenate(keys), kind="stable")
        merged = merged[np.diff(merged, prepend=-1) > 0]
        node_maps = [
            len(result.word) + np.searchsorted(merged, trie_keys) for trie_keys in keys
        ]
        result = append_order(result, *np.divmod(merged, vocab_size))
    return result


@native
def _accumulate_probabilities(
    arrays: NgramArrays,
    weight: float,
    trie: Trie,
    states: np.ndarray,
    probabilities: np.ndarray,
    first: int,
    end: int,
) -> None:
    """Adds a model's weighted probabilities for the children of ``first`` to ``end``.

    ``states`` holds the model's own state for each history of ``trie``. The states of
    the children are filled in too.
    """
    for node in range(first, end):
        for child in range(trie.children[node], trie.children[node + 1]):
            logp, next_state = score_word(arrays, states[node], trie.word[child])
            probabilities[child] += weight * np.exp(logp)
            if child < len(states):
                states[child] = next_state


def merge_ngram_models(models: Sequence[NgramModel], weights: np.ndarray) -> NgramModel:
    """Interpolates exactly on every listed n-gram, and recomputes the back-offs."""
    trie = compute_trie_union([model.trie for model in models])
    probabilities = np.zeros(len(trie.word))
    states = np.full(len(trie.children) - 1, ROOT, np.int32)
    probabilities[ROOT] = 1
    for model, weight in zip(
        track_progress(models, "Mixing", "model"), weights, strict=True
    ):
        add = partial(
            _accumulate_probabilities, model.arrays, weight, trie, states, probabilities
        )
        for first, end in pairwise(trie.levels[:-1].tolist()):
            run_spans(add, first, end)
    with np.errstate(divide="ignore"):
        logp = np.log(probabilities, out=probabilities)
    return build_normalized_model(
        models[0].vocab, trie, logp, {"weights": weights.tolist()}
    )
