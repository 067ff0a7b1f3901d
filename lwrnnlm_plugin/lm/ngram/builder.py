"""Building a model from unsorted lists of n-grams, such as those of ARPA files."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lwrnnlm_plugin.core.arrays import compute_row_splits
from lwrnnlm_plugin.core.counting_sort import (
    argsort_by_counts,
    count_keys,
    gather_values,
)
from lwrnnlm_plugin.core.errors import check_range
from lwrnnlm_plugin.core.jit import native, select_branchless
from lwrnnlm_plugin.core.symbols import BOS, MAX_ITEMS, UNK
from lwrnnlm_plugin.lm.ngram.model import NgramModel
from lwrnnlm_plugin.lm.ngram.queries import compute_lower_order_logp
from lwrnnlm_plugin.lm.ngram.trie import (
    BATCH_SIZE,
    ROOT,
    LookupBatch,
    Trie,
    create_lookup_batch,
    create_unigram_trie,
    find_children,
    link_top_order,
    list_ngrams,
)
from lwrnnlm_plugin.text.vocabulary import Vocabulary

# The log of zero in ARPA files. It is finite, so it never eliminates a hypothesis.
LOG_ZERO = -99 * math.log(10)


class NgramList(NamedTuple):
    """N-grams of one order: int32 ``words`` as (n-grams, order), and float32 values."""

    words: np.ndarray
    logp: np.ndarray
    backoff: np.ndarray

    @classmethod
    def allocate(cls, row_count: int, order: int) -> "NgramList":
        """Returns uninitialized arrays for ``row_count`` n-grams."""
        values = np.empty(row_count, np.float32), np.empty(row_count, np.float32)
        return cls(np.empty((row_count, order), np.int32), *values)

    @classmethod
    def concatenate(cls, lists: list["NgramList"]) -> "NgramList":
        """Concatenates lists of n-grams of one order."""
        return cls(*map(np.concatenate, zip(*lists, strict=True)))

    def truncate(self, row_count: int) -> "NgramList":
        """Returns a view of the first ``row_count`` n-grams."""
        return NgramList(*(array[:row_count] for array in self))


class DuplicateNgramError(ValueError):
    """An n-gram is listed twice. The argument is its words."""


def _add_missing_ngrams(ngrams: NgramList, words: np.ndarray) -> NgramList:
    """Appends the rows of ``words`` that ``ngrams`` lacks, with NaN as ``logp``.

    :func:`_fill_missing_logp` later gives them the scores that they had by back-off.
    """
    words = np.concatenate([ngrams.words, words])
    first_indices = np.unique(words, axis=0, return_index=True)[1]
    words = words[first_indices[first_indices >= len(ngrams.words)]]
    zeros = np.zeros(len(words), np.float32)
    missing = NgramList(words, np.full_like(zeros, np.nan), zeros)
    return NgramList.concatenate([ngrams, missing])


def _extract_ngram_lists(model: NgramModel) -> list[NgramList]:
    backoff = np.pad(model.backoff, (0, len(model.logp) - len(model.backoff)))
    levels = [model.trie.get_level(n) for n in range(1, model.order + 1)]
    return [
        NgramList(list_ngrams(model.trie, n), model.logp[nodes], backoff[nodes])
        for n, nodes in enumerate(levels, 1)
    ]


@native
def _find_histories(
    trie: Trie,
    words: np.ndarray,
    parents: np.ndarray,
    last_words: np.ndarray,
    batch: LookupBatch,
) -> None:
    """Fills in the history node, or -1, and the last word of each row of ``words``."""
    for start in range(0, len(words), BATCH_SIZE):
        rows = words[start : start + BATCH_SIZE]
        nodes = parents[start : start + BATCH_SIZE]
        for i in range(len(rows)):
            nodes[i], last_words[start + i] = rows[i, 0] + 1, rows[i, -1]
        for column in range(1, words.shape[1] - 1):
            # Consecutive rows often share a history, which is then looked up only once.
            count = 0
            node = word = -2
            for i in range(len(rows)):
                count += (nodes[i] != node) | (rows[i, column] != word)
                node, word = nodes[i], rows[i, column]
                batch.nodes[count - 1], batch.words[count - 1] = node, word
                nodes[i] = count - 1
            find_children(trie, batch, count)
            for i in range(len(rows)):
                nodes[i] = batch.nodes[nodes[i]]


@native
def _fill_missing_logp(trie: Trie, logp: np.ndarray, backoff: np.ndarray) -> None:
    """Replaces each NaN in ``logp`` by the n-gram's score by back-off."""
    for node in range(1, len(backoff)):
        for child in range(trie.children[node], trie.children[node + 1]):
            if np.isnan(logp[child]):
                lower_logp = compute_lower_order_logp(trie, logp, backoff, node, child)
                logp[child] = backoff[node] + lower_logp


@native
def _is_strictly_sorted(parents: np.ndarray, last_words: np.ndarray) -> bool:
    is_sorted = True
    for i in range(1, len(last_words)):
        difference = select_branchless(
            parents[i] == parents[i - 1],
            last_words[i] - last_words[i - 1],
            parents[i] - parents[i - 1],
        )
        is_sorted &= difference > 0
    return is_sorted


def _argsort_keys(keys: np.ndarray) -> np.ndarray:
    key_counts = count_keys(keys, int(keys.max()) + 1)
    return argsort_by_counts(keys, compute_row_splits(key_counts))


def _sort_ngrams(
    columns: list[np.ndarray], get_words: Callable[[int], list[int]]
) -> int:
    """Sorts n-grams in place, by parent and then by last word.

    Of n-grams that differ only in ``<unk>`` and ``<UNK>``, the more probable is kept.

    Args:
        columns: The parents, last words, log probabilities and any other columns.
        get_words: Returns the word ids of a row.

    Returns:
        The number of rows that remain.

    Raises:
        DuplicateNgramError: If an n-gram without ``<unk>`` is listed twice.
    """
    parents, last_words, logp = columns[:3]
    if _is_strictly_sorted(parents, last_words):
        return len(last_words)
    # KenLM's files are in the order of the last word already.
    if (last_words[1:] >= last_words[:-1]).all():
        rows = _argsort_keys(parents)
    else:
        rows = _argsort_keys(last_words)
        rows = gather_values(rows, _argsort_keys(gather_values(parents, rows)))
    for column in columns:
        column[:] = gather_values(column, rows)
    if _is_strictly_sorted(parents, last_words):
        return len(last_words)
    duplicates = np.flatnonzero((np.diff(parents) == 0) & (np.diff(last_words) == 0))
    for words in map(get_words, duplicates.tolist()):
        if UNK not in words:
            raise DuplicateNgramError(words)
    rows = np.delete(np.lexsort((-logp, last_words, parents)), duplicates + 1)
    for column in columns:
        column[: len(rows)] = column[rows]
    return len(rows)


class NgramModelBuilder:
    """Builds a model in place, from the n-grams of one order after another.

    Args:
        vocab: The vocabulary.
        unigrams: The words that have a probability. The others get ``LOG_ZERO``.
        max_counts: An upper bound on the number of n-grams of each higher order.
    """

    def __init__(
        self, vocab: Vocabulary, unigrams: NgramList, max_counts: list[int]
    ) -> None:
        trie = create_unigram_trie(len(vocab))
        offsets = np.cumsum([1, len(vocab), *max_counts]).tolist()
        check_range("The number of n-grams", offsets[-1], 0, MAX_ITEMS)
        self._vocab, self._levels = vocab, trie.levels.tolist()
        self._word, self._suffix = (np.empty(offsets[-1], np.int32) for _ in range(2))
        self._children = np.empty(offsets[-2] + 1, np.int32)
        self._logp = np.empty(offsets[-1], np.float32)
        self._backoff = np.zeros(offsets[-2], np.float32)
        self._order, self._size = 1 + len(max_counts), offsets[1]
        # N-grams whose history is not listed, by order.
        self._orphans = [[NgramList.allocate(0, n)] for n in range(1, self._order + 1)]
        self._word[: offsets[1]], self._suffix[: offsets[1]] = trie.word, trie.suffix
        self._children[:2] = trie.children
        words, logp, backoff = (array.flatten() for array in unigrams)
        count = _sort_ngrams(
            [words * 0, words, logp, backoff], lambda row: [words[row]]
        )
        self._logp[: offsets[1]] = LOG_ZERO
        self._logp[1 + words[:count]] = logp[:count]
        self._logp[: 2 + BOS] = 0, -np.inf
        if max_counts:
            self._backoff[1 + words[:count]] = backoff[:count]

    def _get_trie(self) -> Trie:
        histories, end = self._levels[-2:]
        return Trie(
            np.array(self._levels, np.int32),
            self._word[:end],
            self._children[: histories + 1],
            self._suffix[:end],
        )

    def _get_columns(self) -> list[np.ndarray]:
        """Returns the arrays being filled. ``_suffix`` holds parents at this stage."""
        columns = [self._suffix, self._word, self._logp, self._backoff]
        return columns[:3] if len(self._levels) - 1 == self._order else columns

    def find_histories(self, ngrams: NgramList) -> tuple[np.ndarray, np.ndarray]:
        """Returns the history nodes, or -1, and last words of current-order n-grams.

        This method is thread-safe.
        """
        parents, last_words = np.empty((2, len(ngrams.words)), np.int32)
        words = np.ascontiguousarray(ngrams.words)
        _find_histories(
            self._get_trie(), words, parents, last_words, create_lookup_batch()
        )
        return parents, last_words

    def add_ngrams(
        self, ngrams: NgramList, parents: np.ndarray, last_words: np.ndarray
    ) -> None:
        """Adds n-grams of the current order, with :meth:`find_histories`' results."""
        columns = [parents, last_words, ngrams.logp, ngrams.backoff]
        if parents.min(initial=0) < 0:
            orphans = NgramList(*(array[parents < 0] for array in ngrams))
            self._orphans[len(self._levels) - 2].append(orphans)
            columns = [column[parents >= 0] for column in columns]
        for target, values in zip(self._get_columns(), columns, strict=False):
            target[self._size : self._size + len(values)] = values
        self._size += len(columns[0])

    def finish_order(self) -> None:
        """Sorts and links the current order, and starts the next."""
        first, trie = self._levels[-1], self._get_trie()

        def get_words(row: int) -> list[int]:
            words, node = [self._word[first + row]], self._suffix[first + row]
            while node != ROOT:
                words.insert(0, trie.word[node])
                node = np.int32(trie.children.searchsorted(node, "right") - 1)
            return words

        columns = [column[first : self._size] for column in self._get_columns()]
        self._size = first + _sort_ngrams(columns, get_words)
        self._levels.append(self._size)
        link_top_order(self._get_trie())

    def build_model(self) -> NgramModel:
        """Returns the model, after adding any histories that were not listed."""
        trie = self._get_trie()
        logp, backoff = self._logp[: self._size], self._backoff[: self._levels[-2]]
        if all(len(parts) == 1 for parts in self._orphans):
            if np.isnan(logp.max()):
                _fill_missing_logp(trie, logp, backoff)
            return NgramModel(self._vocab, trie, logp, backoff)
        orphans = [NgramList.concatenate(parts) for parts in self._orphans]
        lists = _extract_ngram_lists(NgramModel(self._vocab, trie, logp, backoff))
        for index, ngrams in enumerate(orphans):
            if index + 1 < len(orphans):
                ngrams = _add_missing_ngrams(ngrams, orphans[index + 1].words[:, :-1])
            lists[index] = NgramList.concatenate([lists[index], ngrams])
        return build_from_lists(self._vocab, lists)


def build_from_lists(vocab: Vocabulary, lists: list[NgramList]) -> NgramModel:
    """Builds a model from one list per order, adding any missing histories."""
    max_counts = [len(ngrams.logp) for ngrams in lists[1:]]
    builder = NgramModelBuilder(vocab, lists[0], max_counts)
    for ngrams in lists[1:]:
        builder.add_ngrams(ngrams, *builder.find_histories(ngrams))
        builder.finish_order()
    return builder.build_model()


def remap_vocabulary(model: NgramModel, vocab: Vocabulary) -> NgramModel:
    """Returns ``model`` with the word ids of ``vocab``, a superset of its own words.

    The added words get no probability, so the sum after each history is unchanged.
    """
    if model.vocab == vocab:
        return model
    id_map, lists = vocab.ids(model.vocab.words), _extract_ngram_lists(model)
    lists = [ngrams._replace(words=id_map[ngrams.words]) for ngrams in lists]
    return build_from_lists(vocab, lists)


def add_missing_suffixes(model: NgramModel) -> NgramModel:
    """Returns an equivalent model that lists the suffix of each of its n-grams."""
    trie, orders = model.trie, range(model.order, 1, -1)
    if all(
        (trie.suffix[trie.get_level(n)] >= trie.levels[n - 1]).all() for n in orders
    ):
        return model
    lists = _extract_ngram_lists(model)
    for n in orders:
        lists[n - 2] = _add_missing_ngrams(lists[n - 2], lists[n - 1].words[:, 1:])
    return build_from_lists(model.vocab, lists)
