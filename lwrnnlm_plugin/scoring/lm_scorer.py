"""A language model as an incremental scorer, whatever its units."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import ClassVar

import numpy as np

from lwrnnlm_plugin.core.symbols import EOS, FINAL, UNK
from lwrnnlm_plugin.lm.protocol import LanguageModel, State
from lwrnnlm_plugin.scoring.incremental import FeatureSpec, IncrementalScorer
from lwrnnlm_plugin.scoring.weights import MIN_LOG_PROB
from lwrnnlm_plugin.text.labels import SENTENCE_END, Labels, LabelSequence
from lwrnnlm_plugin.text.vocabulary import Vocabulary


def encode_tokens(vocab: Vocabulary, tokens: Sequence[str]) -> tuple[int, ...]:
    """Returns each token's id in ``vocab``, or ``len(vocab)`` for an OOV token."""
    oov_label = len(vocab)
    ids = vocab.ids(tokens, oov_label).tolist()
    return tuple([token_id if token_id >= UNK else oov_label for token_id in ids])


def encode_spellings(
    vocab: Vocabulary, labels: Labels, spellings: Sequence[LabelSequence]
) -> list[tuple[int, ...]]:
    """Returns the labels of :class:`LmScorer` for each word of a lattice.

    An LM of the lattice's own tokens reads them unchanged. Any other LM tokenizes the
    word's text.
    """
    words = [spelling for spelling in spellings if spelling != SENTENCE_END]
    if labels.are_tokens_of(vocab):
        tokenized = [[labels.symbols[i] for i in spelling] for spelling in words]
    else:
        tokenized = vocab.units.split([labels.text(spelling) for spelling in words])
    encoded: dict[LabelSequence, tuple[int, ...]] = {SENTENCE_END: (FINAL,)}
    for spelling, tokens in zip(words, tokenized, strict=True):
        encoded[spelling] = encode_tokens(vocab, tokens)
    return [encoded[spelling] for spelling in spellings]


def to_lm_ids(vocab: Vocabulary, labels: np.ndarray) -> np.ndarray:
    """Maps OOV labels to ``<unk>``, and the final label to ``</s>``."""
    return np.where(labels >= len(vocab), UNK, np.where(labels < 0, EOS, labels))


class LmScorer(IncrementalScorer):
    """An LM's floored log probability, and its count of OOV tokens.

    The labels are the LM's token ids. Those from ``len(model.vocab)`` up are OOV.

    Args:
        model: The LM.
    """

    features: ClassVar = {
        "lm": FeatureSpec(0.2, 0.15, lower_bound=0.0),
        "oov": FeatureSpec(0.0, 0.7, is_count=True),
    }

    def __init__(self, model: LanguageModel) -> None:
        self.model = model
        self.context_length, self.batch_size = model.context_length, model.batch_size
        vocab = model.vocab
        self._encode = lru_cache(maxsize=1 << 16)(
            lambda word: encode_tokens(vocab, vocab.units.split([word])[0])
        )

    def encode_word(self, word: str) -> Sequence[int]:
        return self._encode(word)

    def encode_partial_word(self, word: str) -> Sequence[int]:
        labels = self._encode(word)
        return labels[:-1] if self.model.vocab.units.boundary else labels

    def start(self) -> State:
        return self.model.start()

    def step(
        self, state: State, rows: np.ndarray, labels: np.ndarray
    ) -> tuple[np.ndarray, State]:
        vocab, values = self.model.vocab, np.empty((len(labels), 2))
        log_probs, next_state = self.model.step(state, rows, to_lm_ids(vocab, labels))
        values[:, 0] = np.fmax(log_probs, MIN_LOG_PROB)
        values[:, 1] = labels >= len(vocab)
        return values, next_state
