"""Kernels that query a back-off model: scores, samples and expectations."""

from typing import NamedTuple

import numpy as np

from lwrnnlm_plugin.core.jit import (
    leaf,
    native,
    prefetch,
    sample_uniform,
    select_branchless,
)
from lwrnnlm_plugin.core.symbols import EOS
from lwrnnlm_plugin.lm.ngram.trie import (
    BATCH_SIZE,
    ROOT,
    LookupBatch,
    Trie,
    find_child,
    find_children,
    find_longest_ngram,
    get_next_state,
)

# After this many rejected samples, a history is treated as having no back-off mass.
_MAX_REJECTIONS = 1000


class NgramArrays(NamedTuple):
    """The data of an :class:`NgramModel` as kernels take it, with its start state."""

    trie: Trie
    logp: np.ndarray
    backoff: np.ndarray
    start: int


@leaf
def score_word(arrays: NgramArrays, node: int, word: int) -> tuple[float, int]:
    """Returns the log probability of ``word`` in state ``node``, and the next state."""
    ngram, backoff_sum = find_longest_ngram(arrays.trie, arrays.backoff, node, word)
    return backoff_sum + arrays.logp[ngram], get_next_state(arrays.trie, ngram)


@leaf
def compute_lower_order_logp(
    trie: Trie, logp: np.ndarray, backoff: np.ndarray, node: int, child: int
) -> float:
    """Returns log P(``child``'s word | the suffix of its history ``node``)."""
    ngram, history = trie.suffix[child], trie.suffix[node]
    total = 0.0 + logp[ngram]
    while ngram < trie.children[history]:
        total += backoff[history]
        history = trie.suffix[history]
    return total


@native
def score_tokens(
    arrays: NgramArrays,
    tokens: np.ndarray,
    scores: np.ndarray,
    batch: LookupBatch,
    scratch: np.ndarray,
    backoff_sums: np.ndarray,
) -> None:
    """Fills ``scores`` for whole sentences, an order at a time for a batch of tokens.

    An n-gram is listed only if its history is, which is the (n - 1)-gram that ends one
    token earlier. So the lookups of one order are independent of each other.
    ``scratch`` has three rows and ``backoff_sums`` one, all as long as the batch. The
    rows hold each token's longest n-gram and its history, and for each order the
    history that is carried over to the next batch.
    """
    trie, backoff, nodes = arrays.trie, arrays.backoff, batch.nodes
    longest, histories, carried = scratch[0], scratch[1], scratch[2]
    for start in range(0, len(tokens), BATCH_SIZE):
        words = tokens[start : start + BATCH_SIZE]
        for i in range(len(words)):
            batch.words[i], backoff_sums[i] = words[i], 0
            nodes[i] = longest[i] = 1 + words[i]
        for order in range(2, len(trie.levels) - 1):
            initial = arrays.start if order == 2 else -1
            histories[0] = carried[order] if start else initial
            for i in range(len(words) - 1):
                histories[i + 1] = select_branchless(words[i] == EOS, initial, nodes[i])
            carried[order] = select_branchless(
                words[-1] == EOS, initial, nodes[len(words) - 1]
            )
            for i in range(len(words)):
                nodes[i] = histories[i]
            find_children(trie, batch, len(words))
            for i in range(len(words)):
                prefetch(backoff, select_branchless(nodes[i] < 0, histories[i], ROOT))
            for i in range(len(words)):
                is_missing = nodes[i] < 0
                is_backoff = is_missing & (histories[i] >= 0)
                weight = backoff[select_branchless(is_backoff, histories[i], ROOT)]
                backoff_sums[i] = (backoff_sums[i] + weight * is_backoff) * is_missing
                longest[i] = select_branchless(is_missing, longest[i], nodes[i])
        for i in range(len(words)):
            prefetch(arrays.logp, longest[i])
        for i in range(len(words)):
            scores[start + i] = backoff_sums[i] + arrays.logp[longest[i]]


@native
def score_words(
    arrays: NgramArrays,
    nodes: np.ndarray,
    words: np.ndarray,
    scores: np.ndarray,
    next_nodes: np.ndarray,
) -> None:
    """Fills ``scores`` and ``next_nodes`` by :func:`score_word` on each pair."""
    for i in range(len(words)):
        scores[i], next_nodes[i] = score_word(arrays, nodes[i], words[i])


@native
def accumulate_probabilities(arrays: NgramArrays, cumulative: np.ndarray) -> None:
    """Fills ``cumulative`` with running sums of probabilities among siblings."""
    children = arrays.trie.children
    for node in range(len(children) - 1):
        total = 0.0
        for child in range(children[node], children[node + 1]):
            total += np.exp(np.float64(arrays.logp[child]))
            cumulative[child] = total


@leaf
def find_upper_bound(values: np.ndarray, low: int, high: int, value: float) -> int:
    """Returns the first index in ``range(low, high)`` where ``values > value``.

    ``values`` is sorted. If no element is greater, the result is ``high - 1``.
    """
    high -= 1
    while low < high:
        middle = (low + high) >> 1
        if values[middle] > value:
            high = middle
        else:
            low = middle + 1
    return low


@leaf
def sample_word(
    trie: Trie, cumulative: np.ndarray, backoff_chain: np.ndarray, rng: np.ndarray
) -> int:
    """Samples a word after history ``backoff_chain[0]``; the rest of it is scratch.

    Back-off may yield only words that the longer history does not list. A listed word
    is rejected, and sampled again from the order just below the one that lists it.
    """
    depth = rejection_count = 0
    while True:
        node = backoff_chain[depth]
        low, high = trie.children[node], trie.children[node + 1]
        listed_mass = cumulative[high - 1] if high > low else 0.0
        value = sample_uniform(rng)
        if node == ROOT or (rejection_count > _MAX_REJECTIONS and listed_mass > 0):
            value *= listed_mass
        elif value >= listed_mass:
            depth += 1
            backoff_chain[depth] = trie.suffix[node]
            continue
        word = trie.word[find_upper_bound(cumulative, low, high, value)]
        while depth > 0 and find_child(trie, backoff_chain[depth - 1], word) < 0:
            depth -= 1
        if depth == 0:
            return word
        rejection_count += 1
        if rejection_count > _MAX_REJECTIONS:
            depth -= 1


@native
def sample_words(
    trie: Trie,
    cumulative: np.ndarray,
    nodes: np.ndarray,
    backoff_chain: np.ndarray,
    rng: np.ndarray,
) -> None:
    """Replaces each state in ``nodes`` by a word sampled in that state."""
    for i in range(len(nodes)):
        backoff_chain[0] = nodes[i]
        nodes[i] = sample_word(trie, cumulative, backoff_chain, rng)


@native
def compute_expectations(
    arrays: NgramArrays, values: np.ndarray, means: np.ndarray
) -> None:
    """Fills zero-initialized ``means`` with E[``values[next word]``] in each state."""
    trie, logp, backoff = arrays.trie, arrays.logp, arrays.backoff
    for node in range(len(backoff)):
        listed_sum = lower_order_sum = 0.0
        for child in range(trie.children[node], trie.children[node + 1]):
            value = values[trie.word[child]]
            listed_sum += value * np.exp(np.float64(logp[child]))
            if node != ROOT:
                lower_logp = compute_lower_order_logp(trie, logp, backoff, node, child)
                lower_order_sum += value * np.exp(lower_logp)
        unlisted_sum = max(means[trie.suffix[node]] - lower_order_sum, 0.0)
        means[node] = listed_sum + np.exp(np.float64(backoff[node])) * unlisted_sum
