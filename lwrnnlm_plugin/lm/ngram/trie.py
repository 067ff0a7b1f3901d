"""The trie that stores a set of n-grams, and lookups in it."""

from typing import NamedTuple

import numpy as np

from lwrnnlm_plugin.core.counting_sort import accumulate_counts
from lwrnnlm_plugin.core.errors import check_range
from lwrnnlm_plugin.core.jit import leaf, native, prefetch, select_branchless
from lwrnnlm_plugin.core.jobs import run_spans
from lwrnnlm_plugin.core.memory import IN_MEMORY
from lwrnnlm_plugin.core.symbols import MAX_ITEMS

ROOT = 0
# The number of lookups that `find_children` interleaves.
BATCH_SIZE = 512
# How many nodes ahead of a sequential pass its values are prefetched.
PREFETCH_DISTANCE = 48


class Trie(NamedTuple):
    """N-grams as nodes of a prefix tree, sorted by order, then history, then word.

    Node 0 is the empty history, and word ``w`` is the unigram ``1 + w``. The arrays
    are int32.

    Attributes:
        levels: The n-grams of order ``n`` are nodes ``levels[n]`` up to
            ``levels[n + 1]``.
        word: Each node's last word.
        children: The n-grams that extend node ``i`` by one word are ``children[i]``
            up to ``children[i + 1]``. Only nodes below the top order are listed.
        suffix: The longest listed n-gram that is a proper suffix of each node.
    """

    levels: np.ndarray
    word: np.ndarray
    children: np.ndarray
    suffix: np.ndarray

    @property
    def order(self) -> int:
        """The length of the longest n-grams. Kernels cannot read this property."""
        return len(self.levels) - 2

    @property
    def ngram_counts(self) -> list[int]:
        """The number of n-grams of each order, from unigrams up."""
        return np.diff(self.levels[1:]).tolist()

    def get_level(self, order: int) -> slice:
        """Returns the nodes of one order."""
        return slice(int(self.levels[order]), int(self.levels[order + 1]))


def create_unigram_trie(vocab_size: int) -> Trie:
    """Returns a trie with ``vocab_size`` unigrams and no longer n-grams."""
    return Trie(
        np.array([0, 1, 1 + vocab_size], np.int32),
        np.arange(-1, vocab_size, dtype=np.int32).clip(0),
        np.array([1, 1 + vocab_size], np.int32),
        np.zeros(1 + vocab_size, np.int32),
    )


def append_order(
    trie: Trie, parents: np.ndarray, words: np.ndarray, suffix: np.ndarray | None = None
) -> Trie:
    """Returns a copy of ``trie`` with one more order.

    Args:
        trie: The lower orders.
        parents: The history of each new n-gram: a node of the top order.
        words: Their last words. The n-grams are distinct, and sorted by parent and then
            by word.
        suffix: Their suffix nodes, or None to look them up.
    """
    first, end = (int(node) for node in trie.levels[-2:])
    check_range("The number of n-grams", end + len(words), 0, MAX_ITEMS)

    def concatenate(old: np.ndarray, new: np.ndarray) -> np.ndarray:
        return np.concatenate([old, new], dtype=np.int32, casting="unsafe")

    result = Trie(
        concatenate(trie.levels, np.array([end + len(words)])),
        concatenate(trie.word, words),
        concatenate(trie.children, np.empty(end - first, np.int32)),
        concatenate(trie.suffix, parents),
    )
    link_top_order(result, suffix)
    return result


def link_top_order(trie: Trie, suffix: np.ndarray | None = None) -> None:
    """Fills in ``children`` and ``suffix`` for the top order, in place.

    Args:
        trie: A trie whose ``suffix`` holds the parent of each top-order node.
        suffix: The suffix nodes of the top order, or None to look them up.
    """
    first_history, first, end = trie.levels[-3:].tolist()
    child_ends, parents = trie.children[1:], trie.suffix[first:]
    child_ends[first_history:] = 0
    accumulate_counts(parents, child_ends, slice(first_history, first), IN_MEMORY)
    np.cumsum(child_ends[first_history - 1 :], out=child_ends[first_history - 1 :])

    def link_span(start: int, stop: int) -> None:
        _link_suffixes(trie, start, stop, create_lookup_batch())

    if suffix is None:
        run_spans(link_span, first, end)
    else:
        parents[:] = suffix


def compute_parents(trie: Trie) -> np.ndarray:
    """Returns the node of each n-gram's history. The root is its own parent."""
    child_counts = np.diff(trie.children)
    child_counts[ROOT] += 1
    return np.repeat(np.arange(len(child_counts), dtype=np.int32), child_counts)


def list_ngrams(trie: Trie, order: int) -> np.ndarray:
    """Returns the words of all n-grams of one order, as (n-grams, order)."""
    parents = compute_parents(trie)
    nodes = np.arange(trie.levels[order], trie.levels[order + 1])
    words = np.empty((len(nodes), order), np.int32)
    for column in reversed(range(order)):
        words[:, column], nodes = trie.word[nodes], parents[nodes]
    return words


@leaf
def find_child(trie: Trie, node: int, word: int) -> int:
    """Returns the node that extends ``node`` by ``word``, or -1."""
    if node == ROOT:
        return 1 + word
    index = trie.children[node]
    size = trie.children[node + 1] - index
    if size == 0:
        return -1
    while size > 1:
        half = size >> 1
        index += half * (trie.word[index + half] <= word)
        size -= half
    return index if trie.word[index] == word else -1


@leaf
def find_longest_ngram(
    trie: Trie, backoff: np.ndarray, node: int, word: int
) -> tuple[int, float]:
    """Finds the longest listed suffix of history ``node`` followed by ``word``.

    Returns:
        That n-gram's node, and the sum of the log back-off weights applied.
    """
    backoff_sum = 0.0
    while True:
        child = find_child(trie, node, word)
        if child >= 0:
            return child, backoff_sum
        backoff_sum += backoff[node]
        node = trie.suffix[node]


@leaf
def prefetch_suffix(trie: Trie, values: np.ndarray, node: int) -> None:
    """Prefetches ``values[trie.suffix[node]]``, with ``node`` clipped to the trie."""
    prefetch(values, trie.suffix[np.uint64(max(0, min(node, len(trie.suffix) - 1)))])


@leaf
def get_next_state(trie: Trie, node: int) -> int:
    """Returns the state after n-gram ``node``: itself, or its suffix at top order."""
    return node if node < len(trie.children) - 1 else trie.suffix[node]


class LookupBatch(NamedTuple):
    """The input and scratch arrays of :func:`find_children`.

    Attributes:
        nodes: The parent of each lookup, which the child replaces.
        words: The word of each lookup.
        sizes: The length of each binary search's remaining range.
        active_indices: The lookups whose binary search has not finished.
    """

    nodes: np.ndarray
    words: np.ndarray
    sizes: np.ndarray
    active_indices: np.ndarray


def create_lookup_batch() -> LookupBatch:
    """Allocates arrays for :data:`BATCH_SIZE` lookups. Each thread needs its own."""
    # With unsigned indices, Numba omits its check for negative ones.
    return LookupBatch(
        np.empty(BATCH_SIZE, np.int32), *np.empty((3, BATCH_SIZE), np.uint32)
    )


@leaf
def find_children(trie: Trie, batch: LookupBatch, count: int) -> None:
    """Replaces ``batch.nodes[:count]`` by their children, like :func:`find_child`.

    A node of -1 stays -1. The binary searches are interleaved and branchless, so that
    their cache misses overlap.
    """
    nodes, words, sizes, active_indices = batch
    active_count = np.uint32(0)
    for i in range(count):
        prefetch(trie.children, nodes[i])
    for i in range(count):
        node, word = nodes[i], np.int64(words[i])
        index = trie.children[np.uint32(max(node, 0))]
        # Siblings are distinct and sorted, so a child's offset is at most its word id.
        size = min(trie.children[np.uint32(max(node, 0) + 1)] - index, word + 1)
        size = select_branchless(node > ROOT, size, node == ROOT)
        nodes[i] = select_branchless(
            size > 0, index + select_branchless(node == ROOT, word, 0), 0
        )
        sizes[i] = size
        prefetch(trie.word, nodes[i] + (size >> 1))
        active_indices[active_count] = i
        active_count = np.uint32(active_count + (size > 1))
    while active_count:
        remaining_count = np.uint32(0)
        for j in range(active_count):
            i = active_indices[j]
            index, size, half = nodes[i], sizes[i], np.int64(sizes[i]) >> 1
            is_upper = trie.word[np.uint32(index + half)] <= words[i]
            index = index + select_branchless(is_upper, half, 0)
            size = size - half
            prefetch(trie.word, index + (size >> 1))
            nodes[i], sizes[i], active_indices[remaining_count] = index, size, i
            remaining_count = np.uint32(remaining_count + (size > 1))
        active_count = remaining_count
    for i in range(count):
        is_found = (sizes[i] > 0) & (trie.word[np.uint32(nodes[i])] == words[i])
        nodes[i] = select_branchless(is_found, nodes[i], -1)


@native
def _link_suffixes(trie: Trie, first: int, end: int, batch: LookupBatch) -> None:
    """Replaces the parents in ``trie.suffix[first:end]`` by the nodes' suffixes."""
    suffix = trie.suffix
    for start in range(first, end, BATCH_SIZE):
        count = min(BATCH_SIZE, end - start)
        for i in range(count):
            batch.nodes[i] = suffix[suffix[start + i]]
            batch.words[i] = trie.word[start + i]
        find_children(trie, batch, count)
        for i in range(count):
            suffix_node = batch.nodes[i]
            if suffix_node < 0:
                history = suffix[suffix[start + i]]
                while suffix_node < 0:
                    history = suffix[history]
                    suffix_node = find_child(trie, history, trie.word[start + i])
            suffix[start + i] = suffix_node
