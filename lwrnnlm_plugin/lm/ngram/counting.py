"""Counting the n-grams of a text, with two linear passes for each order.

Text positions are kept sorted by the n-gram that starts there. A stable bucket sort on
the word before each position sorts them by (n + 1)-gram, and also yields the suffix of
each. Each thread takes one partition of the n-grams: the first pass counts what each
partition adds to each bucket, and the second pass scatters it.
"""

from collections import deque
from functools import partial
from typing import NamedTuple

import numpy as np

from lwrnnlm_plugin.core.arrays import compute_row_splits
from lwrnnlm_plugin.core.counting_sort import (
    argsort_by_counts,
    count_keys,
    gather_values,
)
from lwrnnlm_plugin.core.errors import check_range
from lwrnnlm_plugin.core.jit import native, prefetch, select_branchless
from lwrnnlm_plugin.core.jobs import get_worker_count, run_threads
from lwrnnlm_plugin.core.memory import MemoryBudget, partition_groups, release_pages
from lwrnnlm_plugin.core.symbols import BOS, EOS, MAX_ITEMS, MAX_ORDER
from lwrnnlm_plugin.lm.ngram.queries import find_upper_bound
from lwrnnlm_plugin.lm.ngram.trie import Trie
from lwrnnlm_plugin.text.corpus import Corpus

# Columns of a partition's buckets: the last n-gram and position added to the bucket,
# and its numbers of positions and n-grams, which later become write offsets.
_LAST_NODE, _LAST_POSITION, _POSITIONS, _NGRAMS = range(4)
# A partition has a bucket for each word, so it pays off only for a much longer text.
_MIN_TOKENS_PER_BUCKET = 16
_PREFETCH_DISTANCE = 32


class NgramCounts(NamedTuple):
    """The n-grams of a text.

    Attributes:
        trie: The n-grams that occur, and every word of the vocabulary.
        direct: How often each n-gram is the longest listed one that ends at a token. If
            all are listed, it is nonzero only at the top order and after ``<s>``.
        unlisted: For each history, the number of singleton extensions that are not
            listed. It is empty if all are listed.
    """

    trie: Trie
    direct: np.ndarray
    unlisted: np.ndarray


class _SortedNgrams(NamedTuple):
    """The n-grams of one order, numbered from 0.

    Attributes:
        positions: Where they start in the text. Unused if they start with ``<s>``.
        starts: N-gram ``i`` occurs at ``positions[starts[i] : starts[i + 1]]``.
        suffix: Their suffixes, as nodes of the trie.
        word_offsets: Those that start with word ``w`` are numbered from
            ``word_offsets[w]`` up to ``word_offsets[w + 1]``.
    """

    positions: np.ndarray
    starts: np.ndarray
    suffix: np.ndarray
    word_offsets: np.ndarray


def insert_sentence_starts(corpus: Corpus) -> np.ndarray:
    """Returns the tokens with ``<s>`` before each sentence."""
    return np.insert(corpus.tokens, corpus.offsets[:-1], BOS)


@native
def _count_buckets(
    tokens: np.ndarray,
    old: _SortedNgrams,
    previous_words: np.ndarray,
    singletons: np.ndarray,
    buckets: np.ndarray,
    node: int,
    first: int,
    end: int,
) -> None:
    """Fills ``previous_words[first:end]``, and counts the contents of each bucket.

    Unless ``singletons`` is empty, a word that precedes an n-gram only once is stored
    as its bitwise complement, and is counted in ``singletons`` instead of its bucket.
    """
    for i in range(first, end):
        prefetch(tokens, old.positions[min(i + 2 * _PREFETCH_DISTANCE, end - 1)] - 1)
        node += i == old.starts[node + 1]
        while i == old.starts[node + 1]:
            node += 1
        # Position 0 wraps around to the last token, which is a sentence end.
        word = tokens[old.positions[i] - 1]
        word = previous_words[i] = select_branchless(word == EOS, BOS, word)
        bucket = buckets[np.uint32(word)]
        is_new_ngram = bucket[_LAST_NODE] != node
        bucket[_LAST_NODE] = node
        if not len(singletons):
            bucket[_POSITIONS] += 1
            bucket[_NGRAMS] += is_new_ngram
        elif is_new_ngram:
            previous_words[i], bucket[_LAST_POSITION] = ~word, i
            singletons[node] += 1
        else:
            is_second = bucket[_LAST_POSITION] >= 0
            first_index = select_branchless(is_second, bucket[_LAST_POSITION], i)
            previous_words[first_index] = word
            bucket[_LAST_POSITION] = -1
            singletons[node] -= is_second
            bucket[_POSITIONS] += 1 + is_second
            bucket[_NGRAMS] += is_second


@native
def _fill_buckets(
    old: _SortedNgrams,
    previous_words: np.ndarray,
    first_node: int,
    new: _SortedNgrams,
    low: int,
    high: int,
    buckets: np.ndarray,
    node: int,
    first: int,
    end: int,
) -> None:
    """Fills the buckets of the words from ``low`` to ``high``."""
    for i in range(first, end):
        prefetch(buckets, 4 * previous_words[min(i + 2 * _PREFETCH_DISTANCE, end - 1)])
        upcoming_word = previous_words[min(i + _PREFETCH_DISTANCE, end - 1)]
        upcoming = buckets[np.uint32(max(upcoming_word, 0))]
        prefetch(new.starts, upcoming[_NGRAMS] + 1)
        prefetch(new.suffix, upcoming[_NGRAMS])
        target = select_branchless(len(new.positions) > 0, upcoming[_POSITIONS], 0)
        prefetch(new.positions, target)
        node += i == old.starts[node + 1]
        while i == old.starts[node + 1]:
            node += 1
        if low <= previous_words[i] < high:
            bucket = buckets[np.uint32(previous_words[i])]
            offset = bucket[_POSITIONS]
            ngram_count = np.uint32(bucket[_NGRAMS] + (bucket[_LAST_NODE] != node))
            bucket[_LAST_NODE] = node
            bucket[_POSITIONS] = offset + 1
            bucket[_NGRAMS] = ngram_count
            new.starts[ngram_count] = offset + 1
            new.suffix[ngram_count - 1] = first_node + node
            if len(new.positions):
                new.positions[np.uint32(offset)] = old.positions[i] - 1


def _run_partitions(
    old: _SortedNgrams,
    partitions: list[slice],
    buckets: np.ndarray,
    budget: MemoryBudget,
    function: partial[None],
    *arrays: np.ndarray,
) -> None:
    """Runs one pass in threads, and releases the pages of ``arrays`` as it goes."""

    def run_partition(partition: int) -> None:
        nodes = partitions[partition]
        for span in budget.partition_sequential(
            old.starts[nodes.start], old.starts[nodes.stop]
        ):
            node = old.starts.searchsorted(np.int32(span.start), "right") - 1
            function(buckets[partition], node, span.start, span.stop)
            release_pages(*old, *arrays)

    buckets[:, :, _LAST_NODE] = -1
    deque(run_threads(run_partition, range(len(partitions))), maxlen=0)


def _extend_left(
    tokens: np.ndarray,
    old: _SortedNgrams,
    first_node: int,
    singletons: np.ndarray,
    is_top_order: bool,
    budget: MemoryBudget,
) -> _SortedNgrams:
    """Returns the (n + 1)-grams, given n-grams whose nodes start at ``first_node``."""
    vocab_size = len(old.word_offsets) - 1
    nodes = slice(old.word_offsets[BOS + 1], len(old.suffix))
    max_threads = len(tokens) // (_MIN_TOKENS_PER_BUCKET * vocab_size)
    thread_count = max(1, min(get_worker_count(), max_threads))
    first, end = old.starts[nodes.start], old.starts[-1]
    edges = np.linspace(first, end, thread_count + 1, dtype=int)[:-1]
    spans = [slice(edge, None) for edge in edges]
    partitions = partition_groups(old.starts, nodes, spans)
    buckets = np.zeros((len(partitions), vocab_size, 4), np.int32)
    previous_words = budget.zeros(len(old.positions))
    run = partial(_run_partitions, old, partitions, buckets, budget)
    count_buckets = partial(_count_buckets, tokens, old, previous_words, singletons)
    run(count_buckets, previous_words, singletons)
    offsets = []
    for sizes in buckets[:, :, _POSITIONS], buckets[:, :, _NGRAMS]:
        offsets.append(compute_row_splits(sizes.sum(axis=0)))
        sizes[:] = offsets[-1][:-1] + sizes.cumsum(axis=0) - sizes
    position_offsets, word_offsets = offsets
    node_count = first_node + nodes.stop + int(word_offsets[-1])
    check_range("The number of n-grams", node_count, 0, MAX_ITEMS)
    new = _SortedNgrams(
        budget.zeros(0 if is_top_order else int(position_offsets[-1])),
        budget.zeros(int(word_offsets[-1]) + 1),
        budget.zeros(int(word_offsets[-1])),
        word_offsets,
    )
    windows = budget.windows(0, position_offsets[-1], 16)
    for words in partition_groups(position_offsets, slice(0, vocab_size), windows):
        # The bucket of one frequent word can span many windows.
        size = position_offsets[words.stop] - position_offsets[words.start]
        outputs = new[:3] if size > 2 * windows[0].stop else ()
        fill_buckets = partial(
            _fill_buckets, old, previous_words, first_node, new, words.start, words.stop
        )
        run(fill_buckets, previous_words, *outputs)
        release_pages(*new)
    return new


@native
def _compute_child_ends(
    old: _SortedNgrams,
    new: _SortedNgrams,
    child_ends: np.ndarray,
    first_new: int,
    first: int,
    end: int,
) -> None:
    """Computes ``child_ends[first:end]`` of ``old`` from those of their suffixes.

    Among n-grams with the same first word, both orders are sorted by suffix.
    """
    word = find_upper_bound(old.word_offsets, 0, len(old.word_offsets), first) - 1
    while first < end:
        node, stop = first, min(end, old.word_offsets[word + 1])
        child, child_stop = new.word_offsets[word], new.word_offsets[word + 1]
        if node < stop and node > old.word_offsets[word]:
            child = find_upper_bound(
                new.suffix, child, child_stop + 1, child_ends[node] - 1
            )
        while node < stop and child < child_stop:
            limit = child_ends[node]
            is_child = new.suffix[child] < limit
            child_ends[node] = select_branchless(is_child, limit, first_new + child)
            child, node = child + is_child, node + (not is_child)
        while node < stop:
            child_ends[node] = first_new + child_stop
            node += 1
        first, word = stop, word + 1


@native
def _subtract_offsets(
    starts: np.ndarray, counts: np.ndarray, first: int, end: int
) -> None:
    for i in range(first, end):
        counts[i] = starts[i + 1] - starts[i]


def _fill_counts(
    counts: np.ndarray, ngrams: _SortedNgrams, stop: int, budget: MemoryBudget
) -> None:
    arrays = ngrams.starts, counts
    budget.sweep(partial(_subtract_offsets, *arrays), budget.spans(0, stop), arrays)


def _count_unlisted_extensions(
    old: _SortedNgrams, new: _SortedNgrams, words: np.ndarray, child_ends: np.ndarray
) -> np.ndarray:
    """Counts the occurrences of each n-gram of ``old`` that extend to no listed one."""
    listed = np.diff(new.starts[child_ends], prepend=np.int32(0))
    return np.diff(old.starts) * (words != EOS) - listed


def count_ngrams(
    corpus: Corpus,
    order: int,
    max_singleton_order: int = MAX_ORDER,
    budget: MemoryBudget | None = None,
) -> NgramCounts:
    """Counts n-grams up to ``order``. None crosses a sentence end.

    N-grams longer than ``max_singleton_order`` that occur only once are not listed.
    """
    check_range("`order`", order, 1, MAX_ORDER)
    budget, vocab_size = budget or MemoryBudget.within(), len(corpus.vocab)
    tokens = np.ascontiguousarray(corpus.tokens)
    word_counts = count_keys(tokens, vocab_size)
    word_counts[BOS] = word_counts[EOS]
    starts = compute_row_splits(word_counts)
    words = np.arange(vocab_size + 1, dtype=np.int32)
    root = np.zeros(1, np.int32)
    old = _SortedNgrams(
        argsort_by_counts(tokens, starts, budget), starts, words[1:] * 0, words
    )
    levels = [0, 1, 1 + vocab_size]
    word = [root, words[:-1]]
    suffix = [root, old.suffix]
    children, direct = [root + 1, root + 1 + vocab_size], [root]
    unlisted = {}
    for n in range(1, order):
        omits_singletons = n >= max_singleton_order
        direct.append(budget.zeros(len(old.suffix)))
        singletons = direct[-1] if omits_singletons else root[:0]
        new = _extend_left(tokens, old, levels[n], singletons, n + 1 == order, budget)
        old = old._replace(positions=root[:0])
        _fill_counts(direct[-1], old, int(old.word_offsets[BOS + 1]), budget)
        child_ends = gather_values(children[-1], old.suffix, levels[n - 1], budget)
        link = partial(_compute_child_ends, old, new, child_ends, levels[n + 1])
        spans = budget.groups(old.starts, slice(0, len(child_ends)))
        budget.sweep(link, spans, (*new, child_ends))
        if omits_singletons:
            unlisted[levels[n]] = _count_unlisted_extensions(
                old, new, word[-1], child_ends - levels[n + 1]
            )
        word.append(gather_values(word[-1], new.suffix, levels[n], budget))
        levels.append(levels[-1] + len(new.suffix))
        children.append(child_ends)
        suffix.append(new.suffix)
        old = new
    direct.append(budget.zeros(len(old.suffix)))
    _fill_counts(direct[-1], old, len(old.suffix), budget)
    direct[1][BOS] = 0
    old = new = None  # type: ignore[assignment]
    arrays = [budget.joined(pieces) for pieces in (direct, word, children, suffix)]
    unlisted_counts = np.zeros(levels[-2] if unlisted else 0, np.int32)
    for first, values in unlisted.items():
        unlisted_counts[first : first + len(values)] = values
    trie = Trie(np.array(levels, np.int32), *arrays[1:])
    return NgramCounts(trie, arrays[0], unlisted_counts)
