"""Building an n-gram from a network's own probabilities, instead of sampled counts.

For one order after another, the network scores each history that N words of text are
expected to contain. A word is listed after a history, with the network's exact
probability, if its expected count is high, or if listing it gains enough log likelihood
over backing off. Only n-grams whose suffix is listed are candidates, as KenLM and
pruning expect.
"""

from functools import partial

import numpy as np

from lwrnnlm_plugin.core.jit import kernel
from lwrnnlm_plugin.core.jobs import run_threads
from lwrnnlm_plugin.core.progress import track_progress
from lwrnnlm_plugin.core.symbols import BOS, EOS
from lwrnnlm_plugin.lm.ngram.model import NgramModel
from lwrnnlm_plugin.lm.ngram.normalization import build_normalized_model
from lwrnnlm_plugin.lm.ngram.trie import (
    ROOT,
    Trie,
    append_order,
    compute_parents,
    create_unigram_trie,
    find_child,
)
from lwrnnlm_plugin.lm.protocol import State
from lwrnnlm_plugin.neural.model import NeuralModel
from lwrnnlm_plugin.neural.student import find_likely_words

# The expected counts in N words for an n-gram to be a candidate, and to be listed and
# extended as a history.
_MIN_CANDIDATE_COUNT, _MIN_HISTORY_COUNT = 0.1, 2.0
# The expected gain in the N words, in nats, for which a candidate is listed.
_MIN_GAIN = 0.1
_MAX_BATCH_HISTORIES = 4096
_MAX_BATCH_CANDIDATES = 2_000_000


@kernel
def _find_suffixes(trie: Trie, parents: np.ndarray, words: np.ndarray) -> np.ndarray:
    """Returns the node of each n-gram without its first word, or -1."""
    suffixes = np.empty(len(words), np.int32)
    for i in range(len(words)):
        suffixes[i] = find_child(trie, trie.suffix[parents[i]], words[i])
    return suffixes


class _Distiller:
    """The orders built so far, with each n-gram's probability and expected count."""

    def __init__(self, student: NeuralModel, words: int) -> None:
        self.student, self.trie = student, create_unigram_trie(len(student.vocab))
        self.logp = np.append(np.float32(0), student.distribution(student.start())[0])
        self.counts = words * np.exp(self.logp)
        # There are as many sentence starts as ends, and the network reads both alike.
        self.counts[1 + BOS] = self.counts[1 + EOS]
        self.parents = compute_parents(self.trie)

    def _compute_states(self, nodes: np.ndarray) -> State:
        if nodes[0] == ROOT:
            return self.student.start()
        parents, rows = np.unique(self.parents[nodes], return_inverse=True)
        return self.student.advance(
            self._compute_states(parents), rows, self.trie.word[nodes]
        )

    def _select_extensions(
        self, nodes: np.ndarray, is_top_order: bool
    ) -> tuple[np.ndarray, ...]:
        """Returns the parent, word, suffix, logp and count of each n-gram to list."""
        counts = self.counts[nodes]
        min_logp = np.log(_MIN_CANDIDATE_COUNT / counts)
        state = self._compute_states(nodes)
        rows, words, logp = find_likely_words(self.student, state, min_logp)
        order = np.argsort(rows * len(self.student.vocab) + words)
        suffix = _find_suffixes(self.trie, nodes[rows[order]], words[order])
        order, suffix = order[suffix >= 0], suffix[suffix >= 0]
        rows, words, logp = rows[order], words[order], logp[order]
        p, lower = np.exp(logp), np.exp(self.logp[suffix])
        unlisted_mass, lower_mass = (
            (1 - np.bincount(rows, mass, len(nodes))).clip(1e-4) for mass in (p, lower)
        )
        lower *= (unlisted_mass / lower_mass)[rows]
        expected_counts = counts[rows] * p
        keep = counts[rows] * (p * np.log(p / lower) - p + lower) >= _MIN_GAIN
        if not is_top_order:
            keep |= expected_counts >= _MIN_HISTORY_COUNT
        columns = nodes[rows].astype(np.int32), words, suffix, logp, expected_counts
        return tuple(column[keep] for column in columns)

    def add_order(self, is_top_order: bool, workers: int | None) -> None:
        order = self.trie.order
        top = self.trie.get_level(order)
        is_frequent = self.counts[top] >= _MIN_HISTORY_COUNT
        nodes = top.start + np.flatnonzero(is_frequent & (self.trie.word[top] != EOS))
        # No history has more candidates than this, which bounds a batch's memory.
        vocab_size = len(self.student.vocab)
        sizes = np.minimum(self.counts[nodes] / _MIN_CANDIDATE_COUNT, vocab_size)
        loads = np.maximum(sizes / _MAX_BATCH_CANDIDATES, 1 / _MAX_BATCH_HISTORIES)
        batch_indices = np.cumsum(loads, dtype=np.float64).astype(int)
        batches = np.split(nodes, np.flatnonzero(np.diff(batch_indices)) + 1)
        dtypes = 3 * [np.int32] + 2 * [np.float32]
        parts = [tuple(np.empty(0, dtype) for dtype in dtypes)]
        if len(nodes):
            select = partial(self._select_extensions, is_top_order=is_top_order)
            results = run_threads(select, batches, workers)
            label = f"Listing {order + 1}-grams"
            parts += track_progress(results, label, "batch", len(batches))
        parents, words, suffix, logp, counts = map(
            np.concatenate, zip(*parts, strict=True)
        )
        self.trie = append_order(self.trie, parents, words, suffix)
        self.parents = np.concatenate([self.parents, parents])
        self.logp = np.concatenate([self.logp, logp])
        self.counts = np.concatenate([self.counts, counts])


def distill_ngram_model(
    student: NeuralModel, order: int, words: int, workers: int | None = None
) -> NgramModel:
    """Returns an n-gram of ``student`` that covers ``words`` words of its text."""
    distiller = _Distiller(student, words)
    for n in range(2, order + 1):
        distiller.add_order(n == order, workers)
    return build_normalized_model(student.vocab, distiller.trie, distiller.logp, {})
