"""A word LM in an open-vocabulary search: LM look-ahead, and spelled OOV words."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lwrnnlm_plugin.core.symbols import SPECIAL_WORDS, UNK
from lwrnnlm_plugin.lm.protocol import LanguageModel, State
from lwrnnlm_plugin.scoring.lm_scorer import LmScorer
from lwrnnlm_plugin.scoring.oov_model import get_spelling_model

_SAMPLED_CONTEXT_COUNT = 32
_MAX_CODE_POINT = chr(0x10FFFF)
_MAX_CACHED_NODES = 1 << 17


class _TreeNode(NamedTuple):
    """The context-free data of a prefix, which may also be a whole OOV word."""

    word_ids: list[int]
    other_words_prob: float
    oov_word_score: float
    oov_prefix_score: float


def _estimate_unigram_probs(model: LanguageModel) -> np.ndarray:
    """Averages the next-word distribution along text that is sampled from ``model``."""
    rng, row = np.random.default_rng(0), np.array([0])
    state, total = model.start(), np.zeros(len(model.vocab))
    for _ in range(_SAMPLED_CONTEXT_COUNT):
        total += np.exp(model.distribution(state)[0])
        word = model.draw(state, row, rng)
        is_special = word[0] < len(SPECIAL_WORDS)
        state = model.start() if is_special else model.advance(state, row, word)
    return total / _SAMPLED_CONTEXT_COUNT


class LookAheadScorer(LmScorer):
    """An LM of words that also scores unfinished words and OOV words.

    The sorted vocabulary is a prefix tree in which each node is a range. A prefix's
    probability is the sum over its range: the LM scores the most probable few words in
    context, and the rest count with their unigram probability. The cost therefore does
    not grow with the vocabulary.

    An OOV word's log probability is that of its spelling, minus ``unknown_penalty``.
    Each such word has its own label, and enters the LM's history as ``<unk>``.

    Args:
        model: An LM of words.
        unknown_penalty: The negative log of the OOV rate.
        in_context: How many words of a range the LM scores, besides the prefix itself.
    """

    def __init__(
        self, model: LanguageModel, unknown_penalty: float, in_context: int
    ) -> None:
        super().__init__(model)
        words = model.vocab.words
        ids = sorted(range(len(SPECIAL_WORDS), len(words)), key=words.__getitem__)
        self._words, self._ids = [words[i] for i in ids], np.array(ids, np.int32)
        self._unigram_probs = _estimate_unigram_probs(model)[ids]
        self._unknown_penalty, self._in_context = unknown_penalty, in_context
        self._spelling_model = get_spelling_model(words[len(SPECIAL_WORDS) :])
        self._nodes: dict[str, _TreeNode] = {}
        self.oov_words: list[str] = []

    def has_prefix(self, prefix: str) -> bool:
        """Returns whether some word starts with ``prefix``."""
        index = bisect_left(self._words, prefix)
        return index < len(self._words) and self._words[index].startswith(prefix)

    def _find_completions(self, prefix: str) -> tuple[list[int], float]:
        """Returns the word ids to score in context, and the others' probability."""
        begin = bisect_left(self._words, prefix)
        end = bisect_left(self._words, prefix + _MAX_CODE_POINT, begin)
        longer = begin + (begin < end and self._words[begin] == prefix)
        ranked = longer + np.argsort(-self._unigram_probs[longer:end])
        selected = [*range(begin, longer), *ranked[: self._in_context]]
        remainder = self._unigram_probs[ranked[self._in_context :]].sum()
        return self._ids[selected].tolist(), float(remainder)

    def _get_nodes(self, prefixes: Sequence[str]) -> list[_TreeNode]:
        """Returns each prefix's cached node, and builds missing ones in a batch."""
        if len(self._nodes) > _MAX_CACHED_NODES:
            self._nodes.clear()
        if missing := list(set(prefixes).difference(self._nodes)):
            scores = np.transpose(self._spelling_model.score_words(missing))
            rows = (scores - self._unknown_penalty).tolist()
            for prefix, row in zip(missing, rows, strict=True):
                self._nodes[prefix] = _TreeNode(*self._find_completions(prefix), *row)
        return [self._nodes[prefix] for prefix in prefixes]

    def encode_word(self, word: str) -> Sequence[int]:
        labels, oov_label = super().encode_word(word), len(self.model.vocab)
        if labels not in ((UNK,), (oov_label,)):
            return labels
        self.oov_words.append(word)
        return (oov_label + len(self.oov_words) - 1,)

    def encode_partial_word(self, word: str) -> Sequence[int]:
        return ()

    def step(
        self, state: State, rows: np.ndarray, labels: np.ndarray
    ) -> tuple[np.ndarray, State]:
        values, next_state = super().step(state, rows, labels)
        if len(oov_rows := np.flatnonzero(values[:, 1])):
            indices = (labels[oov_rows] - len(self.model.vocab)).tolist()
            nodes = self._get_nodes([self.oov_words[i] for i in indices])
            values[oov_rows, 0] = [node.oov_word_score for node in nodes]
        return values, next_state

    def look_ahead(
        self, state: State, rows: np.ndarray, partial_words: Sequence[str]
    ) -> np.ndarray:
        word_ids, remainders, _, oov_scores = zip(
            *self._get_nodes(partial_words), strict=True
        )
        row_ids = np.repeat(np.arange(len(rows)), list(map(len, word_ids)))
        probs = np.array(remainders)
        if len(row_ids):
            words = np.array([word for ids in word_ids for word in ids])
            log_probs = self.model.log_probs(state, rows[row_ids], words)
            probs += np.bincount(row_ids, np.exp(log_probs), len(rows))
        values = np.zeros((len(rows), len(self.features)))
        with np.errstate(divide="ignore"):
            values[:, 0] = np.logaddexp(np.log(probs), oov_scores)
        return values
