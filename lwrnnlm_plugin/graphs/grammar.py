"""G: an n-gram model as an automaton with explicit back-off arcs."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from lwrnnlm_plugin.core.arrays import Ragged
from lwrnnlm_plugin.core.symbols import BOS, EOS, FINAL, UNK
from lwrnnlm_plugin.fst.fsa import Fsa, argsort_arcs, pack_arcs
from lwrnnlm_plugin.lm.ngram.model import NgramModel
from lwrnnlm_plugin.lm.ngram.trie import ROOT, compute_parents

# ARPA's representation of log 0.
_LOG_ZERO = -99 * math.log(10)


class Grammar(NamedTuple):
    """The histories that some n-gram extends, and the arcs between them.

    State 0 is the start of a sentence.

    Attributes:
        arcs: Word arcs, as :attr:`Fsa.arcs` but unsorted. ``</s>`` has label -1.
        backoff_states: The state that each state backs off to. It is -1 for ``root``.
        backoff_scores: Each state's back-off score.
        root: The state of the empty history.
        after_unknown: The state after the unigram ``<unk>``, and the score of reaching
            it.
    """

    arcs: np.ndarray
    backoff_states: np.ndarray
    backoff_scores: np.ndarray
    root: int
    after_unknown: tuple[int, float]

    def add_unigrams(self, labels: np.ndarray, score: float) -> Grammar:
        """Returns G with more words, which enter the history as ``<unk>`` does."""
        state, backoff_score = self.after_unknown
        arcs = pack_arcs(self.root, state, labels, score + backoff_score)
        return self._replace(arcs=np.concatenate([self.arcs, arcs]))

    def to_fsa(self, backoff_label: int) -> Fsa:
        """Returns G as kaldilm makes it: back-off reads ``#0`` and writes nothing."""
        states = np.flatnonzero(self.backoff_states >= 0)
        backoff_arcs = pack_arcs(
            states,
            self.backoff_states[states],
            backoff_label,
            self.backoff_scores[states],
        )
        arcs = np.concatenate([self.arcs, backoff_arcs])
        arcs = arcs[argsort_arcs(arcs)]
        words = np.where(arcs[:, 2] == backoff_label, 0, arcs[:, 2])
        return Fsa(arcs, Ragged.from_labels(words))


def build_grammar(
    model: NgramModel, labels: np.ndarray, keep_unknown_histories: bool = False
) -> Grammar:
    """Builds G from an n-gram model.

    Args:
        model: The model.
        labels: The graph's label for each word of its vocabulary. With 0, the word
            is omitted, as is every n-gram that contains it.
        keep_unknown_histories: Whether to keep the histories that begin with ``<unk>``,
            which only the OOV bigram's arcs enter.
    """
    trie, history_count = model.trie, len(model.backoff)
    labels = labels.astype(np.int32)
    labels[BOS], labels[EOS] = 0, FINAL
    parents, label = compute_parents(trie), labels[trie.word]
    has_arc = (label != 0) & np.isfinite(model.logp)
    has_arc[ROOT] = False
    is_reachable = has_arc & (label > 0)
    is_reachable[[ROOT, 1 + BOS]] = True
    is_reachable[1 + UNK] |= keep_unknown_histories
    levels = [slice(*trie.levels[n : n + 2]) for n in range(1, model.order + 1)]
    for level in levels:
        has_arc[level] &= is_reachable[parents[level]]
        is_reachable[level] &= is_reachable[parents[level]]
    nodes = np.flatnonzero(has_arc)

    is_state = np.zeros(len(label), bool)
    is_state[parents[nodes]] = True
    start = 1 + BOS if model.order > 1 else ROOT
    is_state[[ROOT, start]] = True
    states = np.flatnonzero(is_state)
    if start != ROOT:
        states[:2] = start, ROOT
    # An n-gram without extensions has no state, so its arc backs off immediately.
    node_states = np.zeros(len(label), np.int32)
    backoff_scores = np.zeros(len(label), np.float32)
    node_states[states] = np.arange(len(states))
    weights = np.pad(
        np.maximum(model.backoff, _LOG_ZERO), (0, len(label) - history_count)
    )
    for level in levels:
        stateless = level.start + np.flatnonzero(~is_state[level])
        node_states[stateless] = node_states[trie.suffix[stateless]]
        backoff_scores[stateless] = (
            weights[stateless] + backoff_scores[trie.suffix[stateless]]
        )

    is_final = label[nodes] == FINAL
    arcs = pack_arcs(
        node_states[parents[nodes]],
        np.where(is_final, len(states), node_states[nodes]),
        label[nodes],
        model.logp[nodes] + np.where(is_final, 0, backoff_scores[nodes]),
    )
    suffixes = trie.suffix[states]
    return Grammar(
        arcs,
        np.where(states == ROOT, -1, node_states[suffixes]),
        weights[states] + backoff_scores[suffixes],
        int(node_states[ROOT]),
        (int(node_states[1 + UNK]), float(backoff_scores[1 + UNK])),
    )
