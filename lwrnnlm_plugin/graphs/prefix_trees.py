"""LG, built directly, without composition, determinization or epsilon removal.

Each state of G gets a prefix tree of the words that leave it, with the weights
pushed toward its root. For example, a state has CAT -2, CAR -3 and DOG -4::

    state ─ C/-2 ─ A ─┬─ T:CAT/0
          │           └─ R:CAR/-1
          └─ D:DOG/-4 ─ (O G)

The first arc that identifies a word outputs it. The remaining tokens are its *tail*,
here ``O G``. Words with equal tails and destinations share the tail's states. The last
arc of a word is repeated for each state that its destination backs off to, so no arc is
an epsilon. Each step is vectorized over all states.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from lwrnnlm_plugin.core.arrays import Ragged, compute_row_splits, concatenate_ranges
from lwrnnlm_plugin.core.symbols import FINAL
from lwrnnlm_plugin.fst.fsa import Fsa, argsort_arcs, pack_arcs
from lwrnnlm_plugin.graphs.grammar import Grammar
from lwrnnlm_plugin.graphs.lang import Lang
from lwrnnlm_plugin.graphs.oov_bigram import estimate_oov_bigram

# Columns of arcs without a destination yet: source, token, score and word.
PendingArcs = tuple[np.ndarray, ...]


class PronunciationArcs(NamedTuple):
    """G's word arcs, once for each pronunciation, sorted by source and tokens.

    Attributes:
        source: A state of G.
        entry: An index into :attr:`Lang.pronunciations`.
        score: G's score plus the pronunciation's.
        word: The word's id.
        target: A state of G.
    """

    source: np.ndarray
    entry: np.ndarray
    score: np.ndarray
    word: np.ndarray
    target: np.ndarray


def expand_pronunciations(grammar: Grammar, lang: Lang) -> PronunciationArcs:
    """Repeats each word arc of G for each of the word's pronunciations."""
    entry_words = np.array([word for _, word in lang.pronunciations])
    counts = np.bincount(entry_words, minlength=len(lang.words)).astype(np.int32)
    arcs = grammar.arcs
    rows = np.flatnonzero(arcs[:, 2] != FINAL)
    word = arcs[rows, 2]
    entries_by_word = np.argsort(entry_words, kind="stable")
    entry = entries_by_word[
        concatenate_ranges(compute_row_splits(counts)[word], counts[word])
    ]
    rows = np.repeat(rows, counts[word])
    order = np.argsort(arcs[rows, 0].astype(np.int64) << 32 | entry)
    source, target, word, score_bits = arcs[rows[order]].T
    entry = entry[order].astype(np.int32)
    score = score_bits.view(np.float32)
    score += lang.pronunciation_scores[entry]
    return PronunciationArcs(source, entry, score, word, target)


def _select_rows(columns: PendingArcs, rows: np.ndarray) -> PendingArcs:
    return tuple(column[rows] for column in columns)


def _find_equal_tails(lexicon: Ragged, remaining: np.ndarray) -> np.ndarray:
    """Maps each index into ``lexicon.values`` to the first with an equal tail."""
    first_indices = np.zeros(len(remaining) + 1, np.int32)
    for length in range(1, remaining.max() + 1):
        indices = np.flatnonzero(remaining == length)
        suffixes = first_indices[indices + 1] * (length > 1)
        keys = lexicon.values[indices].astype(np.int64) << 32 | suffixes
        _, index, inverse = np.unique(keys, return_index=True, return_inverse=True)
        first_indices[indices] = indices[index][inverse]
    return first_indices


class _LgBuilder:
    """Accumulates LG's arcs. State 0 is initial, and G's state ``g`` is ``1 + g``."""

    def __init__(self, grammar: Grammar, lang: Lang) -> None:
        self.grammar, self.lang = grammar, lang
        self.num_states = 1 + len(grammar.backoff_states)
        self.arcs: list[np.ndarray] = []
        self.words: list[np.ndarray] = []
        if lang.silence:
            self.silence_states = self.add_states(len(grammar.backoff_states))
            pending = np.broadcast_arrays(
                self.silence_states, lang.silence.token, 0.0, 0
            )
            self.connect(tuple(pending), np.arange(len(self.silence_states)))

    def add_states(self, count: int) -> np.ndarray:
        self.num_states += count
        return np.arange(self.num_states - count, self.num_states, dtype=np.int32)

    def add_arcs(self, pending: tuple[Any, ...], target: Any) -> None:
        source, token, score, word = pending
        self.arcs.append(pack_arcs(source, target, token, score))
        self.words.append(np.broadcast_to(word, len(self.arcs[-1])).astype(np.int32))

    def connect(self, pending: PendingArcs, state: np.ndarray) -> None:
        """Connects arcs to states of G, and to all states that those back off to."""
        while len(state):
            self.add_arcs(pending, 1 + state)
            has_backoff = state != self.grammar.root
            source, token, score, word, state = _select_rows(
                (*pending, state), has_backoff
            )
            pending = source, token, score + self.grammar.backoff_scores[state], word
            state = self.grammar.backoff_states[state]

    def end_words(self, pending: PendingArcs, state: np.ndarray) -> None:
        """Like :meth:`connect`, both with and without the optional silence."""
        source, token, score, word = pending
        if silence := self.lang.silence:
            before_silence = source, token, score + silence.take_score, word
            self.add_arcs(before_silence, self.silence_states[state])
            score = score + silence.skip_score
        self.connect((source, token, score, word), state)

    def add_words(self, arcs: PronunciationArcs) -> None:
        """Adds all trees, one depth at a time, and then the tails."""
        lexicon = self.lang.token_labels
        word_ends = np.repeat(lexicon.splits[1:], np.diff(lexicon.splits))
        # For each index into lexicon.values, the tokens from there to the word's end.
        remaining = (word_ends - np.arange(len(word_ends))).astype(np.int32)
        del word_ends
        source, entry, score, word, state = arcs
        source, index, leaves = 1 + source, lexicon.splits[entry], []
        while len(index):
            token, continues = lexicon.values[index], remaining[index] > 1
            # Words with a common prefix are adjacent, as the arcs are sorted.
            joins_previous = np.zeros(len(index) + 1, bool)
            is_same_arc = (source[1:] == source[:-1]) & (token[1:] == token[:-1])
            joins_previous[1:-1] = is_same_arc & continues[1:] & continues[:-1]
            is_shared = joins_previous[:-1] | joins_previous[1:]
            columns = source, token, score, word, state, index
            leaves.append(_select_rows(columns, np.flatnonzero(~is_shared)))
            source, token, score, word, state, index = _select_rows(columns, is_shared)
            starts_group = ~joins_previous[:-1][is_shared]
            group_starts = np.flatnonzero(starts_group)
            group = np.cumsum(starts_group) - 1
            best_scores = np.maximum.reduceat(score, group_starts)
            nodes = self.add_states(len(group_starts))
            self.add_arcs(
                (source[group_starts], token[group_starts], best_scores, 0), nodes
            )
            source, score, index = nodes[group], score - best_scores[group], index + 1
        # Rebinding frees the parts.
        leaves = [tuple(map(np.concatenate, zip(*leaves, strict=True)))]
        self._add_tails(leaves[0], lexicon, remaining)

    def _add_tails(
        self, leaves: PendingArcs, lexicon: Ragged, remaining: np.ndarray
    ) -> None:
        """Adds the tails that follow the trees' leaves, longest first."""
        first_tails = _find_equal_tails(lexicon, remaining)
        tail_lengths = remaining[leaves[-1]]
        continued = _select_rows(leaves, tail_lengths[:0])
        for length in range(tail_lengths.max(), 0, -1):
            started = _select_rows(leaves, np.flatnonzero(tail_lengths == length))
            *pending, state, index = map(
                np.concatenate, zip(continued, started, strict=True)
            )
            if length == 1:
                self.end_words(tuple(pending), state)
                return
            keys = state.astype(np.int64) << 32 | first_tails[index + 1]
            keys, tail = np.unique(keys, return_inverse=True)
            nodes = self.add_states(len(keys))
            self.add_arcs(tuple(pending), nodes[tail])
            state, index = (keys >> 32).astype(np.int32), keys.astype(np.int32)
            zeros = np.zeros(len(keys), np.float32), np.zeros(len(keys), np.int32)
            continued = nodes, lexicon.values[index], *zeros, state, index

    def add_oov_bigram(self, unknown_score: float) -> None:
        """Adds a state for each token, entered from the empty history."""
        tokens, bigram = estimate_oov_bigram(self.lang)
        labels = np.array([self.lang.fragments[token] for token in tokens])
        states = np.append(self.add_states(len(tokens)), 1 + self.grammar.root)
        transitions, end_scores = bigram[:, :-1], bigram[:-1, -1]
        transitions[-1] += unknown_score
        is_allowed = np.isfinite(transitions)
        row, column = np.nonzero(is_allowed & is_allowed[:-1].any(axis=1))
        pending = states[row], tokens[column], transitions[row, column], labels[column]
        self.add_arcs(pending, states[column])
        row, column = np.nonzero(is_allowed & np.isfinite(end_scores))
        state, backoff_score = self.grammar.after_unknown
        scores = transitions[row, column] + end_scores[column] + backoff_score
        pending = states[row], tokens[column], scores, labels[column]
        self.end_words(pending, np.full(len(row), state))

    def make_last_boundary_optional(self, boundary: int) -> None:
        """Lets a word's last character end the sentence, with the same total score.

        ESPnet, NeMo and Hugging Face train on text that has the boundary token only
        between words, so their models output none after the last word.
        """
        final_arcs = self.grammar.arcs[self.grammar.arcs[:, 2] == FINAL]
        final_scores, end_scores = np.full((2, self.num_states), -np.inf, np.float32)
        final_scores[1 + final_arcs[:, 0]] = final_arcs.view(np.float32)[:, 3]
        # For each state: the best score and word of a boundary and a sentence end.
        arcs, words = self._concatenate()
        scores = arcs.view(np.float32)[:, 3]
        rows = np.flatnonzero(arcs[:, 2] == boundary)
        sources, totals = arcs[rows, 0], scores[rows] + final_scores[arcs[rows, 1]]
        np.maximum.at(end_scores, sources, totals)
        is_best = totals == end_scores[sources]
        end_words = np.zeros(self.num_states, np.int32)
        end_words[sources[is_best]] = words[rows[is_best]]
        end_words[end_words == self.lang.fragments.get(boundary, 0)] = 0
        # No word ends at a state of G, where a word that is only a boundary starts.
        end_scores[: 1 + len(self.grammar.backoff_states)] = -np.inf

        rows = np.flatnonzero(np.isfinite(end_scores)[arcs[:, 1]])
        source, target, token, _ = arcs[rows].T
        word, end_state = words[rows] + end_words[target], self.add_states(1)
        self.add_arcs(
            (source, token, scores[rows] + end_scores[target], word), end_state
        )
        # The final state is the next one to be created.
        self.add_arcs((end_state, FINAL, 0.0, FINAL), self.num_states)

    def add_start_and_end(self) -> None:
        """Adds the final arcs, and copies the arcs of G's start state to state 0."""
        grammar, silence = self.grammar, self.lang.silence
        source, _, label, score_bits = grammar.arcs[grammar.arcs[:, 2] == FINAL].T
        self.add_arcs(
            (1 + source, label, score_bits.view(np.float32), FINAL), self.add_states(1)
        )
        arcs, words = self._concatenate()
        state, offset = 0, silence.skip_score if silence else 0.0
        while state >= 0:
            rows = np.flatnonzero(arcs[:, 0] == 1 + state)
            scores = arcs.view(np.float32)[rows, 3] + offset
            self.add_arcs((0, arcs[rows, 2], scores, words[rows]), arcs[rows, 1])
            offset = offset + grammar.backoff_scores[state]
            state = grammar.backoff_states[state]
        if silence:
            pending = tuple(
                np.array([value]) for value in (0, silence.token, silence.take_score, 0)
            )
            self.connect(pending, np.array([0]))

    def _concatenate(self) -> tuple[np.ndarray, np.ndarray]:
        self.arcs = [np.concatenate(self.arcs)]
        self.words = [np.concatenate(self.words)]
        return self.arcs[0], self.words[0]

    def finish(self) -> Fsa:
        """Drops the states that no arc enters, and sorts the arcs."""
        arcs, words = self._concatenate()
        is_entered = np.zeros(self.num_states, bool)
        is_entered[0] = is_entered[arcs[:, 1]] = True
        order = argsort_arcs(arcs)
        order = order[is_entered[arcs[order, 0]]]
        arcs, words = arcs[order], words[order]
        self.arcs, self.words = [], []
        # The first arc of an OOV word outputs <unk> before its fragment.
        starts = np.flatnonzero(
            (arcs[:, 0] == 0) | (arcs[:, 0] == 1 + self.grammar.root)
        )
        oov_starts = starts[np.isin(words[starts], list(self.lang.fragments.values()))]
        labels = np.stack([np.zeros_like(words), words], axis=1)
        labels[oov_starts, 0] = self.lang.unknown
        arcs[:, :2] = (np.cumsum(is_entered, dtype=np.int32) - 1)[arcs[:, :2]]
        return Fsa(arcs, Ragged.from_labels(labels))


def build_lg(
    grammar: Grammar, lang: Lang, arcs: PronunciationArcs, unknown_score: float | None
) -> Fsa:
    """Returns LG, arc-sorted and free of epsilons and disambiguation symbols.

    Args:
        grammar: G. It has at least one word, and all its words are in the lexicon.
        lang: The lexicon.
        arcs: The result of :func:`expand_pronunciations`.
        unknown_score: The unigram score of an OOV word, to which the OOV bigram's is
            added. None gives a closed vocabulary.
    """
    builder = _LgBuilder(grammar, lang)
    builder.add_words(arcs)
    if unknown_score is not None:
        builder.add_oov_bigram(unknown_score)
    if lang.boundary_label:
        builder.make_last_boundary_optional(lang.boundary_label)
    builder.add_start_and_end()
    return builder.finish()
