"""Word classes, and where each word's vector is kept."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lwrnnlm_plugin.core.jit import leaf
from lwrnnlm_plugin.core.symbols import BOS, EOS
from lwrnnlm_plugin.text.corpus import Corpus

_BANDS = 4
_PASSES = 4
# Rarer words than these count as one left context, which bounds the memory.
_MAX_CONTEXT_WORDS = 10_000


@dataclass(frozen=True, eq=False)
class Layout:
    """The rows of a network's table of vectors: words by class, then the classes.

    A block is a run of rows under one softmax. Block ``c`` holds the words of class
    ``c``, and the last block the classes. A full softmax has just one class. All
    words that training never saw share one row, and split its probability evenly.
    ``<s>`` reads the row of ``</s>``.

    Attributes:
        rows: Each word's row, as int32.
        starts: Block ``b`` is rows ``starts[b] : starts[b + 1]``, as int64.
    """

    rows: np.ndarray
    starts: np.ndarray

    @property
    def classes(self) -> int:
        """The number of classes, which is also the block that holds them."""
        return len(self.starts) - 2

    @property
    def word_rows(self) -> int:
        """The number of rows that hold words, which is also the first class's row."""
        return int(self.starts[-2])

    @cached_property
    def blocks(self) -> np.ndarray:
        """Each row's block. For a word's row, that is its class."""
        return np.repeat(np.arange(self.classes + 1), np.diff(self.starts))

    @cached_property
    def class_rows(self) -> np.ndarray:
        """For each word's row, the row of its class."""
        return self.blocks[: self.word_rows] + self.word_rows

    @cached_property
    def word_counts(self) -> np.ndarray:
        """How many predictable words each word's row stands for."""
        return np.bincount(self.rows[BOS + 1 :])

    @cached_property
    def log_shares(self) -> np.ndarray:
        """The log of each word's share of its row's probability."""
        shares = -np.log(self.word_counts.astype(np.float32))[self.rows]
        shares[BOS] = -np.inf
        return shares

    @cached_property
    def _words_by_row(self) -> tuple[np.ndarray, np.ndarray]:
        words = np.argsort(self.rows[BOS + 1 :], kind="stable") + BOS + 1
        return words.astype(np.int32), np.cumsum(self.word_counts) - self.word_counts

    def draw_words(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Returns a random word from each of the given rows."""
        words, starts = self._words_by_row
        offsets = (rng.random(len(rows)) * self.word_counts[rows]).astype(np.int64)
        return words[starts[rows] + offsets]


@leaf
def _compute_xlogx_increase(count: float, increment: float) -> float:
    """Returns how much ``x log x`` grows from ``count`` to ``count + increment``."""
    return (count + increment) * np.log(count + increment) - count * np.log(
        max(count, 1.0)
    )


@leaf
def _exchange_words(
    classes: np.ndarray,
    bands: np.ndarray,
    max_sizes: np.ndarray,
    sizes: np.ndarray,
    starts: np.ndarray,
    context_words: np.ndarray,
    counts: np.ndarray,
    joint: np.ndarray,
    totals: np.ndarray,
    gains: np.ndarray,
) -> None:
    """Moves each word to the class of its band that its left contexts predict best.

    Word ``w`` follows ``neighbours[i]`` ``counts[i]`` times, for ``i`` from
    ``starts[w]`` on. ``joint[v, c]`` counts class ``c`` after word ``v``.
    """
    for word in range(len(classes)):
        old = best = classes[word]
        if sizes[old] == 1:
            continue
        low, high, total = bands[old, 0], bands[old, 1], 0.0
        for c in range(low, high):
            gains[c] = 0
        for i in range(starts[word], starts[word + 1]):
            joint[context_words[i], old] -= counts[i]
            total += counts[i]
            for c in range(low, high):
                gains[c] += _compute_xlogx_increase(
                    joint[context_words[i], c], counts[i]
                )
        totals[old] -= total
        sizes[old] -= 1
        for c in range(low, high):
            gains[c] -= _compute_xlogx_increase(totals[c], total)
        for c in range(low, high):
            if gains[c] > gains[best] and sizes[c] < max_sizes[c]:
                best = c
        for i in range(starts[word], starts[word + 1]):
            joint[context_words[i], best] += counts[i]
        totals[best] += total
        sizes[best] += 1
        classes[word] = best


def _cluster_words(
    ranks: np.ndarray, counts: np.ndarray, class_count: int
) -> np.ndarray:
    """Returns a class for each word, given text and counts by frequency rank.

    Equal shares of the counts' square roots give the classes that cost least to
    evaluate. Words then change class only within a band of similar frequency, which
    keeps that cost and lets callers treat a class's words as about equally common.
    """
    square_roots = np.sqrt(counts)
    bins = (
        (np.cumsum(square_roots) - square_roots) * (class_count / square_roots.sum())
    ).astype(np.int64)
    classes = np.unique(bins, return_inverse=True)[1]
    sizes = np.bincount(classes)
    band = np.arange(len(sizes)) * _BANDS // len(sizes)
    bands = np.stack(
        [np.searchsorted(band, band, side) for side in ("left", "right")], 1
    )
    max_sizes = 2 * sizes[bands[:, 1] - 1]
    width = min(len(counts), _MAX_CONTEXT_WORDS)
    keys = ranks * width + np.minimum(np.roll(ranks, 1), width - 1)
    keys, repeats = np.unique(keys, return_counts=True)
    words, context_words = np.divmod(keys, width)
    starts = np.searchsorted(words, np.arange(len(counts) + 1))
    cells = context_words * len(sizes) + classes[words]
    joint = np.bincount(cells, repeats, width * len(sizes)).reshape(width, -1)
    text = starts, context_words, repeats.astype(np.float64), joint, joint.sum(axis=0)
    for _ in range(_PASSES):
        _exchange_words(classes, bands, max_sizes, sizes, *text, np.empty(len(sizes)))
    return classes


def make_layout(corpus: Corpus, classes: int | None = None) -> Layout:
    """Groups a text's words into about ``classes`` classes.

    One class is a full softmax. Otherwise ``</s>`` has a class to itself, and so have
    the words that the text lacks.
    """
    counts = corpus.counts()
    seen_count = np.count_nonzero(counts)
    by_rank = np.argsort(-counts, kind="stable")
    ranks = np.empty(len(counts), np.int64)
    ranks[by_rank] = np.minimum(np.arange(len(counts)), seen_count)
    ranks[BOS] = ranks[EOS]
    groups = np.zeros(ranks.max() + 1, np.int64)
    if classes != 1:
        class_count = classes or round(seen_count**0.5 * 2 / 3)
        groups[:seen_count] = _cluster_words(
            ranks[corpus.tokens], counts[by_rank[:seen_count]], class_count
        )
        groups[seen_count:], groups[ranks[EOS]] = class_count, -1
        groups = np.unique(groups, return_inverse=True)[1]
    rows = np.argsort(np.argsort(groups, kind="stable"))
    sizes = np.bincount(groups)
    return Layout(rows[ranks].astype(np.int32), np.cumsum([0, *sizes, len(sizes)]))
